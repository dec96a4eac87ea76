"""Faults of XLA's CPU compiler that we guard against, each with the releases of jaxlib that have it.

Identities that its simplifier applies on purpose, in every release, are the business of `barriers`.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from xla_backend._compat import _jax
from xla_backend.lowering.target import Target


@dataclass(frozen=True)
class Miscompile:
    """Present in every release before this one."""

    fixed_in: tuple[int, ...]

    def affects(self, target: Target) -> bool:
        return target.platform == "cpu" and target.xla_release < self.fixed_in


# These two are defaults that torch_xla does not let us change. `maximum` and `minimum` may drop a NaN, and
# half precision is not rounded between operators.
FAST_MIN_MAX = Miscompile(fixed_in=(0, 10))
EXCESS_PRECISION = Miscompile(fixed_in=(0, 10))
# Optimization barriers are removed before fusion, so that they hold back nothing but the simplifier.
EARLY_BARRIER_REMOVAL = Miscompile(fixed_in=(0, 11, 1))
# A reduction that goes to YNNPACK takes the operators around it along. There `maximum` drops a NaN, `exp` overflows
# early, bytes saturate, rounding to bfloat16 is skipped, a long column of products is misread (jax#39103) and
# seven dimensions crash (jax#40412).
LIBRARY_REDUCTIONS = Miscompile(fixed_in=(0, 12, 2))
# `atan`, into which some `atan2` are turned too, returns garbage from 512-bit vectors.
WIDE_ARCTANGENT = Miscompile(fixed_in=(0, 12, 2))
# A slice is updated in place from a shifted slice of the same array, which it overwrites as it reads (xla#49176).
OVERLAPPING_UPDATE = Miscompile(fixed_in=(0, 12, 2))
# Padding is folded into a convolution or a window, which mishandles negative widths (xla#48713, 48715 and 48719).
FOLDED_CROP = Miscompile(fixed_in=(0, 12, 2))

_WITHOUT_REDUCTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"


def guarding_flags(target: Target, module: Any) -> dict[str, Any]:
    """The compiler's flags that keep it from miscompiling this StableHLO module."""
    flags: dict[str, Any] = {}
    if EARLY_BARRIER_REMOVAL.affects(target):
        flags["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if LIBRARY_REDUCTIONS.affects(target):
        flags["xla_cpu_experimental_ynn_fusion_type"] = _WITHOUT_REDUCTIONS
    if WIDE_ARCTANGENT.affects(target) and b"atan" in _jax.bytecode(module):
        flags["xla_cpu_prefer_vector_width"] = 256
    return flags


def isolated(miscompile: Miscompile, target: Target, result: Array) -> Array:
    """Keep the operator that made `result` apart from its readers, where together they would be miscompiled."""
    return lax.optimization_barrier(result) if miscompile.affects(target) else result


def maximum(target: Target, x: Any, y: Any) -> Array:
    return jnp.where((x > y) | (x != x), x, y) if FAST_MIN_MAX.affects(target) else jnp.maximum(x, y)


def minimum(target: Target, x: Any, y: Any) -> Array:
    return jnp.where((x < y) | (x != x), x, y) if FAST_MIN_MAX.affects(target) else jnp.minimum(x, y)


def convert(value: Array, dtype: Any) -> Array:
    """In every release so far, YNNPACK saturates where it should wrap between int8 and uint8."""
    if {value.dtype.name, dtype.name} == {"int8", "uint8"}:
        return lax.bitcast_convert_type(value, dtype)
    return lax.convert_element_type(value, dtype)
