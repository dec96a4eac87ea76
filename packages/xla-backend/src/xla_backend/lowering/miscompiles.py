"""Faults of XLA's CPU compiler that we guard against, each with the releases of jaxlib that have it.

Identities that its simplifier applies on purpose, in every release, are `simplifier`'s business.
"""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax

from xla_backend import _jax


@dataclass(frozen=True)
class Miscompile:
    """Present from the oldest supported jaxlib, up to the release that fixed it."""

    fixed_in: tuple[int, ...] | None

    @property
    def is_present(self) -> bool:
        return self.fixed_in is None or jax.__version_info__ < self.fixed_in


# Optimization barriers are removed before fusion, so that they hold back nothing but the simplifier.
EARLY_BARRIER_REMOVAL = Miscompile(fixed_in=(0, 11))
# A reduction that goes to YNNPACK takes the operators around it along. There `maximum` drops a NaN, `exp` overflows
# early, bytes saturate, rounding to bfloat16 is skipped, a long column of products is misread (jax#39103) and
# seven dimensions crash (jax#40412).
LIBRARY_REDUCTIONS = Miscompile(fixed_in=(0, 12))
# `atan`, into which some `atan2` are turned too, returns garbage from 512-bit vectors.
WIDE_ARCTANGENT = Miscompile(fixed_in=(0, 12))
# A slice is updated in place from a shifted slice of the same array, which it overwrites as it reads (xla#49176).
OVERLAPPING_UPDATE = Miscompile(fixed_in=(0, 12))
# Padding is folded into a convolution or a window, which mishandles negative widths (xla#48713, 48715 and 48719).
FOLDED_CROP = Miscompile(fixed_in=(0, 12))
# YNNPACK saturates where it converts between int8 and uint8.
SATURATED_BYTES = Miscompile(fixed_in=None)

_WITHOUT_REDUCTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


def cpu_flags(module: Any) -> dict[str, Any]:
    """The compiler's flags that keep it from miscompiling this StableHLO module."""
    flags: dict[str, Any] = {}
    if EARLY_BARRIER_REMOVAL.is_present:
        flags["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if LIBRARY_REDUCTIONS.is_present:
        flags["xla_cpu_experimental_ynn_fusion_type"] = _WITHOUT_REDUCTIONS
    if WIDE_ARCTANGENT.is_present and b"atan" in _jax.bytecode(module):
        flags["xla_cpu_prefer_vector_width"] = 256
    return flags


def after_slice_update(result: Array) -> Array:
    return lax.optimization_barrier(result) if OVERLAPPING_UPDATE.is_present else result  # type: ignore[no-any-return]


def after_crop(result: Array) -> Array:
    return lax.optimization_barrier(result) if FOLDED_CROP.is_present else result  # type: ignore[no-any-return]


def convert(value: Array, dtype: Any) -> Array:
    """`lax.convert_element_type`."""
    is_byte_to_byte = {value.dtype.name, dtype.name} == {"int8", "uint8"}
    if is_byte_to_byte and SATURATED_BYTES.is_present:
        return lax.bitcast_convert_type(value, dtype)
    return lax.convert_element_type(value, dtype)
