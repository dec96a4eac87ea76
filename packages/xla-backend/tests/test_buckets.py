"""Padding never changes an answer: it is filled with the worst values, and the results are compared with eager's."""

import random

import pytest
import torch
import torch.nn.functional as F
import xla_backend
from xla_backend import shapes
from xla_backend.padding import fitting
from xla_backend.stage import _stages

BUCKETS = [5, 24]
WIDTH = 6


@pytest.fixture(autouse=True)
def hostile_padding(monkeypatch):
    """NaN spreads through any arithmetic, and as an index the integer is out of every range."""

    def blank(like, frame):
        worst = torch.nan if like.is_floating_point() else True if like.dtype == torch.bool else 10**9
        return like.new_empty_strided(frame.shape, frame.strides).fill_(worst)

    monkeypatch.setattr(fitting, "blank", blank)
    monkeypatch.setenv("XLA_BACKEND_CACHE_DIR", "")


@pytest.fixture
def no_exact_shapes(monkeypatch):
    """Spares the compiles that tell nothing about padding: the first shape runs in eager, the others in buckets."""
    monkeypatch.setattr(xla_backend.stage, "FirstFew", lambda: closed(shapes.FirstFew()))


def closed(first_few):
    first_few.close()
    return first_few


def sample(batch, length):
    x = torch.randn(batch, length, WIDTH)
    for dim in (0, 1):
        torch._dynamo.mark_dynamic(x, dim)
    return x


def random_shapes(seed):
    """Two that make both sizes change, two at the edges of the bucket, and some more."""
    pick = random.Random(seed).randint
    return [(2, 9), (3, 10), (5, 24), (2, 6), *((pick(2, 5), pick(6, 24)) for _ in range(4))]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True, check_stride=True)


def run_in_buckets(function, calls, buckets=BUCKETS):
    """Compare every call with eager, and return what all but the first did."""
    compiled = torch.compile(function, backend="xla", options={"buckets": buckets})
    with torch.no_grad():
        for index, args in enumerate(calls):
            if index == 1:
                xla_backend.reset_stats()
            assert_same(compiled(*args), function(*args))
    return xla_backend.stats()


def refusals():
    return [stage.bucketing.refusal for stage in _stages if stage.bucketing.refusal]


WEIGHT, TABLE, KERNEL = torch.randn(WIDTH, WIDTH), torch.randn(30, WIDTH), torch.randn(4, WIDTH, 3)


def heads(x):
    return x.unflatten(2, (2, 3)).transpose(1, 2)


def attend(query, x, **options):
    return F.scaled_dot_product_attention(heads(query), heads(x), heads(x * 2), **options)


def allowed(x):
    """A mask with one row that allows nothing."""
    return ((x[:, :, :1] > -1) & (x[:, None, :, 1] > 0) & (torch.arange(x.shape[1]) != 1)[:, None])[:, None]


def ids(x):
    return (x[..., 0].abs() * 100).long()


FAMILIES = {
    "sums": lambda x: (x.sum(1), x.sum(), x.mean((0, 1)), x.mean(1, keepdim=True), x.tanh().prod(0), (x > 0).sum(1)),
    "extremes": lambda x: (x.amax(1), x.min(), *x.max(1), (-x.abs()).argmax(1), ids(x).amin(0), x[:, 0].argmin()),
    "ties": lambda x: (torch.full_like(x, -torch.inf).argmax(1), (x * 0).abs().min(1).indices),
    "truth": lambda x: ((x > 2).any(1), (x > -2).all(1), (x < 9).all(), x.isnan().any()),
    "moments": lambda x: (x.var(1), *torch.var_mean(x, (0, 1), correction=0), x.std(0)),
    "half": lambda x: (x.bfloat16().mean(1), x.half().sum(1), x.half().amax(1)),
    "scans": lambda x: (x.cumsum(1), x.tanh().cumprod(0), x.softmax(1), x.log_softmax(0), x.logsumexp(1)),
    "norms": lambda x: (
        F.layer_norm(x, [WIDTH], WEIGHT[0], WEIGHT[1]),
        F.layer_norm(x, x.shape[1:]),
        F.group_norm(x.mT.contiguous(), 2, WEIGHT[0], WEIGHT[1]),
        F.batch_norm(x.mT.contiguous(), WEIGHT[0], WEIGHT[1].abs()),
    ),
    "products": lambda x: (x @ WEIGHT, x.mT @ x, x @ x.mT, x[0].T @ x[1, :, 0], x[0, :, 0] @ x[1, :, 1]),
    "merged": lambda x: (
        (rows := x.flatten(0, 1)).T @ rows,
        rows.softmax(0),
        rows.mean(0),
        F.linear(rows, WEIGHT, WEIGHT[0]).view(x.shape).sum(1),
        x.flatten(1).amax(1),
        x.permute(2, 1, 0).flatten() * 2,
    ),
    "sizes as values": lambda x: (
        x / x.shape[1],
        x * x.shape[0] ** -0.5,
        x.sum() + x.numel(),
        x.new_full((2,), len(x)),
    ),
    "positions": lambda x: (
        x + TABLE[: x.shape[1]],
        x * torch.arange(x.shape[1])[:, None],
        (x @ x.mT).tril(1).sum(1),
        torch.arange(x.shape[1], x.shape[1] + 3),
    ),
    "slices": lambda x: (
        x[:, -1] * 2,
        x[:, 1:] - x[:, :-1],
        x[:, -3:] * 2,
        x[-1, 1::2] * 2,
        x.select(1, x.shape[1] // 2) * 2,
    ),
    "joins": lambda x: (
        torch.cat([x, x[:, :1] * 2], 1).softmax(1),
        torch.cat([x[:, :2], x, x * 2, x[:, :1]], 1).cumsum(1),
        torch.cat([x, x.double()], 0),
        torch.stack([x, x * 2], 1),
        F.pad(x, (1, 0, 2, 3), value=7.0),
    ),
    "lookups": lambda x: (
        F.embedding(ids(x) % 30, TABLE),
        x[torch.arange(len(x)), ids(x)[:, 0] % 12 - 6],
        x.gather(1, (ids(x) % x.shape[1])[..., None].expand(x.shape)),
        x.index_select(1, ids(x)[0] % 6),
        1000 // (ids(x) + 1),
    ),
    "windows": lambda x: (
        F.conv1d(x.mT, KERNEL, padding=1, stride=2).sum(2),
        F.conv_transpose1d(x.mT[:, :4], KERNEL, stride=2),
        F.max_pool2d(-x[:, None].abs(), 3, 2, 1, ceil_mode=True),
    ),
    "other dimensions": lambda x: (*x.sort(2), x.topk(2).values, x.flip(2), x.chunk(2, 2)[1] * 2, x.repeat(1, 1, 2)),
    "attention": lambda x: (attend(x, x), attend(x, x, is_causal=True), attend(x[:, :1], x)),
    "masked attention": lambda x: (
        attend(x, x, attn_mask=allowed(x)),
        attend(x, x, attn_mask=torch.where(allowed(x), 0, torch.finfo(x.dtype).min)),
        attend(x, x[:, 2:], is_causal=True),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_one_executable_serves_a_whole_bucket(name, no_exact_shapes):
    calls = [(sample(*shape),) for shape in random_shapes(name)]
    stats = run_in_buckets(FAMILIES[name], calls)
    assert (stats.compiles, stats.eager_runs, stats.fallback_ops) == (1, 0, {}), refusals()
