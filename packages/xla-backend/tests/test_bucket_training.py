"""Gradients, scatters and random numbers in buckets, whose padding is filled with the worst values."""

import copy
import logging
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
import xla_backend
from bucketed import BUCKETS, WIDTH, random_shapes, refusals, sample
from helpers import LONG_SUMS
from torch import nn
from xla_backend.lowering import tuning

pytestmark = pytest.mark.usefixtures("hostile_padding", "no_exact_shapes")

aten = torch.ops.aten


def ids(x, limit):
    return (x.detach()[..., 0].abs() * 100).long() % limit


def heads(x):
    return x.unflatten(2, (2, 3)).transpose(1, 2)


def losses(x, w):
    rows, targets = (x @ w).flatten(0, 1), ids(x, WIDTH + 1).flatten() - 1
    return [
        F.cross_entropy(rows, targets, ignore_index=-1),
        F.cross_entropy(rows, targets, w[0].detach().abs(), ignore_index=-1, reduction="none", label_smoothing=0.1),
        F.cross_entropy(x.mT, ids(x, WIDTH), reduction="sum"),
        F.cross_entropy(x[..., 0], ids(x, x.shape[1])[:, 0]),
        F.mse_loss(x @ w, x.sin()) + F.l1_loss(x, x.cos()) + F.smooth_l1_loss(x, x.cos()),
        F.binary_cross_entropy_with_logits(x, (x > 0.5).float()) + F.binary_cross_entropy(x.sigmoid(), (x > 1).float()),
        F.kl_div(x.log_softmax(1), (x * 2).softmax(1), reduction="batchmean"),
    ]


def slices(x, w):
    y = x.clone()
    y[:, 1:], y[-1, 0] = x[:, :-1] * 2, w[0]
    table = w.repeat(5, 1)[: x.shape[1]]
    return [y, x[:, 0] * x[:, -1], x[:, -3:].sin(), x[:, 1::2].sin(), x * table, x.cumsum(1), x.flip(0, 1, 2)]


def scatters(x, w):
    index, rows = ids(x, x.shape[1]), torch.arange(len(x))[:, None]
    spread, line = index[..., None].expand(x.shape), index[0]
    order = x.shape[1] - 1 - torch.arange(x.shape[1])
    return [
        x.index_add(1, line, x.sin(), alpha=2),
        x.index_copy(1, order, x.sin()),
        x.new_zeros(len(x), 32, WIDTH).index_copy(1, order, x),
        x.scatter_add(1, spread, x.sin()),
        x.scatter_reduce(1, spread, x.sin(), "mean", include_self=False),
        torch.zeros_like(x).scatter_reduce(1, spread, x.sin(), "amax", include_self=False),
        x.scatter(1, spread, 3.0),
        x.index_put((rows, index - x.shape[1]), x.cos(), accumulate=True),
        w.index_put((ids(x, WIDTH),), x, accumulate=True),
        x[rows, index] * x.gather(1, spread) * x.index_select(1, line),
        F.embedding(ids(x, WIDTH), w, padding_idx=2),
        x.max(1).values,
    ]


def messages(x, w):
    """Each sample's first row is a node, and the first sample's rows give the edges."""
    nodes, sources, targets = x[:, 0], ids(x, len(x))[0], ids(x.sin(), len(x))[0]
    spread = targets[:, None].expand(-1, WIDTH)
    return [
        nodes.index_add(0, targets, nodes[sources - len(x)] * x[0, :, :1]),
        torch.zeros_like(nodes).scatter_add(0, spread, nodes.index_select(0, sources) * w[0]),
        nodes.index_put((sources,), nodes.sin().gather(0, spread), accumulate=True),
    ]


def attention(x, w):
    q, k, v = heads(x), heads(x @ w), heads(x.sin())
    mask = ((x[:, :, :1] > -1) & (x[:, None, :, 1] > 0))[:, None]
    attend = F.scaled_dot_product_attention
    return [attend(q, k, v), attend(q, k, v, is_causal=True), attend(q, k, v, mask), attend(q[:, :, :2], k, v)]


def layers(x, w):
    image, kernel = x.mT.contiguous(), w[:, :, None].repeat(1, 1, 3)
    return [
        F.layer_norm(F.linear(x, w, w[0]), [WIDTH], w[1], w[2]).softmax(1),
        F.batch_norm(x.flatten(0, 1), None, None, w[0], w[1], training=True),
        F.batch_norm(image, w[2].detach(), w[3].detach().abs(), w[0], w[1]),
        F.conv1d(image, kernel, w[0], stride=2, padding=1).relu(),
        F.conv_transpose1d(image, kernel, stride=2),
        F.max_pool2d(x.unflatten(2, (2, 3)), 2, 1) + F.avg_pool2d(x.unflatten(2, (2, 3)), 2, 1),
    ]


