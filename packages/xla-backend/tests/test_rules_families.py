"""Operators and arguments that torch's operator database lacks, or that a slice of it would miss."""

import copy

import pytest
import torch
import torch.nn.functional as F
import xla_backend
from helpers import strictly
from torch import linalg, nn
from xla_backend.testing import assert_matches_eager


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_fourier_transforms():
    def transform(x):
        spectrum = torch.fft.rfftn(x, norm="ortho")
        return spectrum, torch.fft.irfft2(spectrum, (4, 7)), torch.fft.ifftn(x * 1j), torch.fft.hfft(spectrum, dim=1)

    assert_matches_eager(transform, [[leaf(2, 3, 4, 5)]])


def test_windows_and_frequencies():
    def windows():
        kinds = torch.bartlett_window, torch.blackman_window, torch.hamming_window, torch.kaiser_window
        made = [kind(length, periodic) for kind in kinds for length, periodic in [(1, True), (6, True), (7, False)]]
        return made, torch.hamming_window(5, True, 0.6, 0.4), torch.fft.fftfreq(6, 0.5), torch.fft.rfftfreq(5)

    assert_matches_eager(windows, [[]])


def test_linear_algebra():
    def solve(a, b):
        positive = a @ a.mT + torch.eye(4)
        solved = linalg.solve(a, b), linalg.inv(a), torch.cholesky_solve(b, linalg.cholesky(positive))
        return (
            solved,
            linalg.slogdet(a)[1],
            linalg.eigvalsh(positive),
            linalg.svdvals(b),
            linalg.qr(b)[1],
            linalg.pinv(b),
        )

    assert_matches_eager(solve, [[leaf(2, 4, 4), leaf(2, 4, 3)]])


def test_failed_factorisations_report_where_they_failed():
    def infos(a):
        return linalg.cholesky_ex(a).info, linalg.lu_factor_ex(a).info, linalg.inv_ex(a).info, linalg.det(a)

    diagonals = [[1.0, 2, 3, 4, 5], [0, 1, 1, 1, 1], [1, 1, -1, 0, 1], [1, 1, 1, 1, 0]]
    assert_matches_eager(infos, [[torch.tensor(diagonals).diag_embed()]])


def test_resizing():
    def resize(x):
        smooth = [F.interpolate(x, (4, 13), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")]
        scaled = F.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True)
        pooled = F.adaptive_avg_pool2d(x, (4, 5)), F.adaptive_max_pool2d(x, (2, 3)), F.adaptive_avg_pool3d(x, (1, 3, 4))
        return smooth, scaled, pooled, F.pad(x, (2, -1, 0, 3), "reflect"), F.pad(x, (-1, 2, 3, 0), "replicate")

    assert_matches_eager(resize, [[leaf(2, 2, 9, 10)]])


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners"),
    [("bilinear", "border", True), ("bicubic", "reflection", False), ("nearest", "zeros", False)],
)
def test_grid_sample(mode, padding, align_corners):
    sample = lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners)  # noqa: E731
    assert_matches_eager(sample, [[leaf(2, 3, 4, 5), leaf(2, 3, 6, 2)]])


def test_embedding_bags_with_padding_and_an_empty_bag():
    def bags(weight, scales, index, offsets):
        pooled = [F.embedding_bag(index, weight, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]
        scaled = F.embedding_bag(index, weight, offsets, mode="sum", per_sample_weights=scales)
        return pooled, scaled, F.embedding_bag(index, weight, offsets, include_last_offset=True)

    assert_matches_eager(bags, [[leaf(5, 3), leaf(6), torch.tensor([4, 2, 0, 2, 1, 1]), torch.tensor([0, 3, 3, 4, 6])]])


def test_losses_and_norms():
    def losses(x, gain, target):
        weight = gain.detach().abs()
        entropies = [F.cross_entropy(x, target, weight, ignore_index=1, reduction=how) for how in ("mean", "none")]
        return entropies, F.rms_norm(x, (4,), gain), torch._weight_norm(x, x[:, :1].exp(), 0), F.pdist(x, 3)

    assert_matches_eager(losses, [[leaf(5, 4), leaf(4), torch.tensor([0, 1, 3, 2, 3])]])


@pytest.mark.parametrize(
    ("kind", "options", "trains"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}, False),
        (nn.LSTM, {"bias": False, "bidirectional": True}, True),
        (nn.LSTM, {}, True),
        (nn.modules.rnn.GRU, {}, True),  # Importing torch_xla replaces nn.GRU with a class of its own.
    ],
)
def test_recurrent_layers(kind, options, trains):
    layer = kind(3, 4, **options).requires_grad_(trains)
    twin = copy.deepcopy(layer)
    compiled = strictly(lambda x: twin(x))
    for x in torch.randn(2, 3, 2, 3):
        with torch._dynamo.config.patch(allow_rnn=True):
            actual, expected = compiled(x), layer(x)
        torch.testing.assert_close(actual, expected)
        if trains:
            (actual[0].square().sum() + expected[0].square().sum()).backward()
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in layer.parameters()])
    assert xla_backend.stats().executions == (4 if trains else 2)


