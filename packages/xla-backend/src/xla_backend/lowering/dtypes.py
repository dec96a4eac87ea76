"""torch's dtypes in JAX, and torch's casts."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from xla_backend.graph import geometry
from xla_backend.lowering import miscompiles

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
)
JAX_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(getattr(jnp, name)) for name in _NAMES.split()
}
TORCH_DTYPES = {theirs: ours for ours, theirs in JAX_DTYPES.items()}


def finfo(dtype: np.dtype[Any]) -> Any:
    """NumPy's knows no bfloat16."""
    return jnp.finfo(dtype)  # type: ignore[no-untyped-call]


def is_float(dtype: np.dtype[Any]) -> bool:
    return TORCH_DTYPES[dtype].is_floating_point


def is_complex(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return is_float(dtype) or is_complex(dtype)


def opmath(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that eager computes in: float32 for the narrower floats."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def cast(value: Any, dtype: np.dtype[Any]) -> Array:
    """An array or a Python number as `dtype`, by torch's rules."""
    if not isinstance(value, Array):
        with np.errstate(all="ignore"):
            number = np.asarray(value)
            return (number if is_complex(dtype) or dtype == np.bool_ else number.real).astype(dtype)  # type: ignore[return-value]
    if value.dtype == dtype and not value.weak_type:
        return value
    if dtype == np.bool_:
        return value != 0
    if value.dtype == np.bool_ and is_inexact(dtype):
        # XLA turns a product with a converted mask into a selection, which loses NaN * 0.
        return jnp.where(value, cast(1, dtype), cast(0, dtype))
    if is_complex(value.dtype) and not is_complex(dtype):
        value = lax.real(value)
    if is_float(value.dtype) and dtype.kind in "iu" and dtype.itemsize < 4:
        # XLA saturates, where torch wraps through a wider integer.
        value = lax.convert_element_type(value, np.int32)
    elif opmath(dtype) != dtype and value.dtype != dtype:
        value = lax.convert_element_type(value, np.float32)
        if dtype.itemsize == 1 and (limit := _saturation(dtype)):
            value = jnp.clip(value, -limit, limit)
    return miscompiles.convert(value, dtype)


@functools.cache
def _saturation(dtype: np.dtype[Any]) -> float | None:
    """The value that eager makes of an overflow, if it is a finite one. For float8 that depends on torch's version."""
    overflow = torch.full((), math.inf, dtype=torch.float32, device="cpu").to(TORCH_DTYPES[dtype]).item()
    return overflow if math.isfinite(overflow) else None


def widen(array: Array) -> Array:
    return cast(array, opmath(array.dtype))


def lowest(dtype: np.dtype[Any]) -> Array:
    return cast(geometry.lowest(TORCH_DTYPES[dtype]), dtype)


def highest(dtype: np.dtype[Any]) -> Array:
    return cast(geometry.highest(TORCH_DTYPES[dtype]), dtype)
