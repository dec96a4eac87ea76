"""A program for each guard in `lowering/miscompiles.py` and `barriers.py`, which XLA gets wrong without it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import LONG_SUMS
from numeric_programs import shifted
from xla_backend.testing import assert_matches_eager

NAN, INF = torch.nan, torch.inf
EXACT = {"rtol": 0, "atol": 0}


def with_nan(*shape):
    x = torch.randn(shape)
    x.view(-1)[x.numel() // 3] = NAN
    return x


def test_reductions_keep_what_the_operators_around_them_do(device):
    def sums(x, signed, finite):
        return (
            x.relu().sum(),
            torch.maximum(x, x.flip(0)).sum(),
            signed.byte().amax(),
            (signed.byte() - 100).float().mean(),
            (finite.bfloat16().float() - finite).abs().sum(),
            (finite.clamp(-1, 1) * 0.1 + 88.5).exp().amax().isfinite(),
        )

    arguments = with_nan(5000), torch.randint(-128, 128, (5000,), dtype=torch.int8), torch.randn(5000)
    assert_matches_eager(sums, [arguments], device=device, **LONG_SUMS)


def test_a_long_column_of_short_products(device):
    arguments = torch.randn(16385, 3, dtype=torch.float64), torch.randn(3, 3, dtype=torch.float64)
    assert_matches_eager(lambda x, w: (x @ w.T).square().sum(1), [arguments], device=device)


def test_a_sum_of_products_in_seven_dimensions(device):
    arguments = torch.randn(2, 2, 1, 3, 4, 8, 8, 8).unbind()
    assert_matches_eager(lambda a, b: (a * b).sum(3), [arguments], device=device)


def test_a_slice_is_read_before_its_neighbour_overwrites_it(device):
    def moves(x, w):
        last = x * 2
        last[0] = last[:, 0].clone()
        return shifted(x + 1), shifted(x * 3) @ w, shifted(x.square().sum(1, True)), last

    integers = [torch.randint(-9, 9, (16, 16)).float() for _ in range(2)]
    assert_matches_eager(moves, [integers], device=device, **EXACT)
    assert_matches_eager(lambda x: shifted(x + 1), [[torch.randn(16385, 3)]], device=device, **EXACT)


def test_a_crop_before_a_window(device):
    def windows(x, w):
        cropped = F.pad(x, (-2, 1, 1, -3))
        return F.conv2d(cropped, w), F.avg_pool2d(cropped, 9, 1), F.max_pool2d(cropped, 9, 1)

    assert_matches_eager(windows, [[torch.randn(2, 20, 14, 14), torch.randn(4, 20, 3, 3)]], device=device, **LONG_SUMS)


def test_arctangents_of_wide_vectors(device):
    assert_matches_eager(lambda x: (x.atan(), torch.atan2(x, torch.ones_like(x))), [[torch.randn(4096)]], device=device)


def test_the_angle_of_a_zero_that_xla_can_foresee(device):
    def angle(x):
        zero = ((x > 0) ^ (x > 0)).to(x.dtype)
        return torch.atan2(zero, zero) + x

    assert_matches_eager(angle, [[torch.randn(5)], [torch.randn(5, dtype=torch.float64)]], device=device, **EXACT)


def test_extremes_keep_nan(device):
    def extremes(x):
        return x.relu(), x.clamp(-1, 1), torch.minimum(x * 2, x.flip(-1)), x.amax(-1), F.max_pool2d(x, 3, 1)

    assert_matches_eager(extremes, [[with_nan(2, 8, 8)]], device=device, **EXACT)


def test_no_identity_hides_an_overflow_or_a_nan(device):
    def identities(x, n):
        floats = x * (x > 0), x.abs() >= 0, x.exp().log().isinf(), (x + 1e4) - 1e4, (x + 0.0).signbit() & (x == 0)
        return *floats, n * n < 0, n.abs() < 0, n * n % 16

    x, n = torch.tensor([NAN, INF, -INF, -0.0, 100, 0.1234]), torch.tensor([50_000, 3, -(2**31)], dtype=torch.int32)
    assert_matches_eager(identities, [[x, n]], device=device, **EXACT)


def test_half_precision_is_rounded_after_each_operator(device):
    arguments = torch.randn(3, 256).bfloat16().unbind()
    assert_matches_eager(lambda a, b, c: ((a * b + c) * a, a - 0.3 > 0), [arguments], device=device, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_is_rounded_before_it_is_added_to(dtype, device):
    def differences(a, b, c):
        return a * a - b * b, a * c + b, (a * 1e9).softmax(-1), (a * 1e10).logsumexp(-1), a.tanh() - b.tanh()

    a, c = torch.randn(2, 16, 10, dtype=dtype)
    assert_matches_eager(differences, [[a, a.clone(), c]], device=device, **EXACT)
