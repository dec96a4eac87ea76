"""The forms that keep a slow operator, an unrolled program or a repeated block from costing more than it must."""

import logging
import random
import re

import pytest
import torch
import torch.nn.functional as F
import xla_backend
from helpers import LONG_SUMS, strictly
from numeric_programs import fill
from torch import nn
from xla_backend.execution.stage import _stages
from xla_backend.runtimes.pjrt import autotuning
from xla_backend.testing import assert_matches_eager

pytestmark = pytest.mark.slow

FILLINGS = ("normal", "integers", "flat rows", "not finite")


def filled(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    return [(fill(filling, shape, torch.float32, generator) * 2).to(dtype) for filling in FILLINGS]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.uint8])
@pytest.mark.parametrize("largest", [True, False])
def test_the_top_few_of_a_long_line(dtype, largest):
    compiled = strictly(lambda x: x.topk(5, 0, largest))
    for x in filled((1003, 3), dtype):
        values, places = compiled(x)
        torch.testing.assert_close((values, x.gather(0, places)), (x.topk(5, 0, largest)[0],) * 2, equal_nan=True)
        assert places.sort(0).values.diff(dim=0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_running_extremes(dtype, device):
    calls = [(x,) for x in filled((3, 40, 20), dtype)]
    assert_matches_eager(
        lambda x: [op(x, dim) for op in (torch.cummax, torch.cummin) for dim in (0, 1, 2)], calls, device=device
    )


def test_an_expanded_index_moves_whole_slices():
    def function(x, index):
        rows, columns = index[:, None].expand_as(x), index[None].expand(3, 6)
        sums = x.scatter_add(0, rows, x * 2), x.scatter_reduce(0, rows, x.sin(), "amax", include_self=False)
        return *sums, x.gather(0, rows), x.T.gather(1, columns), x.gather(0, rows[:, :2]), x.scatter(0, rows, 2.0)

    assert_matches_eager(function, [(torch.randn(6, 3, requires_grad=True), torch.randint(6, (6,))) for _ in range(2)])
    with pytest.raises(RuntimeError, match="out of"):
        strictly(function)(torch.ones(6, 3), torch.full((6,), 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_running_sums_of_many_narrow_lines(dtype, device):
    def function(x):
        return x.cumsum(1), x[..., 0].cumsum(1), x[:2, :, 1].sign().cumprod(-1), x.permute(2, 0, 1).cumsum(2)

    calls = [(fill(filling, (80, 300, 3), dtype, torch.Generator()).round(),) for filling in ("integers", "holes")]
    assert_matches_eager(function, calls, device=device)


@pytest.mark.parametrize("seed", range(3))
def test_a_large_array_is_transposed_in_tiles_from_any_order_to_any_other(seed):
    chance, shape = random.Random(seed), (3, 1, 24, 10, 9, 17)
    orders = [chance.sample(range(6), 6) for _ in range(7)]

    def function(x):
        y = x.permute(orders[0]) * 2
        return [y.permute(order).contiguous() for order in orders] + [y.sum(order[:2]) for order in orders]

    assert_matches_eager(function, [(torch.randint(-9, 9, shape).float(),) for _ in range(2)])


@pytest.mark.parametrize("shape", [(3, 9, 11), (2, 3, 9, 11)])
def test_unfolding_by_slices(shape, device):
    def function(x):
        return F.unfold(x, (2, 3), (2, 1), (1, 2), (3, 2)), F.unfold(x.mT, 1), F.unfold(x, 8)

    assert_matches_eager(function, [(torch.randn(shape, requires_grad=True),) for _ in range(2)], device=device)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="its export keeps the region, which `lower` refuses")
def test_the_lowered_form_of_a_repeated_region_loads(tmp_path):
    model, x = nn.Sequential(*(Block(8, 8) for _ in range(3))), torch.randn(2, 8)
    xla_backend.lower(model, x).save(tmp_path / "saved")
    torch.testing.assert_close(xla_backend.load(tmp_path / "saved")(x), model(x))


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x.median(), 2**16),
        (lambda x: x.cummax(0), 2**16),
        (lambda x: x % 0.3, 2**16),
        (lambda x: x.long().sort()[0], 2**16),
        (lambda x: x.round().view(4, -1).cumsum(1), 2**19),
        (lambda x: x.round().scatter_add(0, x.abs().long(), x.round()), 2**19),
    ],
)
def test_a_slow_form_is_left_to_eager_where_it_is_large_and_says_so(function, size):
    small, large = torch.randn(100), torch.randn(size)
    assert not xla_backend.explain(function, small).fallbacks
    (fallback,) = xla_backend.explain(function, large).fallbacks
    assert "faster in eager" in fallback.reasons[0]
    assert not assert_matches_eager(function, [(large,)]).fallback_ops