def observe(function, x, w):
    results = function(x, w)
    seeded = torch.Generator().manual_seed(0)
    weights = [torch.randn(result.shape, generator=seeded) for result in results]
    return results, torch.autograd.grad(results, (x, w), weights)


def assert_trains_in_buckets(function, reference=None, seed=0):
    xla_backend.clear_caches()
    compiled = torch.compile(function, backend="xla", options={"buckets": BUCKETS})
    for number, shape in enumerate(random_shapes(seed)[:6]):
        if number == 1:
            xla_backend.reset_stats()
        x, w = sample(*shape).requires_grad_(), (torch.randn(WIDTH, WIDTH) / 2).requires_grad_()
        torch.testing.assert_close(observe(compiled, x, w), observe(reference or function, x, w), **LONG_SUMS)
    stats = xla_backend.stats()
    assert (stats.compiles, stats.eager_runs, stats.fallback_ops) == (2, 0, {}), refusals()


@pytest.mark.parametrize("function", [losses, slices, scatters, attention, layers])
@pytest.mark.slow
def test_both_passes_share_a_bucket(function):
    assert_trains_in_buckets(function)


@pytest.mark.slow
def test_messages_go_in_tiles_in_a_bucket(monkeypatch, caplog):
    monkeypatch.setenv("XLA_BACKEND_CACHE_DIR", "")
    for name, size in {"MESSAGE_TILE_SIZE": 5 * WIDTH, "MIN_TILED_MESSAGES_SIZE": 0}.items():
        monkeypatch.setattr(tuning, name, size)
    with caplog.at_level(logging.DEBUG, "xla_backend.lowering.methods"):
        assert_trains_in_buckets(messages)
    # Of the six sums in both passes, two add rows that something else reads too, and one adds no gathered rows.
    assert caplog.messages.count("messages in tiles") == 3


STEPS = [
    lambda x, w: F.linear(x, w, w[0]).tanh(),
    lambda x, w: F.layer_norm(x, [WIDTH], w[0]),
    lambda x, w: x - x.mean((0, 1)),
    lambda x, w: x.softmax(1) * 3,
    lambda x, w: x / (1 + x.var(1, keepdim=True)),
    lambda x, w: torch.cat([x[:, -1:], x[:, :-1]], 1),
    lambda x, w: (x.flatten(0, 1) @ w).view(x.shape),
    lambda x, w: x + x.amax(0),
    lambda x, w: x.flip(1).cumsum(1) / x.shape[1],
    lambda x, w: F.conv1d(x.mT, w[:, :, None].repeat(1, 1, 3) / 3, padding=1).mT,
    lambda x, w: x.index_add(1, torch.arange(x.shape[1]) // 2, x.sin()),
    lambda x, w: F.scaled_dot_product_attention(*[heads(x.contiguous())] * 3).transpose(1, 2).flatten(2),
    lambda x, w: F.batch_norm(x.flatten(0, 1), None, None, w[0], training=True).view(x.shape),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    steps = random.Random(seed).sample(STEPS, 5)

    def program(x, w):
        for step in steps:
            x = step(x, w)
        return [x * w[0]]

    assert_trains_in_buckets(program, seed=seed)


@pytest.mark.parametrize(
    ("kernel", "causal"), [("flash", False), ("flash", True), ("efficient", False), ("cudnn", True)]
)
def test_cudas_attention(monkeypatch, kernel, causal):
    """These have no kernel for the CPU, so every shape must go to a bucket."""
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    monkeypatch.setattr(xla_backend.execution.shape_policy.Bucketing, "observe", pad_everything)

    def ours(x, w):
        bias = () if kernel == "flash" else (None if causal else x[:, None, None, :, 0].detach(), True)
        return [op(heads(x), heads(x @ w), heads(x.sin()), *bias, 0.0, causal)[0]]

    def theirs(x, w):
        bias = None if causal or kernel == "flash" else x[:, None, None, :, 0].detach()
        return [F.scaled_dot_product_attention(heads(x), heads(x @ w), heads(x.sin()), bias, is_causal=causal)]

    compiled = torch.compile(ours, backend="xla", options={"buckets": [5, 40], "strict": True})
    for shape in [(2, 9), (3, 33), (5, 40), (2, 6)]:
        x, w = sample(*shape).requires_grad_(), torch.randn(WIDTH, WIDTH, requires_grad=True)
        torch.testing.assert_close(observe(compiled, x, w), observe(theirs, x, w), **LONG_SUMS)
    assert xla_backend.stats().compiles == 2


def pad_everything(self, scalars, tensors, observe=xla_backend.execution.shape_policy.Bucketing.observe):
    observe(self, [0] * len(scalars), tensors)
    observe(self, scalars, tensors)


def test_running_statistics_count_no_padding():
    ours = nn.BatchNorm1d(WIDTH)
    theirs = copy.deepcopy(ours)
    compiled = torch.compile(lambda x: ours(x.mT), backend="xla", options={"buckets": BUCKETS})
    for shape in random_shapes(0)[:4]:
        x = sample(*shape)
        torch.testing.assert_close(compiled(x), theirs(x.mT))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert xla_backend.stats().executions == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, bad: x.index_add(1, bad, x[:, :1]),
        lambda x, bad: x.index_put((bad * 0, bad), x[0, :1]),
        lambda x, bad: x.scatter(1, bad.expand(x.shape), 1.0),
        lambda x, bad: F.cross_entropy(x[..., 0], bad.expand(len(x))),
    ],
    ids=["index_add", "index_put", "scatter", "classes"],
)
def test_a_write_into_the_padding_raises_as_eager_does(function):
    compiled = torch.compile(function, backend="xla", options={"buckets": BUCKETS})
    for shape in [(2, 9), (3, 10)]:
        compiled(sample(*shape), torch.tensor([1]))
    assert xla_backend.stats().executions == 1
    for position in (10, 24, -11):
        with pytest.raises((IndexError, RuntimeError)):
            compiled(sample(3, 10), torch.tensor([position]))


