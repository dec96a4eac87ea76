"""What torch_xla's users rely on, through `backend="xla"`."""

import re

import pytest
import torch
import torch.nn.functional as F
import xla_backend
from helpers import strictly
from torch import nn
from torch.testing import assert_close
from xla_backend._compat import _jax
from xla_backend.testing import assert_matches_eager

torch_xla = pytest.importorskip("torch_xla")
metrics = pytest.importorskip("torch_xla.debug.metrics")
xm = pytest.importorskip("torch_xla.core.xla_model")


def count(metric):
    xm.wait_device_ops()
    return (metrics.metric_data(metric) or (0,))[0]


def is_pending(tensor):
    return torch_xla._XLAC._check_tensor_need_materialization([tensor])[0]


def on_xla(*shape):
    return torch.randn(shape).to("xla")


OFFSET = {}


def falls_back(x):
    """The identity, by an operator that has no lowering."""
    return torch.special.chebyshev_polynomial_t(x, 1)


FALLBACK = "aten.special_chebyshev_polynomial_t.n_scalar"


@pytest.fixture(autouse=True)
def quiet_device():
    torch_xla.sync(wait=True)
    metrics.clear_all()
    yield
    torch_xla.sync(wait=True)  # Crashes if a placeholder has outlived its trace.


def test_takes_pending_tensors_and_feeds_lazy_code():
    x = torch.randn(3, 4)
    result = strictly(torch.sin)(x.to("xla").t() * 2).sum(0) + 1
    torch_xla.sync()
    assert_close(result.cpu(), (x.t() * 2).sin().sum(0) + 1)


def test_sees_an_update_made_through_the_base_of_a_view():
    base, double = torch.zeros(4).to("xla"), strictly(lambda x: x * 2)
    view = base[:2]
    for expected in (2, 4):
        base += 1
        assert double(view).tolist() == [expected] * 2


def test_leaves_pending_work_and_counters_alone():
    x = torch.ones(3).to("xla")
    torch_xla._XLAC._xla_increment_counter("Mine", 7)
    earlier = x * 3
    x += 1
    result = torch.compile(lambda x: falls_back(x) + x, backend="xla")(x)
    assert is_pending(earlier)
    assert metrics.counter_value("Mine") == 7
    assert (earlier.tolist(), result.tolist()) == ([3] * 3, [4] * 3)


def test_an_input_that_torch_xla_stores_in_another_type():
    counts = torch.tensor([1, 2], dtype=torch.int32).to("xla") + torch.tensor(5).to("xla")
    assert_close(strictly(lambda x: x * 2)(counts).cpu(), torch.tensor([12, 14], dtype=torch.int32))


def test_one_compile_a_shape_and_one_execution_a_call():
    model = strictly(nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 3)).to("xla"), dynamic=True)
    with torch.no_grad():
        for rows in (4, 4, 6, 4):
            result = model(on_xla(2, rows, 5))
            torch_xla.sync()
    assert result.shape == (2, 4, 3)
    assert (count("CompileTime"), count("ExecuteTime")) == (2, 4)


def test_a_training_step_executes_one_graph_each_way():
    model, x, gradient = strictly(nn.Linear(5, 9).to("xla")), on_xla(2, 3, 5).requires_grad_(), on_xla(2, 3, 9)
    kept = torch.autograd.grad(model(x), [x, *model.parameters()], gradient)
    torch_xla.sync()
    assert (len(kept), count("CompileTime"), count("ExecuteTime")) == (3, 2, 2)