def test_a_convolution_inside_a_branch_gets_its_weight_in_the_fast_order():
    xla_backend.clear_caches()
    strictly(F.conv2d)(torch.ones(2, 64, 24, 24), torch.ones(64, 64, 3, 3))
    (entry,) = (entry for stage in _stages for entry in stage.executables.cache._entries.values())
    assert set(re.findall(r"dim_labels=([^,\s]+)", entry.value.loaded.hlo_modules()[0].to_string())) == {
        "b01f_01io->b01f"
    }


class Block(nn.Linear):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return x + F.layer_norm(super().forward(x), [8]).tanh()


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_repeated_region_is_compiled_once(trains, dynamic):
    model = nn.Sequential(*(Block(8, 8) for _ in range(6))).requires_grad_(trains)
    compiled = strictly(lambda x: model(x), dynamic=dynamic)
    for x in torch.randn(2, 3, 8, requires_grad=trains):
        actual, expected = compiled(x), model(x)
        torch.testing.assert_close(actual, expected)
        assert actual.untyped_storage().resizable()
        if trains:
            torch.testing.assert_close(
                *(torch.autograd.grad(y.sum(), list(model.parameters())) for y in (actual, expected))
            )
    stats = xla_backend.stats()
    regions = 2 if torch.__version__ < "2.10" else 1  # Its Dynamo traces the first block apart.
    assert stats.compiles <= regions * (1 + 2 * trains)
    assert stats.executions >= 12


def test_a_region_leaves_its_inputs_and_its_earlier_results_alone():
    @torch.compiler.nested_compile_region
    def doubled(x):
        return x * 2

    def function(x):
        first = doubled(x)
        x.add_(1)
        return first, doubled(first), doubled(x)

    assert_matches_eager(function, [(torch.randn(2**15),) for _ in range(3)])


def layers(x, kernel, weight):
    heads = F.linear(F.conv2d(x, kernel, padding=1), weight)
    return F.scaled_dot_product_attention(heads, heads, heads)


@pytest.mark.parametrize("rank", range(4))
def test_whichever_method_is_timed_fastest_gives_eagers_answer(rank, monkeypatch, caplog):
    autotuning._choices.clear()
    monkeypatch.setattr(autotuning.Autotuner, "_timed", lambda _, methods, problem: methods[rank % len(methods)].name)
    calls = [(torch.randn(2, 8, 9, 16), torch.randn(8, 8, 3, 3) / 9, torch.randn(16, 16) / 4) for _ in range(2)]
    with caplog.at_level(logging.DEBUG, "xla_backend.lowering.methods"):
        assert_matches_eager(layers, calls, options={"autotune": True, "strict": True}, **LONG_SUMS)
    assert ["dense", "Winograd", "im2col by shifts", "im2col by taps"][rank] in caplog.messages


def test_max_autotune_keeps_its_choices_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_BACKEND_CACHE_DIR", str(tmp_path))
    args = torch.randn(2, 8, 9, 16), torch.randn(8, 8, 3, 3) / 9, torch.randn(16, 16) / 4
    for factor in (1, 2):
        autotuning._choices.clear()
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *args, factor=factor: layers(*args) * factor, backend="xla", mode="max-autotune"
        )
        torch.testing.assert_close(compiled(*args), layers(*args) * factor, **LONG_SUMS)
        monkeypatch.setattr(autotuning.Autotuner, "_timed", pytest.fail)
    assert (xla_backend.stats().compiles, xla_backend.stats().eager_runs) == (2, 0)
    assert len(xla_backend.disk_cache().entries()) > 2
