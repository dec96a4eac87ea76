"""Where XLA's arithmetic differs from eager's unless a rule takes care."""

import math

import pytest
import torch
import torch.nn.functional as F
from xla_backend._compat._jax import CAN_KEEP_DENORMALS
from xla_backend.testing import assert_matches_eager

NAN, INF = math.nan, math.inf
EXTREMES = [0.0, -0.0, 1e-30, 0.3, -0.7, 1.0, 2.5, -3.0, 60.0, -60.0, 200.0, -200.0, 1e30, -1e30, INF, -INF, NAN]


def together(table):
    """One function, and so one compile, whose results are named after the table's entries."""
    return lambda *args: {name: function(*args) for name, function in table.items()}


IDENTITIES_THAT_ROUNDING_BREAKS = {
    "log of exp": lambda x: x.exp().log(),
    "log of exp, through a view": lambda x: x.exp()[None].log(),
    "log of a power": lambda x: x.pow(x).log(),
    "log of a root": lambda x: x.sqrt().log(),
    "root of a square": lambda x: (x * x).sqrt(),
    "root of a power": lambda x: x.pow(2).sqrt(),
    "product of exps": lambda x: x.exp() * (-x).exp(),
    "quotient of exps": lambda x: x.exp() / (x - 1).exp(),
    "power of exp": lambda x: x.exp().pow(0.01),
    "power of a power": lambda x: x.pow(6.0).pow(1 / 6),
    "square of rsqrt": lambda x: x.rsqrt() * x.rsqrt(),
    "quotient of a quotient": lambda x: (x / x.flip(0)) / x.roll(1),
    "division by a quotient": lambda x: x / (x.flip(0) / x.roll(1)),
    "reciprocal of a reciprocal": lambda x: (x * 1e-10).reciprocal().reciprocal(),
    "rounding by a large constant": lambda x: (x + 12582912.0) - 12582912.0,
    "scaling up and down": lambda x: (x * 1e30) * 1e-30,
    "scaling up and dividing": lambda x: (x * 2.0**100) / 2.0**100,
    "times zero": lambda x: x * 0,
    "minus itself": lambda x: x - x,
    "over itself": lambda x: x / x,
    "through half precision": lambda x: x.half().float(),
}


def test_identities_that_rounding_breaks_are_not_applied():
    assert_matches_eager(together(IDENTITIES_THAT_ROUNDING_BREAKS), [[torch.tensor(EXTREMES)]])


def test_division_by_a_constant_is_exact():
    def divide(x):
        return x / 3, x / 0.1, (x / 7).floor(), x // 0.1, x % 0.1, x.div(49, rounding_mode="trunc")

    assert_matches_eager(divide, [[torch.arange(5000.0)]], rtol=0, atol=0)


def test_complex_division_by_zero():
    assert_matches_eager(lambda z: torch.view_as_real(z / 0), [[torch.tensor([1 + 2j, -1, 0])]])


def test_numbers_and_mixed_dtypes_promote_as_in_eager():
    def mix(byte, whole, half, zero_dim):
        compared = byte < 300, byte == -1, whole == 2.5, half == 0.1, half == zero_dim
        scaled = byte + 300, 1 - byte, whole / 3, 2**whole, half * 1e5, half / 1e5, half * zero_dim, half % 0.3
        return compared, scaled, byte.clamp(3, 100.5), torch.where(byte > 9, half, zero_dim), torch.cat([byte, half])

    byte, whole = torch.tensor([0, 44, 200, 255], dtype=torch.uint8), torch.tensor([-7, 0, 3, 2**31 - 1]).int()
    half, zero_dim = torch.tensor([-1.5, 0.1, 6e4, NAN]).half(), torch.tensor(0.1, dtype=torch.float64)
    assert_matches_eager(mix, [[byte, whole, half, zero_dim]])