def test_probing_costs_no_compile_and_no_execution():
    compiled = torch.compile(lambda x: falls_back(x.cosh() * 11).tan(), backend="xla")
    for _ in range(3):
        compiled(on_xla(11))
    assert xla_backend.stats().fallback_ops == {FALLBACK: 3}
    assert (count("CompileTime"), count("ExecuteTime")) == (2, 6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fallback_is_never_baked_in(dynamic):
    def function(x):
        return falls_back(x * 2) + x

    calls = [[torch.randn(2, size, 3)] for size in (5, 5, 7)]
    stats = assert_matches_eager(function, calls, device="xla", dynamic=dynamic, options={})
    assert stats.fallback_ops == {FALLBACK: 3}
    assert not stats.eager_runs


def custom_op(name, body):
    op = torch.library.custom_op(f"lazy_tests::{name}", body, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    return op


@pytest.mark.parametrize(
    ("name", "body", "is_refused"),
    [
        ("pure", lambda x: x * 0.5, False),
        ("reads_values", lambda x: x * (x + 1).sum().item(), True),
        ("prints", lambda x: x + bool(repr(x + 1)), True),
        ("captures", lambda x: x + OFFSET[x.device.type], True),
    ],
)
def test_a_custom_op_joins_the_graph_only_if_its_arguments_decide_it(name, body, is_refused):
    op = custom_op(name, body)
    compiled = torch.compile(lambda x: op(x.sin()) + 1, backend="xla")
    for _ in range(2):
        x, offset = torch.randn(2, 3)
        OFFSET.update(cpu=offset, xla=offset.to("xla"))
        assert_close(compiled(x.to("xla")).cpu(), op(x.sin()) + 1)
    assert bool(xla_backend.stats().fallback_ops) == is_refused


def test_no_inputs():
    assert strictly(lambda: torch.arange(3, device="xla") * 2)().tolist() == [0, 2, 4]


def test_a_device_named_without_its_index():
    ones, negated = strictly(lambda x: (torch.ones(2, device="xla") * 2, -x))(torch.ones(2).to("xla"))
    assert (ones.tolist(), negated.tolist()) == ([2, 2], [-1, -1])


def test_no_outputs():
    def update(x):
        x.mul_(2)

    assert_matches_eager(update, [[torch.randn(3)]] * 2, device="xla")


def test_none_repeated_integer_and_pass_through_outputs():
    def function(x):
        y = x + 1
        return y, None, y, x.shape[0] * 2, x, y.view(-1), x.clone()

    x = torch.zeros(3, 2).to("xla")
    first, none, again, size, same, view, copy = strictly(function, dynamic=True)(x)
    assert (none, size) == (None, 6)
    assert again is first
    assert same is x
    first += 1
    copy += 5
    assert (view.tolist(), x.sum().item()) == ([2] * 6, 0)


def test_cpu_scalars_constants_and_indices():
    def function(x, scale):
        return (x * (scale + 1) + torch.tensor([1.0, 2.0, 3.0]).to(x.device))[rows] + torch.tensor(0.5)

    rows, compiled, x = torch.tensor([2, 0]), strictly(function), torch.randn(3)
    for scale in map(torch.tensor, (0.0, -1.0, 2.5)):
        assert_close(compiled(x.to("xla"), scale).cpu(), function(x, scale))
    assert xla_backend.stats().compiles == 1


def test_random_numbers_are_fresh_and_follow_the_device_seed():
    compiled, x = strictly(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)])), on_xla(64)

    def draws(seed):
        torch_xla.manual_seed(seed)
        return torch.cat([compiled(x).cpu(), torch.rand(1, 64, device="xla").cpu(), compiled(x).cpu()])

    while_compiling, other, again = draws(1), draws(2), draws(1)
    assert torch.equal(while_compiling, again)
    assert len(torch.cat([again, other]).unique(dim=0)) == 10
    assert 0.4 < again.mean() < 0.6


def test_checkpointed_dropout_keeps_its_mask():
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x.exp(), 0.5), x, use_reentrant=False)

    x = on_xla(64).requires_grad_()
    result = strictly(function)(x)
    result.sum().backward()
    assert_close(x.grad.cpu(), result.detach().cpu())
    assert 0 < result.cpu().count_nonzero() < 64


def test_autocast():
    x, weight = torch.randn(2, 4, 4)
    with torch.autocast("xla", dtype=torch.bfloat16):
        result = strictly(F.linear)(x.to("xla"), weight.to("xla"))
    assert_close(result.cpu(), F.linear(x.bfloat16(), weight.bfloat16()))


def test_eager_mode_stays_on_and_traces_nothing_eagerly():
    x = torch.ones(13).to("xla")
    with torch_xla.experimental.eager_mode_context(True):
        result = strictly(lambda x: (x + 1) * 2 - x)(x)
        assert torch_xla.experimental.is_eager_mode()
    assert result.tolist() == [3] * 13


def donated():
    return metrics.metric_data("InputOutputAliasCount")[1]


def test_donation_inside_the_function():
    def update(x):
        torch.ops.xla.dynamo_set_buffer_donor_(x, True)
        x += 17

    x, compiled = torch.zeros(4).to("xla"), strictly(update)
    for _ in range(3):
        compiled(x)
    assert (x.tolist(), donated(), count("CompileTime")) == ([51] * 4, 1, 1)


def test_donation_marked_before_the_first_call_lasts():
    x, compiled = torch.zeros(4).to("xla"), strictly(lambda x: x.add_(19))
    torch.ops.xla.dynamo_set_buffer_donor_(x, True)
    for _ in range(3):
        compiled(x)
    assert (x.tolist(), donated(), count("CompileTime")) == ([57] * 4, 1, 1)


