"""Exponentials and logarithms that are exact where eager's are, and that reach the denormals where XLA keeps them."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend._compat._jax import CAN_KEEP_DENORMALS
from xla_backend.lowering.dtypes import cast, is_float

# log10(2) as a sum whose first term has so few digits that its product with any exponent is exact.
_LOG10_2_HEAD = 1233 / 4096
_LOG10_2_TAIL = 4.6050389811952137e-06


def frexp(x: Array) -> tuple[Array, Array]:
    """A denormal is read from its bits, since XLA may take it for zero."""
    kind, bits = np.finfo(x.dtype), lax.bitcast_convert_type(abs(x), np.dtype(f"int{8 * x.itemsize}"))
    is_denormal = (bits > 0) & (bits >> kind.nmant == 0)
    mantissa, exponent = jnp.frexp(jnp.where(is_denormal, jnp.copysign(cast(bits, x.dtype), x), x))
    return mantissa, jnp.where(is_denormal, exponent + kind.minexp - kind.nmant, exponent)


def exp(x: Array) -> Array:
    """XLA's gives zero for a denormal result, whose square root is a normal number."""
    if not (CAN_KEEP_DENORMALS and is_float(x.dtype)):
        return lax.exp(x)
    is_denormal = x < math.log(np.finfo(x.dtype).tiny) + 1
    root = lax.exp(jnp.where(is_denormal, x * 0.5, x))
    return root * jnp.where(is_denormal, root, 1)


def exp_of_shifted(x: Array) -> Array:
    """`exp` for a softmax: a little less exact, but with no selection to keep it out of the sum's kernel."""
    return lax.square(lax.exp(x * 0.5)) if CAN_KEEP_DENORMALS else lax.exp(x)


def log(x: Array) -> Array:
    """XLA's misreads a denormal."""
    if not (CAN_KEEP_DENORMALS and is_float(x.dtype)):
        return lax.log(x)
    kind = np.finfo(x.dtype)
    is_denormal, digits = x < kind.tiny, kind.nmant + 1
    scaled = lax.log(x * jnp.where(is_denormal, cast(2.0**digits, x.dtype), 1))
    return jnp.where(is_denormal, scaled - digits * math.log(2), scaled)


def log2(x: Array) -> Array:
    if not is_float(x.dtype):
        return jnp.log2(x)
    mantissa, exponent = _near_one(x)
    return exponent + lax.log(mantissa) * (1 / math.log(2))


def log10(x: Array) -> Array:
    if not is_float(x.dtype):
        return jnp.log10(x)
    mantissa, exponent = _near_one(x)
    return exponent * _LOG10_2_HEAD + (exponent * _LOG10_2_TAIL + lax.log(mantissa) * (1 / math.log(10)))


def _near_one(x: Array) -> tuple[Array, Array]:
    """A mantissa and a power of 2. A logarithm's error then lies in the small term, below the sum's last digit."""
    mantissa, exponent = frexp(x)
    is_low = mantissa < math.sqrt(0.5)
    return jnp.where(is_low, mantissa * 2, mantissa), cast(jnp.where(is_low, exponent - 1, exponent), x.dtype)