def test_integer_linspace_truncates_as_in_eager():
    assert_matches_eager(lambda: torch.linspace(4.3, 50, 50, dtype=torch.int32) + 1, [[]], options={})


SIGNED_ZEROS = {
    "add": lambda x: x + 0.0,
    "neg": torch.neg,
    "abs": torch.abs,
    "mul": lambda x: x * 0,
    "floor_divide": lambda x: x // 3,
    "ceil": torch.ceil,
    "round": torch.round,
    "trunc": torch.trunc,
    "sign": torch.sign,
    "fmod": lambda x: x.fmod(3),
    "rsub": lambda x: 0 - x,
}


def test_zeros_keep_their_signs():
    def signs(x):
        return {name: result.signbit() for name, result in together(SIGNED_ZEROS)(x).items()}

    assert_matches_eager(signs, [[torch.tensor([0.0, -0.0, 0.25, -0.25, 3.0, -3.0])]])


NAN_SPREADING = {
    "max": torch.max,
    "min": torch.min,
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(0),
    "aminmax": lambda x: tuple(x.aminmax(dim=1)),
    "max with indices": lambda x: tuple(x.max(1)),
    "argmin": torch.argmin,
    "infinity norm": lambda x: torch.linalg.vector_norm(x, INF),
    "logsumexp": lambda x: x.logsumexp(1),
    "softmax": lambda x: x.softmax(1),
    "cummax": lambda x: tuple(x.cummax(1)),
    "topk": lambda x: x.topk(2).values,
    "adaptive_max_pool": lambda x: F.adaptive_max_pool1d(x, 3, return_indices=True),
    "scatter amax": lambda x: x[:, :1].scatter_reduce(1, torch.zeros_like(x, dtype=torch.long), x, "amax"),
}