def draws(x):
    rows = x.flatten(0, 1)
    return [
        F.dropout(x, 0.3),
        F.dropout(x.mT, 0.3),
        F.dropout(rows.bfloat16(), 0.3),
        F.dropout1d(x, 0.5),
        torch.rand_like(rows),
        torch.rand(x.shape, dtype=torch.float64),
        torch.rand_like(x, dtype=torch.bfloat16),
        torch.randn_like(x),
        torch.normal(x, x.abs()),
        torch.bernoulli(x.sigmoid()),
        torch.randint(-3, 1000, x.shape),
        torch.randint_like(x, 2**62, dtype=torch.int64),
        x.clone().uniform_(-1, 2),
        x.clone().normal_(1, 2),
        x.clone().exponential_(2),
    ]


def test_a_seed_gives_the_same_numbers_in_eager_in_a_bucket_and_at_the_exact_shape(monkeypatch):
    compiled, x = torch.compile(draws, backend="xla", options={"buckets": BUCKETS}), sample(3, 10)

    def seeded():
        torch.manual_seed(1)
        return compiled(x), torch.rand(2)

    in_eager = seeded()
    compiled(sample(2, 9))
    in_a_bucket = seeded()
    assert (xla_backend.stats().eager_runs, xla_backend.stats().executions) == (1, 2), refusals()
    monkeypatch.undo()
    xla_backend.clear_caches()
    for other in (in_a_bucket, seeded()):
        torch.testing.assert_close(other, in_eager, check_stride=True)
    assert xla_backend.stats().eager_runs == 1


@pytest.mark.slow
def test_fine_tuning_with_dropout_is_wholly_in_buckets_and_gives_what_eager_replays():
    config = transformers.DistilBertConfig(vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    config.problem_type = "single_label_classification"  # Or the first call sets it, and the next is traced again.
    model = transformers.DistilBertForSequenceClassification(config).train()
    compiled = torch.compile(
        lambda *args: model(*args[:2], labels=args[2]).loss, backend="xla", options={"buckets": BUCKETS}
    )

    def step(batch, length):
        torch.manual_seed(length)
        tokens, mask = torch.randint(50, (batch, length)), torch.arange(length) < torch.randint(1, length, (batch, 1))
        tensors = [tokens, mask.long(), torch.randint(2, (batch,))]
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, list(range(tensor.ndim)))
        return torch.autograd.grad(compiled(*tensors), list(model.parameters()))

    in_eager = step(3, 10)
    xla_backend.reset_stats()
    step(4, 9)
    torch.testing.assert_close(step(3, 10), in_eager, **LONG_SUMS)
    stats = xla_backend.stats()
    assert (stats.compiles, stats.eager_runs, stats.fallback_ops) == (2, 0, {}), refusals()