def test_int8_products():
    def products(left, right, x, scales):
        return torch._int_mm(left, right.t()), torch._weight_int8pack_mm(x, right, scales)

    left, right = torch.randint(-128, 128, (2, 32, 64), dtype=torch.int8)
    assert_matches_eager(
        products, [[left, right, torch.randint(9, (4, 64)).float(), 2.0 ** torch.randint(-3, 3, (32,))]]
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_products_and_casts(dtype):
    def products(left, right, scale, bias, wide):
        left, right = left.to(dtype), right.to(dtype).t()
        return torch._scaled_mm(left, right, scale, scale * 4, bias, out_dtype=torch.float32), wide.to(dtype).float()

    wide = torch.tensor([0.3, -17.0, 448.0, 470.0, -1e6, torch.inf, torch.nan, 1e-3])
    assert_matches_eager(products, [[*torch.randn(2, 16, 32), torch.tensor(0.5), torch.randn(16), wide]])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch has no scaled_mm on the CPU")
def test_float8_products_scaled_by_rows():
    def product(left, right, left_scale, right_scale):
        rows = F.ScalingType.RowWise
        return F.scaled_mm(left, right.t(), left_scale, rows, right_scale.t(), rows, output_dtype=torch.float32)

    scales = 2.0 ** torch.randint(-2, 3, (2, 16, 1))
    assert_matches_eager(product, [[*torch.randn(2, 16, 32).to(torch.float8_e4m3fn), *scales]])


def test_moving_elements():
    def move(x, y, mask):
        copies = torch.select_copy(x, 0, 1), torch.slice_copy(x, 1, 1, 3)
        return x.diagonal_scatter(y[0, :2], 2), x.masked_scatter(mask, y), x.take(mask.sum()), copies

    assert_matches_eager(move, [[leaf(3, 4), leaf(3, 4), torch.tensor([True, False, True, True])]])


def test_unique_consecutive_along_a_negative_dimension():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        x = torch.tensor([[1, 1, 2], [3, 3, 4]])
        assert_matches_eager(lambda x: x.unique_consecutive(dim=-1) + 1, [[x]], options={})


def test_addcdiv_by_a_changing_number():
    calls = [[torch.randn(3), torch.rand(3) + 1, rate] for rate in (0.1, 0.2)]
    assert_matches_eager(lambda x, y, rate: x.addcdiv_(y, y + 1, value=-rate), calls, dynamic=True)


def test_foreach_operators():
    def each(xs, ys, scale):
        sums = torch._foreach_add(xs, ys, alpha=2), torch._foreach_addcdiv(xs, xs, ys, [2.0, 3.0])
        scaled = torch._foreach_mul(xs, [2, 3]), torch._foreach_div(xs, scale), torch._foreach_pow(2.0, xs)
        torch._foreach_lerp_(xs, ys, 0.3)
        return sums, scaled, torch._foreach_norm(xs, 1, dtype=torch.float64), torch._foreach_maximum(xs, ys)

    assert_matches_eager(
        each, [[[torch.randn(3), torch.randn(2, 2)], [torch.rand(3), torch.rand(2, 2)], torch.rand(())]]
    )


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="newer torch does not trace this gradient")
def test_the_gradient_of_index_fill_counts_a_repeated_index_once():
    calls = [[leaf(4, 3), torch.tensor([2, 0, 2]), leaf()]]
    assert_matches_eager(lambda x, index, value: x.index_fill(0, index, value), calls, options={})


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo refuses it")
def test_view_copy_of_a_transpose():
    assert_matches_eager(lambda x: torch.view_copy(x.t(), (12,)), [[leaf(3, 4)]])


@pytest.mark.parametrize("offsets", [[0, 3, 6], [0, 1, 6]])
@pytest.mark.parametrize("padding", [None, 2])
def test_embedding_bags_that_could_be_of_one_length(offsets, padding):
    def pool(weight, index, offsets, scales):
        mean = F.embedding_bag(index, weight, offsets, padding_idx=padding)
        return mean, F.embedding_bag(index, weight, offsets, mode="sum", per_sample_weights=scales, padding_idx=padding)

    assert_matches_eager(pool, [[leaf(5, 4), torch.arange(9) % 5, torch.tensor(offsets), leaf(9)] for _ in range(2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32, torch.uint8, torch.bool])
def test_stable_sorts_of_ties_and_extremes(dtype):
    if dtype.is_floating_point:
        values = [0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1.5, -1.5, torch.finfo(dtype).min]
    else:
        values = [0, 1] if dtype == torch.bool else [0, 1, 7, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    calls = [[torch.tensor(values, dtype=dtype)[torch.randint(len(values), (40, 33))]] for _ in range(2)]

    def sorts(x):
        return [tuple(x.sort(stable=True, dim=dim, descending=down)) for dim in (0, -1) for down in (False, True)]

    assert_matches_eager(sorts, calls, rtol=0, atol=0)


def test_atan2_in_every_quadrant_and_at_every_scale():
    sizes = torch.tensor([0.0, 1e-30, 1e-4, 0.3, 1.0, 1.1, 7.0, 1e30, torch.inf, torch.nan])
    values = torch.cat([sizes, -sizes, torch.randn(300)])

    def angles(x):
        angle = torch.atan2(x[:, None], x)
        return angle, angle.signbit() & ~angle.isnan(), x.atan()

    assert_matches_eager(angles, [[values]], rtol=1e-6, atol=1e-37)
