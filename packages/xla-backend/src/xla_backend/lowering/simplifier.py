"""Keeps XLA from computing several of the user's operators as if they were one.

Its simplifier merges neighbours by identities such as log(exp(x)) = x and x * x >= 0, and its code generator fuses a
product into the sum that follows. Neither holds once a value is rounded, overflows or is NaN.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.dtypes import cast, is_complex, is_float, opmath


class Seal:
    """Subtracts a zero that the compiler cannot see. That changes no value, but no identity reaches across it.

    Unlike a barrier, it does not stop fusion. After a product it is free: the two become one fused multiply-add.
    """

    def __init__(self) -> None:
        # One for the program. Inside a small loop XLA would fold it, barrier and all.
        self._zero: Array = lax.optimization_barrier(jnp.asarray(np.float32(0)))

    def __call__(self, value: Any) -> Any:
        dtype = value.dtype
        if dtype.kind in "bu" or opmath(dtype) != dtype:  # Half precision is sealed by its rounding.
            return value
        if is_complex(dtype):
            return lax.complex(self(jnp.real(value)), self(jnp.imag(value)))
        return lax.sub(value, cast(self._zero, dtype))


def divide(x: Array, y: Array) -> Array:
    """XLA multiplies by the rounded reciprocal of a divisor that is constant or broadcast, so make it neither."""
    if not isinstance(x, Array) or (is_complex(x.dtype) and isinstance(y, Array) and y.size >= x.size):
        return jnp.divide(x, y)
    is_power_of_two = not isinstance(y, Array) and is_float(y.dtype) and abs(math.frexp(y)[0]) == 0.5
    return x / (y if is_power_of_two else jnp.where(x != x, x, y))
