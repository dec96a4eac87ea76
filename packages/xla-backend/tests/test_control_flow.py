"""Higher-order operators become XLA's control flow."""

import functools

import pytest
import torch
import xla_backend
from helpers import strictly
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from xla_backend.testing import assert_matches_eager

compiled = functools.partial(strictly, fullgraph=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond_takes_either_branch_with_one_executable(dynamic):
    def branch(x, w):
        return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x * 2, (x,)) + 1

    step, w = compiled(branch, dynamic=dynamic), torch.randn(3, 3)
    for sign in (1, -1, 1):
        x = sign * torch.rand(4, 3)
        torch.testing.assert_close(step(x, w), ((x @ w).sin() if sign > 0 else x * 2) + 1)
    assert (xla_backend.stats().compiles, xla_backend.stats().executions) == (1, 3)


def test_cond_has_gradients():
    step = compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,)))
    for sign, derivative in ((1, torch.cos), (-1, torch.exp)):
        x = (sign * torch.rand(5)).requires_grad_()
        step(x).sum().backward()
        torch.testing.assert_close(x.grad, derivative(x.detach()))


def test_only_the_branch_that_runs_can_fail():
    step = compiled(lambda use, x, i: torch.cond(use, lambda: x[i], lambda: x[:1] * 2))
    x, outside = torch.randn(3), torch.tensor([7])
    torch.testing.assert_close(step(torch.tensor(False), x, outside), x[:1] * 2)
    with pytest.raises(IndexError):
        step(torch.tensor(True), x, outside)


def test_while_loop_runs_as_often_as_the_data_says():
    def halve(x):
        return while_loop(lambda n, x: x.max() > 1, lambda n, x: (n + 1, x / 2), (torch.tensor(0), x))

    step = compiled(halve)
    for count in (0, 3, 10):
        x = torch.tensor([0.75, 0.5]) * 2**count
        torch.testing.assert_close(step(x), (torch.tensor(count), torch.tensor([0.75, 0.5])))
    assert xla_backend.stats().compiles == 1


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_carries_and_stacks(reverse):
    def advance(state, x):
        return (state + x).tanh(), state * x

    step = compiled(lambda xs: scan(advance, torch.ones(3), xs, reverse=reverse))
    for _ in range(2):
        xs, state, outputs = torch.randn(5, 3), torch.ones(3), [None] * 5
        for position in sorted(range(5), reverse=reverse):
            state, outputs[position] = advance(state, xs[position])
        torch.testing.assert_close(step(xs), (state, torch.stack(outputs)))
    assert xla_backend.stats().executions == 2


def test_map_applies_to_each_row():
    xs, w = torch.randn(4, 3), torch.randn(3)
    torch.testing.assert_close(compiled(lambda xs: map_rows(lambda x: (x * w).cos(), xs))(xs), (xs * w).cos())


def test_a_branch_that_cannot_lower_falls_back_whole():
    @torch.library.custom_op("control_flow_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    step = torch.compile(lambda x: torch.cond(x.sum() > 0, lambda x: double(x), torch.exp, (x,)), backend="xla")
    x = torch.rand(3)
    torch.testing.assert_close(step(x), x * 2)
    assert list(xla_backend.stats().fallback_ops.values()) == [1]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("length", "key_heads"), [(24, 4), (1536, 2)])
def test_flex_attention_with_a_score_mod_and_a_block_mask(length, key_heads):
    slopes, document = torch.rand(4), torch.arange(length) // 10

    def sees(batch, head, query, key):
        return (query > key) & (document[query] == document[key])

    mask = create_block_mask(sees, None, None, length, length, device="cpu")

    def attend(query, key, value):
        def alibi(score, batch, head, query, key):
            return score + slopes[head] * (key - query)

        return flex_attention(query, key, value, alibi, mask, enable_gqa=True)

    calls = [[torch.randn(2, heads, length, 8) for heads in (4, key_heads, key_heads)] for _ in range(2)]
    assert_matches_eager(attend, calls)


def test_control_flow_runs_on_xla_on_every_device(device):
    def flows(x):
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.exp, (x,))
        (halved,) = while_loop(lambda x: x.abs().max() > 0.1, lambda x: (x / 2,), (x,))
        return chosen, halved, scan(lambda total, row: (total + row, total * row), torch.ones_like(x[0]), x)[1]

    step = compiled(flows)
    for x in (torch.rand(4, 3), -3 * torch.rand(4, 3)):
        halved = x / 2 ** (x.abs().max() / 0.1).log2().ceil()
        expected = x.sin() if x.sum() > 0 else x.exp(), halved, (1 + x.cumsum(0) - x) * x
        torch.testing.assert_close(step(x.to(device)), expected, check_device=False)
    assert (xla_backend.stats().compiles, xla_backend.stats().executions) == (1, 2)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch cannot differentiate a scan")
def test_a_scans_gradient_passes_through_a_carry_that_starts_as_a_constant():
    def advance(state, x, decay):
        return (state * decay + x).tanh(), (state * decay + x).sin()

    def scanned(xs, decay):
        return scan(lambda state, x: advance(state, x, decay), torch.zeros_like(xs[0]), xs)[1]

    inputs = xs, decay = [torch.randn(shape, requires_grad=True) for shape in ((5, 4), (4,))]
    state, total = torch.zeros(4), 0
    for x in xs:
        state, y = advance(state, x, decay)
        total = total + y.sum()
    actual = torch.autograd.grad(compiled(scanned)(xs, decay).sum(), inputs)
    torch.testing.assert_close(actual, torch.autograd.grad(total, inputs))
