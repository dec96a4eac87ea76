"""Elementary functions and activations."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.barriers import Seal, divide
from xla_backend.lowering.helpers import aten, compute, elementwise
from xla_backend.lowering.kernels import elementary
from xla_backend.lowering.registry import lowers

_NAMED_ALIKE = "acos acosh asin asinh atan atanh cos cosh erf erfc expm1 log1p rsqrt sin sinh sqrt tan tanh"

for _name in _NAMED_ALIKE.split():
    elementwise(getattr(aten, _name).default)(getattr(lax, _name))

elementwise(aten.exp2.default)(lambda x: jnp.power(2, x))
elementwise(aten.exp.default)(elementary.exp)
elementwise(aten.log.default)(elementary.log)
elementwise(aten.log2.default)(elementary.log2)
elementwise(aten.log10.default)(elementary.log10)
elementwise(aten.hypot.default)(jnp.hypot)


@elementwise(aten.erfinv.default)
def _erfinv(x: Array) -> Array:
    """XLA's is a few digits short in the tails, where one step of Newton's method restores them."""
    rough = lax.erf_inv(abs(x))
    refined = rough + (lax.erfc(rough) - (1 - abs(x))) * (math.sqrt(math.pi) / 2) * lax.exp(rough * rough)
    return jnp.copysign(jnp.where((abs(x) > 0.5) & (abs(x) < 1), refined, rough), x)


def _atan2(seal: Seal, y: Array, x: Array) -> Array:
    if y.dtype != np.float32:
        # XLA makes atan(y / x) of it wherever it takes `x` for positive, zero included.
        return jnp.arctan2(y, seal(jnp.asarray(x)))
    # XLA vectorises atan, and calls the C library for each element of atan2.
    rise, run = jnp.abs(y), jnp.abs(x)
    is_steep = rise > run
    slope = divide(jnp.where(is_steep, run, rise), jnp.where(is_steep, rise, run))
    angle = lax.atan(jnp.where(rise == run, jnp.sign(rise), slope))
    angle = jnp.where(is_steep, math.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(jnp.signbit(x), math.pi - angle, angle), y)


lowers(aten.atan2.default)(lambda ctx, y, x: compute(ctx, functools.partial(_atan2, ctx.seal), y, x))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + lax.exp(-x))


elementwise(aten.sigmoid.default)(_sigmoid)
elementwise(aten.silu.default)(lambda x: x / (1 + lax.exp(-x)))
elementwise(aten.leaky_relu.default)(lambda x, slope: jnp.where(x > 0, x, x * slope))
elementwise(aten.hardshrink_backward.default)(lambda grad, x, limit: jnp.where(abs(x) <= limit, 0, grad))
elementwise(aten.threshold_backward.default, seals=False)(lambda grad, x, threshold: jnp.where(x <= threshold, 0, grad))


@elementwise(aten.elu.default)
def _elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    return jnp.where(x > 0, x * scale, lax.expm1(x * input_scale) * (alpha * scale))


@elementwise(aten.gelu.default)
def _gelu(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 * x * (1 + lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))
