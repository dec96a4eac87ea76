"""Operators that make a tensor from numbers."""

from typing import Any

import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, is_inexact
from xla_backend.lowering.helpers import Operand, aten, prims
from xla_backend.lowering.registry import lowers

lowers(
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_zeros.default,
    aten.zero.default,
    aten.zeros.default,
    aten.zeros_like.default,
    aten._efficientzerotensor.default,
)(lambda ctx, *_: 0)
lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(lambda ctx, *_: 1)


@lowers(aten.full.default, aten.full_like.default, aten.new_full.default, aten.fill, aten.scalar_tensor.default)
def _full(ctx: Context, *args: Operand) -> Operand:
    return args[-1]


@lowers(aten.arange.start, aten.arange.start_step)
def _arange(ctx: Context, start: Operand, _end: Operand, step: Operand = 1) -> Array:
    wide: np.dtype[Any] = np.dtype(np.float64 if is_inexact(ctx.dtype) else np.int64)
    counter = lax.iota(wide, ctx.shape[0])
    return counter if (start, step) == (0, 1) else counter * cast(step, wide) + cast(start, wide)


lowers(aten.arange.default)(lambda ctx, end: _arange(ctx, 0, end))
lowers(prims.iota.default)(lambda ctx, length, start, step: _arange(ctx, start, None, step))
