"""Data that eager refuses raises the same error when compiled, and updates nothing."""

import pytest
import torch
import torch.nn.functional as F
import xla_backend
from torch import linalg

# Each takes a 4 x 4 matrix and four indices.
REFUSE_NEGATIVE_INDICES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i.view(2, 2), x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x, "prod"),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :2, :2], i.view(1, 2, 2), 2),
    "one_hot": lambda x, i: F.one_hot(i, 4),
}
WRAP_NEGATIVE_INDICES = {
    "index": lambda x, i: x[:, i],
    "index_put": lambda x, i: x.index_put((i,), x, accumulate=True),
    "index_fill": lambda x, i: x.index_fill(1, i[:1], 7.0),
    "take": lambda x, i: x[0].take(i),
    "put": lambda x, i: x[0].put(i, x[1], accumulate=True),
}

IDENTITY, ONES = torch.eye(3), torch.ones(3, 3)
DIVISORS = torch.tensor([1, 2]), torch.tensor([1, 0])
# The function, an argument that it takes, and one that it refuses.
BAD_VALUES = {
    "floor_divide": (lambda y: 7 // y, *DIVISORS),
    "trunc_divide": (lambda y: torch.div(y + 1, y, rounding_mode="trunc"), *DIVISORS),
    "remainder": (lambda y: 7 % y, *DIVISORS),
    "fmod": (lambda y: (y + 1).fmod(y), *DIVISORS),
    "repeat_interleave": (lambda n: torch.repeat_interleave(n, output_size=3), *DIVISORS),
    "masked_scatter": (lambda m: m.float().masked_scatter(m > 0, m.new_ones(1).float()), *reversed(DIVISORS)),
    "inv": (linalg.inv, IDENTITY, ONES),
    "solve": (lambda a: linalg.solve(a, a), IDENTITY, ONES),
    "lu_factor": (lambda a: linalg.lu_factor(a)[0], IDENTITY, ONES),
    "cholesky": (linalg.cholesky, IDENTITY, ONES),
    "cholesky_ex": (lambda a: linalg.cholesky_ex(a, check_errors=True)[0], IDENTITY, -IDENTITY),
    "cholesky_inverse": (torch.cholesky_inverse, IDENTITY, ONES - IDENTITY),
    "svdvals": (linalg.svdvals, IDENTITY, ONES * torch.nan),
    "histc": (torch.histc, IDENTITY, ONES * torch.inf),
    "bernoulli": (torch.bernoulli, IDENTITY, ONES * 2),
    "multinomial": (lambda p: torch.multinomial(p, 1), IDENTITY, ONES * 0),
    "binary_cross_entropy": (lambda p: F.binary_cross_entropy(p, p * 0), IDENTITY, ONES * 2),
}


def check_calls(function, accepted, refused, device):
    if device == "cuda":
        pytest.skip("there a failed check ends the CUDA context, as a bad index does in eager")

    def counted(count, *args):
        count.add_(1)
        return function(*args)

    compiled, count = torch.compile(counted, backend="xla", fullgraph=True), torch.zeros(2).to(device)
    for args in refused:
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(*args)
        with pytest.raises(eager.type):
            compiled(count, *(arg.to(device) for arg in args))
    assert not count.cpu().any()
    for args in accepted:
        torch.testing.assert_close(compiled(count, *(arg.to(device) for arg in args)).cpu(), function(*args))
    stats = xla_backend.stats()
    assert (stats.executions, stats.eager_runs, stats.fallback_ops) == (len(accepted), 0, {})


def starting_with(*firsts):
    return [(torch.randn(4, 4), torch.tensor([first, 1, 2, 0])) for first in firsts]


@pytest.mark.filterwarnings("ignore:index_reduce.* is in beta")
@pytest.mark.parametrize("name", REFUSE_NEGATIVE_INDICES)
def test_an_index_out_of_range_raises(name, device):
    check_calls(REFUSE_NEGATIVE_INDICES[name], starting_with(3), starting_with(4, -1, 2**32 + 1), device)


@pytest.mark.parametrize("name", WRAP_NEGATIVE_INDICES)
def test_a_negative_index_wraps_once(name, device):
    check_calls(WRAP_NEGATIVE_INDICES[name], starting_with(3, -1, -4), starting_with(4, -5), device)


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_raises(name, device):
    if (name, device) == ("svdvals", "xla"):
        pytest.skip("it falls back there")
    function, accepted, refused = BAD_VALUES[name]
    check_calls(function, [[accepted]], [[refused]], device)
