"""Special functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast
from xla_backend.lowering.helpers import aten, compute, elementwise
from xla_backend.lowering.registry import lowers


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """For the functions whose float32 versions in XLA are much less accurate than eager's."""
    return lambda *operands: function(*(cast(jnp.asarray(x), np.dtype(np.float64)) for x in operands))


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, jnp.copysign(np.inf, -x), lax.digamma(x))


def _trigamma(x: Array) -> Array:
    reflects = x < 0.5
    series = jnp.where(x == np.inf, 0, lax.zeta(jnp.full_like(x, 2), jnp.where(reflects, 1 - x, x)))
    return jnp.where(reflects, (math.pi / lax.sin(math.pi * x)) ** 2 - series, series)


def _zeta(x: Array, q: Array) -> Array:
    """XLA's series holds for a positive `q` only, so the terms before that are added one by one."""
    x, q = jnp.broadcast_arrays(x, q)
    is_pole = (q <= 0) & (q == lax.floor(q))

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        head, q = state
        return head + jnp.where(q < 0, q**-x, 0), jnp.where(q < 0, q + 1, q)

    start = (jnp.zeros_like(x), jnp.where(is_pole, 1, q))
    head, shifted = lax.while_loop(lambda state: jnp.any(state[1] < 0), add_term, start)
    edges = [x == 1, x < 1, is_pole, q == np.inf]
    # For a huge exponent only the first term counts, and the series of older releases overflows.
    tail = jnp.where((x > 1e15) & (shifted <= 1), shifted**-x, lax.zeta(x, shifted))
    return jnp.select(edges, [np.inf, np.nan, np.inf, np.nan], head + tail)


def _incomplete_gamma(is_upper: bool, a: Array, x: Array) -> Array:
    inner = (special.gammaincc if is_upper else special.gammainc)(a, x)
    none, whole = float(is_upper), float(not is_upper)
    is_undefined = (x < 0) | (a < 0) | ((a == 0) & ~(x > 0)) | (jnp.isinf(a) & jnp.isinf(x))
    edges = jnp.broadcast_arrays(is_undefined, a == 0, (x == 0) | jnp.isinf(a), jnp.isinf(x))
    return jnp.select(edges, [np.nan, whole, none, whole], inner)


@lowers(aten.polygamma.default)
def _polygamma(ctx: Context, order: int, x: Array) -> Any:
    def higher(x: Array) -> Any:
        return (-1) ** (order + 1) * float(math.factorial(order)) * _zeta(jnp.full_like(x, order + 1), x)

    return compute(ctx, _in_float64({0: _digamma, 1: _trigamma}.get(order, higher)), x)


def _erfcx(x: Array) -> Array:
    # Beyond 25 the product overflows, and the asymptotic series is exact to rounding.
    series = functools.reduce(lambda tail, k: 1 - (2 * k - 1) / (2 * x * x) * tail, range(7, 0, -1), jnp.ones_like(x))
    return jnp.where(x < 25, lax.exp(x * x) * lax.erfc(x), series / (x * math.sqrt(math.pi)))


def _log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, lax.log(_erfcx(-t) / 2) - t * t, lax.log1p(-lax.erfc(t) / 2))


elementwise(aten.lgamma.default)(_in_float64(lax.lgamma))
elementwise(aten.digamma.default)(_in_float64(_digamma))
elementwise(aten.special_zeta)(_in_float64(_zeta))
elementwise(aten.igamma.default)(_in_float64(functools.partial(_incomplete_gamma, False)))
elementwise(aten.igammac.default)(_in_float64(functools.partial(_incomplete_gamma, True)))
elementwise(aten.special_erfcx.default)(_in_float64(_erfcx))
elementwise(aten.special_log_ndtr.default)(_in_float64(_log_ndtr))
elementwise(aten.special_ndtri.default)(special.ndtri)
elementwise(aten.special_i0e.default)(lax.bessel_i0e)
elementwise(aten.special_i1e.default)(lax.bessel_i1e)
elementwise(aten.i0.default, aten.special_modified_bessel_i0.default)(special.i0)
elementwise(aten.special_i1.default, aten.special_modified_bessel_i1.default)(special.i1)
elementwise(aten.special_spherical_bessel_j0.default)(
    lambda x: jnp.where(jnp.isinf(x), 0, jnp.where(x == 0, 1, lax.sin(x) / x))
)