def test_a_buffer_that_a_later_partition_reads_is_not_donated():
    def function(x):
        torch.ops.xla.dynamo_set_buffer_donor_(x, True)
        return falls_back(x * 23) + x

    x = torch.ones(3).to("xla")
    assert torch.compile(function, backend="xla")(x).tolist() == [24] * 3
    assert donated() == 0


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, i: F.embedding(i, x), IndexError),
        (lambda x, i: x[i], IndexError),
        (lambda x, i: x.index_put((i,), x[:2]), IndexError),
        (lambda x, i: x.gather(0, i[None]), RuntimeError),
        (lambda x, i: x.scatter(0, i[None], 1.0), RuntimeError),
        (lambda x, i: F.cross_entropy(x[:2], i), IndexError),
        (lambda x, i: 6 // (i - 3), RuntimeError),
        (lambda x, i: 6 % (i - 3), RuntimeError),
    ],
)
def test_a_bad_index_or_divisor_raises_and_updates_nothing(function, error):
    compiled = strictly(lambda calls, x, i: (calls.add_(1), function(x, i))[1])
    calls, x, good = torch.zeros(1).to("xla"), torch.randn(3, 3), torch.tensor([0, 2])
    for _ in range(2):
        with pytest.raises(error, match=r"out of range|ZeroDivisionError"):
            compiled(calls, x.to("xla"), torch.tensor([0, 3]).to("xla"))
        assert_close(compiled(calls, x.to("xla"), good.to("xla")).cpu(), function(x, good))
    assert calls.item() == 2


def test_a_constant_index_out_of_range_raises_every_time():
    compiled = strictly(lambda x: x[torch.arange(4, device=x.device)])
    for _ in range(2):
        with pytest.raises(IndexError, match="size 3"):
            compiled(on_xla(3))


def test_only_the_indices_that_are_used_have_to_be_in_range():
    calls = [[torch.randn(3), torch.tensor(index)] for index in ([1, 2], [2, 99])]
    assert_matches_eager(lambda x, index: x[index[:1]], calls, device="xla")


def test_norms_take_symbolic_sizes():
    def function(x, weight):
        return F.layer_norm(F.group_norm(x, 2, weight), x.shape[-1:])

    calls = [[torch.randn(rows, 4, 6).requires_grad_(), torch.randn(4)] for rows in (3, 5)]
    assert assert_matches_eager(function, calls, device="xla", dynamic=True).compiles == 4


def test_a_whole_adamw_step():
    def train(device, compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

        @compile
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(3):
            step(torch.randn(5, 4).to(device))
        return [parameter.detach().cpu() for parameter in model.parameters()]

    assert_close(train("xla", strictly), train("cpu", lambda step: step))
    assert xla_backend.stats().executions == 9


def test_compiler_options_are_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="XLA_FLAGS"):
        torch.compile(torch.sin, backend="xla", options={"compiler_options": {"xla_cpu_ftz": False}})(on_xla(2))


def test_mismatched_versions_are_named(monkeypatch):
    monkeypatch.setattr(torch_xla, "__version__", "2.8.1")
    with pytest.raises(Exception, match=r"torch_xla 2\.8\.1 works only with torch 2\.8, but this is torch 2\.9"):
        strictly(torch.sin)(on_xla(2))


def test_a_registered_lowering_and_its_check_apply():
    @torch.library.custom_op("lazy_runtime_tests::root", mutates_args=(), device_types="cpu")
    def root(x: torch.Tensor) -> torch.Tensor:
        return x.sqrt()

    @xla_backend.register_lowering(torch.ops.lazy_runtime_tests.root)
    def lower_root(ctx, x):
        ctx.check(x >= 0, ValueError, "a value is negative")
        return x**0.5

    root.register_fake(torch.empty_like)
    compiled = strictly(lambda x: root(x) + 1)
    assert_close(compiled(torch.tensor([4.0, 9.0], device="xla")).cpu(), torch.tensor([3.0, 4.0]))
    with pytest.raises(ValueError, match="a value is negative"):
        compiled(torch.tensor([4.0, -9.0], device="xla"))


def test_each_matmul_precision_has_its_own_executable():
    compiled, x = strictly(lambda x: x @ x), on_xla(4, 4)
    before = torch_xla._XLAC._xla_get_mat_mul_precision()
    try:
        for precision in ("default", "highest", "default"):
            torch_xla._XLAC._xla_set_mat_mul_precision(precision)
            assert_close(compiled(x).cpu(), x.cpu() @ x.cpu())
    finally:
        torch_xla._XLAC._xla_set_mat_mul_precision(before)
    assert xla_backend.stats().compiles == 2


def test_a_tpu_gets_plain_operators_and_no_64_bit_arithmetic(monkeypatch):
    def step(x, w):
        hidden = F.max_pool2d(F.conv2d(x, w, padding=1, groups=4), 2)
        return F.dropout(hidden, 0.5).roll(1, 1).tril().std(1), F.avg_pool2d(hidden, 3, 1, 1).softmax(1)

    modules, to_hlo = [], _jax.to_hlo
    monkeypatch.setattr(torch_xla.runtime, "device_type", lambda: "TPU")
    monkeypatch.setattr(_jax, "to_hlo", lambda module: modules.append(str(module)) or to_hlo(module))
    strictly(step)(on_xla(2, 4, 8, 8), on_xla(4, 1, 3, 3))
    (text,) = modules
    assert "stablehlo.convolution" in text
    assert not re.findall(r"%.* = .*tensor<[\dx]*(?:f64|u?i64)>$", text, re.MULTILINE)