def test_a_nan_survives_large_reductions():
    x = torch.randn(4, 50_000)
    x[1, 31_234] = x[3, 0] = NAN
    assert_matches_eager(together(NAN_SPREADING), [[x]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_float32(dtype):
    def reduce(x):
        return x.sum(), x.mean(1), x.var(), x.cumsum(1), x.norm(), x.softmax(1), F.adaptive_avg_pool1d(x, 3)

    assert_matches_eager(reduce, [[torch.rand(2, 10_000).to(dtype)]])


@pytest.mark.xfail(not CAN_KEEP_DENORMALS, reason="this jaxlib always flushes denormals")
def test_denormals_are_kept():
    x = torch.tensor([1e-40, -1e-44, 1e-30, 0.0])
    assert_matches_eager(lambda x: (x * 2, x * 1e-10, x > 0, x + x), [[x]], rtol=0, atol=0)


def test_frexp_reads_denormals():
    assert_matches_eager(lambda x: tuple(x.frexp()), [[torch.tensor([1e-40, -1e-44, *EXTREMES[:-3]])]], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integers_wrap_at_their_limits(dtype):
    def wrap(x, y):
        return x + y, x * y, -x, x.abs(), x // y, x % y, x.fmod(y), x**3, x >> y, x << y, x.sum(), x.sort(0, True)[0]

    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.max, -7, 0, 7], dtype=dtype)
    assert_matches_eager(wrap, [[x[:, None], torch.tensor([limits.min, limits.max, -2, 3, 70], dtype=dtype)]])


def test_special_functions_at_poles_and_negative_arguments():
    def special(x, y):
        polygammas = [torch.polygamma(order, x) for order in (0, 2, 5)]
        return polygammas, torch.igamma(x, y), torch.igammac(x, y), torch.special.erfcx(x), torch.special.log_ndtr(x)

    x = torch.tensor([0.0, -0.0, -1.0, -2.25, -8.75, -30.25, 0.5, 4.0, 40.0, INF, NAN], dtype=torch.float64)
    assert_matches_eager(special, [[x, x[:, None].clone()]])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_empty_and_scalar_tensors(shape):
    def reduce(x):
        scans = x.cumsum(0), x.cummax(0)[1], x.logcumsumexp(0), x.softmax(0), x.sort(0)[1]
        return x.sum(), x.mean(0), x.prod(), x.any(), x.all(0), x.median(), x.logsumexp(0), x.norm(), scans

    assert_matches_eager(reduce, [[torch.randn(shape)]])


def test_ranks_with_ties_and_nans():
    def rank(x):
        sorts = [x.sort(stable=True, descending=descending) for descending in (False, True)]
        ranked = [*sorts, x.median(1), x.nanmedian(1), x.cummin(1), x.max(1), x.min(1)]
        ends = x.topk(3).values, x.topk(3, largest=False).values, x.kthvalue(6).values
        return [tuple(pair) for pair in ranked], ends, torch.searchsorted(sorts[0][0], x), torch.bucketize(x, x[0])

    x = torch.tensor([[1, 0.0, -0.0, 1, -INF, INF], [2, NAN, 2, -NAN, -1, 2], [3, 3, 3, 3, 3, 3]])
    assert_matches_eager(rank, [[x]])


ELEMENTARY = (
    "acos acosh asin asinh atan atanh cos cosh erf erfc erfinv exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt "
    "sigmoid sin sinh sqrt tan tanh ceil floor round trunc"
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_elementary_functions_in_vectorised_loops(dtype):
    def apply(x):
        return {name: getattr(torch, name)(x) for name in ELEMENTARY.split()}, x.atan2(x.t()), x.abs().pow(x.t())

    assert_matches_eager(apply, [[(torch.randn(70, 70) * 2).to(dtype)]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.bool])
def test_long_running_sums_and_products_are_eagers_to_the_last_bit(dtype):
    def scans(x):
        return x.cumsum(1), x.permute(2, 0, 1).cumprod(-1), x.flatten().cumsum(0), x[0].cumsum(-2)

    assert_matches_eager(scans, [[(1 + torch.randn(3, 300, 5) / 9).to(dtype)] for _ in range(2)], rtol=0, atol=0)


def test_logarithms_of_exact_powers_are_exact(device):
    twos, tens = torch.tensor([2.0**n for n in range(-40, 41)]), torch.tensor([10.0**n for n in range(10)])
    calls = [[twos, tens], [twos.double(), tens.double()]]
    assert_matches_eager(lambda x, y: (x.log2(), y.log10().floor()), calls, device=device, rtol=0, atol=0)


def test_constant_rows_have_no_spread_and_huge_ones_a_finite_one(device):
    def spreads(rows, huge):
        return torch.nn.functional.layer_norm(rows, (768,), eps=1e-12), rows.std(-1) == 0, huge.std()

    arguments = (torch.rand(64, 1) * 10).expand(64, 768).contiguous(), torch.randn(10_000) * 1e18
    assert_matches_eager(spreads, [arguments], device=device, rtol=1e-4, atol=1e-4)


def test_a_bound_that_the_dtype_cannot_hold_is_treated_as_in_eager():
    def outcome(clamp):
        """Older torch raises, and newer torch ignores such a bound."""
        try:
            return clamp(torch.tensor([7, 250], dtype=torch.uint8)).tolist()
        except RuntimeError as error:
            return "without overflow" in str(error) or error

    assert outcome(torch.compile(lambda x: x.clamp(0, 256), backend="xla")) == outcome(lambda x: x.clamp(0, 256))


def test_membership_of_a_number():
    assert_matches_eager(lambda x: (torch.isin(x, 2), torch.isin(2, x)), [[torch.tensor([1, 2, 3])]])


def test_the_gradient_of_an_overwritten_slice(device):
    arguments = [torch.randn(3, rows, 9, requires_grad=True) for rows in (9, 4)]
    assert_matches_eager(lambda x, y: torch.slice_scatter(x, y, 1, 0, 4).sum(1), [arguments], device=device)
