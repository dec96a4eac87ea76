"""Matrix products, arranged as XLA runs them fastest."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import opmath, widen
from xla_backend.lowering.layout import VECTOR_LANES
from xla_backend.lowering.miscompiles import LIBRARY_REDUCTIONS
from xla_backend.lowering.tiling import largest_divisor

_LANES = 32
_MAX_SLABS = 18
_SMALL = 2**12
_FEW_ROWS = 128
_MIN_WEIGHT_SIZE = 2**15
_MIN_WIDENED_ROWS = 96
_MIN_PART = 512
_MIN_PARTS, _MAX_PARTS = 4, 64


def contract(ctx: Context, left: Array, right: Array, left_axis: int, right_axis: int, batch: int = 0) -> Array:
    """One `dot_general` over leading batch dimensions, which accumulates half precision in float32."""
    if ctx.on_cpu and _is_faster_widened(ctx, left, right, left_axis, batch):
        left, right = widen(left), widen(right)
    if ctx.on_cpu and left.ndim == right.ndim == 2 and left_axis % 2 == right_axis % 2 == 0 and left.size * right.size:
        # A weight's gradient is small and its sum long. XLA shares out only the result among its threads.
        parts = largest_divisor(len(left), min(len(left) // max(_MIN_PART, left.shape[1], right.shape[1]), _MAX_PARTS))
        if parts >= _MIN_PARTS:
            left, right = (array.reshape(parts, len(array) // parts, -1) for array in (left, right))
            partial = lax.optimization_barrier(contract(ctx, left, right, 1, 1, batch=1))
            return jnp.sum(partial, 0, partial.dtype)
    batched = tuple(range(batch))
    dims: Any = (((left_axis % left.ndim,), (right_axis % right.ndim,)), (batched, batched))
    precision = ctx.target.matmul_precision if left.dtype.itemsize >= 4 else lax.Precision.DEFAULT
    return lax.dot_general(left, right, dims, precision, opmath(left.dtype))


def _is_faster_widened(ctx: Context, left: Array, right: Array, left_axis: int, batch: int) -> bool:
    if left.dtype != jnp.bfloat16 or ctx.target.has_fast_bfloat16:
        return bool(left.dtype == np.float16)
    # A wider copy of one operand pays only if many rows of the other read it.
    row_size = math.prod(left.shape[:batch]) * left.shape[left_axis]
    return min(left.size, right.size) >= _MIN_WIDENED_ROWS * row_size


def matmul(ctx: Context, left: Array, right: Array) -> Array:
    """`left @ right` for equal ranks.

    On the CPU, XLA reads its left operand by rows where it lies, and repacks the right one on every call.
    So a large weight goes on the left of a few rows, and the result is left transposed.
    """
    rows, depth, columns = *left.shape[-2:], right.shape[-1]
    if not ctx.on_cpu:
        return _product(ctx, left, right)
    if rows == 1 and left.ndim == 2:
        if left.dtype == opmath(left.dtype):
            matrix, axis = (_flip(ctx, right), 1) if _is_flipped(ctx, right) else (right, 0)
            return contract(ctx, matrix, left[0], axis, 0)[None]
        if _is_flipped(ctx, right) and depth % _LANES == 0:
            return _half_matrix_vector(_flip(ctx, right), left[0])[None]
        # XLA has a fast half-precision kernel for two rows, and none for one.
        return _product(ctx, lax.concatenate([left, left], 0), right)[:1]
    # XLA would pull the product into the loops of a neighbouring reduction, where it runs at half speed or less.
    fence = ctx.layouts.fence
    left, right = fence(left), fence(right)
    if _is_flipped(ctx, right) and depth * columns >= _MIN_WEIGHT_SIZE and _suits_the_right(left, columns):
        return _flip(ctx, lax.optimization_barrier(_product(ctx, _flip(ctx, right), _flip(ctx, left))))
    return fence(_product(ctx, left, right))


def _half_matrix_vector(matrix: Array, vector: Array) -> Array:
    """XLA's own kernel repacks the matrix, at half the memory's speed. Slabs of columns sum in one vectorised loop."""
    width = len(vector) // largest_divisor(len(vector) // _LANES, _MAX_SLABS)
    vector = lax.optimization_barrier(widen(vector))
    slabs = (widen(matrix[:, at : at + width]) * vector[at : at + width] for at in range(0, len(vector), width))
    return _row_sums(functools.reduce(operator.add, slabs))


def _row_sums(matrix: Array) -> Array:
    """As a product, into whose loop XLA fuses what makes the matrix. Its own sum would take two more kernels."""
    return lax.dot(matrix, lax.optimization_barrier(jnp.ones(matrix.shape[1], matrix.dtype)))


def sum_over(ctx: Context, x: Array, axes: Sequence[int]) -> Array:
    """`jnp.sum`, with the summed dimensions kept."""
    is_small = ctx.on_cpu and 0 < x.size < _SMALL and x.dtype == np.float32
    if is_small and tuple(axes) == (x.ndim - 1,) and x.shape[-1] > _LANES:
        return _row_sums(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], 1)
    return reduce_over(ctx, functools.partial(jnp.sum, dtype=x.dtype), x, axes)


def reduce_over(ctx: Context, reduce: Callable[..., Array], x: Array, axes: Sequence[int]) -> Array:
    """`reduce(x, axes)`, with the reduced dimensions kept."""
    if ctx.on_cpu and LIBRARY_REDUCTIONS.is_present and tuple(axes) == (x.ndim - 1,) and x.size >= _SMALL:
        # XLA's own loop along a row takes one element at a time. Slabs of the row combine a vector at a time.
        while x.shape[-1] % VECTOR_LANES == 0 and (slabs := largest_divisor(x.shape[-1] // VECTOR_LANES, _LANES)) > 1:
            x = lax.optimization_barrier(reduce(x.reshape(*x.shape[:-1], slabs, -1), -2))
    return reduce(x, axes, keepdims=True)


def _suits_the_right(left: Array, columns: int) -> bool:
    """On the right, the rows become vector lanes, which they should fill."""
    rows, depth = left.shape[-2:]
    # A result as wide as a vocabulary is an output, which would have to be transposed back.
    fills_lanes = rows % 32 == 0 and rows <= _FEW_ROWS and columns <= 8 * depth
    is_few = rows <= 16 if left.dtype == np.float32 else rows == 16
    return (is_few or fills_lanes) and rows <= columns and left.dtype in (np.float32, jnp.bfloat16)


def _product(ctx: Context, left: Array, right: Array) -> Array:
    """Each operand is contracted as it lies. Behind a transpose, XLA would widen bfloat16 and run at half speed."""
    left, left_axis = (_flip(ctx, left), -2) if _is_flipped(ctx, left) else (left, -1)
    right, right_axis = (_flip(ctx, right), -1) if _is_flipped(ctx, right) else (right, -2)
    return contract(ctx, left, right, left_axis, right_axis, left.ndim - 2)


def _flip(ctx: Context, matrix: Array) -> Array:
    return ctx.layouts.permute(matrix, (*range(matrix.ndim - 2), matrix.ndim - 1, matrix.ndim - 2))


def _is_flipped(ctx: Context, matrix: Array) -> bool:
    order = ctx.layouts.order(matrix)
    return order.index(matrix.ndim - 2) > order.index(matrix.ndim - 1)
