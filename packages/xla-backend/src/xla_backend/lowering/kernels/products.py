"""Matrix products, arranged as XLA runs them fastest."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import barrier
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import opmath, widen
from xla_backend.lowering.kernels.tiling import largest_divisor
from xla_backend.lowering.methods import Method, always, by_first_method
from xla_backend.lowering.miscompiles import LIBRARY_REDUCTIONS


def contract(ctx: Context, left: Array, right: Array, left_axis: int, right_axis: int, batch: int = 0) -> Array:
    """One `dot_general` over leading batch dimensions, which accumulates half precision in float32."""
    if ctx.on_cpu and _is_faster_widened(ctx, left, right, left_axis, batch):
        left, right = widen(left), widen(right)
    axes = left_axis % left.ndim, right_axis % right.ndim
    return by_first_method(_CONTRACTIONS, _Contraction(ctx, left, right, *axes, batch))  # type: ignore[no-any-return]


def _is_faster_widened(ctx: Context, left: Array, right: Array, left_axis: int, batch: int) -> bool:
    if left.dtype != jnp.bfloat16 or ctx.target.has_fast_bfloat16:
        return bool(left.dtype == np.float16)
    row_size = math.prod(left.shape[:batch]) * left.shape[left_axis]
    return min(left.size, right.size) >= tuning.MIN_WIDENED_ROWS * row_size


class _Contraction(NamedTuple):
    ctx: Context
    left: Array
    right: Array
    left_axis: int
    right_axis: int
    batch: int


def _splits(contraction: _Contraction) -> int:
    ctx, left, right, left_axis, right_axis, _ = contraction
    if not (ctx.on_cpu and left.ndim == right.ndim == 2 and left_axis == right_axis == 0 and left.size and right.size):
        return 1
    least_depth = max(tuning.MIN_SPLIT_DEPTH, left.shape[1], right.shape[1])
    return largest_divisor(len(left), min(len(left) // least_depth, tuning.SPLITS[-1]))


def _split_k(contraction: _Contraction) -> Array:
    """A weight's gradient is small and its sum long. XLA shares out only the result among its threads."""
    parts = _splits(contraction)
    left, right = (array.reshape(parts, len(array) // parts, -1) for array in (contraction.left, contraction.right))
    partial = barrier(contract(contraction.ctx, left, right, 1, 1, batch=1))
    return jnp.sum(partial, 0, partial.dtype)


def _dot(contraction: _Contraction) -> Array:
    ctx, left, right, left_axis, right_axis, batch = contraction
    batched = tuple(range(batch))
    dims: Any = (((left_axis,), (right_axis,)), (batched, batched))
    precision = ctx.target.matmul_precision if left.dtype.itemsize >= 4 else lax.Precision.DEFAULT
    product = lax.dot_general(left, right, dims, precision, opmath(left.dtype))
    # XLA makes an elementwise product of an outer one, and would fuse that into a sum.
    return ctx.seal(product) if left.shape[left_axis] == 1 else product


_CONTRACTIONS: list[Method[_Contraction]] = [
    Method("split-k product", lambda contraction: _splits(contraction) in tuning.SPLITS, _split_k),
    Method("dot", always, _dot),
]


def matmul(ctx: Context, left: Array, right: Array) -> Array:
    """`left @ right` for equal ranks."""
    return by_first_method(_PRODUCTS, _Product(ctx, left, right))  # type: ignore[no-any-return]


class _Product(NamedTuple):
    ctx: Context
    left: Array
    right: Array


def _is_one_row(product: _Product) -> bool:
    return product.ctx.on_cpu and product.left.shape[:-1] == (1,)


def _suits_matrix_vector(product: _Product) -> bool:
    return _is_one_row(product) and product.left.dtype == opmath(product.left.dtype)


def _matrix_vector(product: _Product) -> Array:
    ctx, left, right = product
    matrix, axis = (_flip(ctx, right), 1) if _is_flipped(ctx, right) else (right, 0)
    return contract(ctx, matrix, left[0], axis, 0)[None]


def _suits_slabs(product: _Product) -> bool:
    ctx, _, right = product
    return _is_one_row(product) and _is_flipped(ctx, right) and right.size > 0 and len(right) % tuning.SLAB_LANES == 0


def _doubled_row(product: _Product) -> Array:
    """XLA has a fast half-precision kernel for two rows, and none for one."""
    ctx, left, right = product
    return _as_laid_out(ctx, lax.concatenate([left, left], 0), right)[:1]


def _can_swap(product: _Product) -> bool:
    ctx, left, right = product
    return ctx.on_cpu and _is_flipped(ctx, right) and left.dtype in (np.float32, jnp.bfloat16)


def _suits_swapping(product: _Product) -> bool:
    """On the right, the rows become vector lanes, which they should fill."""
    ctx, left, right = product
    (rows, depth), columns, lanes = left.shape[-2:], right.shape[-1], tuning.VECTOR_LANES
    if not _can_swap(product):
        return False
    if ctx.target.multiplies_by_eigen and left.ndim == 2 and rows in tuning.EIGEN_SWAPPED_ROWS:
        return True
    if ctx.target.in_torch_xla:
        # Its XLA copies the right operand on every call, which costs more than transposing both sides of the product.
        return rows * (depth + columns) < depth * columns
    is_few = rows <= lanes if left.dtype == np.float32 else rows == lanes
    fills_lanes = rows % (2 * lanes) == 0 and rows <= tuning.MAX_SWAPPED_ROWS
    is_narrow = columns <= tuning.MAX_SWAPPED_WIDENING * depth
    is_large = depth * columns >= tuning.MIN_SWAPPED_WEIGHT_SIZE and rows <= columns
    return is_large and (is_few or (fills_lanes and is_narrow))


def _swapped(product: _Product) -> Array:
    """XLA reads its left operand where it lies, and repacks the right one on each call. The result stays flipped."""
    ctx = product.ctx
    left, right = (_flip(ctx, ctx.kernel_boundary(operand)) for operand in (product.left, product.right))
    if ctx.target.multiplies_by_eigen:
        left = ctx.layouts.move(left, range(left.ndim))
    return _flip(ctx, barrier(_as_laid_out(ctx, right, left)))


def _plain(product: _Product) -> Array:
    """XLA would pull the product into the loops of a neighbouring reduction, where it runs at half speed or less."""
    ctx, left, right = product
    return ctx.kernel_boundary(_as_laid_out(ctx, ctx.kernel_boundary(left), ctx.kernel_boundary(right)))


def _slabs(product: _Product) -> Array:
    """XLA's own kernel repacks the matrix, at half the memory's speed. Slabs of columns sum in one vectorised loop."""
    return by_slabs(_flip(product.ctx, product.right), product.left[0])[None]


def by_slabs(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector`, for a length that is a multiple of `SLAB_LANES`. What makes the matrix fuses into the loop."""
    width = len(vector) // largest_divisor(len(vector) // tuning.SLAB_LANES, tuning.MAX_SLABS)
    vector = barrier(widen(vector))
    slabs = (widen(matrix[:, at : at + width]) * vector[at : at + width] for at in range(0, len(vector), width))
    return row_sums(functools.reduce(operator.add, slabs))


_PRODUCTS: list[Method[_Product]] = [
    Method("matrix-vector product", _suits_matrix_vector, _matrix_vector, _suits_matrix_vector),
    Method("half-precision slabs", _suits_slabs, _slabs, _suits_slabs),
    Method("doubled row", _is_one_row, _doubled_row),
    Method("weight on the left", _suits_swapping, _swapped, _can_swap),
    Method("plain product", always, _plain, always),
]


def row_sums(matrix: Array) -> Array:
    """As a product, into whose loop XLA fuses what makes the matrix. Its own sum would take two more kernels."""
    return lax.dot(matrix, barrier(jnp.ones(matrix.shape[1], matrix.dtype)))


def sum_over(ctx: Context, x: Array, axes: Sequence[int]) -> Array:
    """`jnp.sum`, with the summed dimensions kept."""
    is_small = ctx.on_cpu and 0 < x.size < tuning.MIN_KERNEL_BOUNDARY_SIZE and x.dtype == np.float32
    if is_small and tuple(axes) == (x.ndim - 1,) and x.shape[-1] > tuning.MAX_REDUCTION_SLABS:
        return row_sums(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], 1)
    return reduce_over(ctx, functools.partial(jnp.sum, dtype=x.dtype), x, axes)


def reduce_over(ctx: Context, reduce: Callable[..., Array], x: Array, axes: Sequence[int]) -> Array:
    """`reduce(x, axes)`, with the reduced dimensions kept."""
    if ctx.on_cpu and (order := ctx.layouts.order(x)) != tuple(range(x.ndim)):
        lying = reduce_over(ctx, reduce, ctx.layouts.permute(x, order), sorted(order.index(axis) for axis in axes))
        return ctx.layouts.restore(lying, order)
    is_along_rows = tuple(axes) == (x.ndim - 1,) and x.size >= tuning.MIN_KERNEL_BOUNDARY_SIZE
    if ctx.on_cpu and is_along_rows and LIBRARY_REDUCTIONS.affects(ctx.target) and not ctx.target.in_torch_xla:
        # XLA's own loop along a row takes one element at a time. Slabs of the row combine a vector at a time.
        while (slabs := _reduction_slabs(x.shape[-1])) > 1:
            x = barrier(reduce(x.reshape(*x.shape[:-1], slabs, -1), -2))
    return reduce(x, axes, keepdims=True)


def _reduction_slabs(length: int) -> int:
    vectors, rest = divmod(length, tuning.VECTOR_LANES)
    return 1 if rest else largest_divisor(vectors, tuning.MAX_REDUCTION_SLABS)


def _as_laid_out(ctx: Context, left: Array, right: Array) -> Array:
    """Each operand is contracted as it lies. Behind a transpose, XLA would widen bfloat16 and run at half speed."""
    left, left_axis = (_flip(ctx, left), -2) if _is_flipped(ctx, left) else (left, -1)
    right, right_axis = (_flip(ctx, right), -1) if _is_flipped(ctx, right) else (right, -2)
    return contract(ctx, left, right, left_axis, right_axis, left.ndim - 2)


def _flip(ctx: Context, matrix: Array) -> Array:
    return ctx.layouts.permute(matrix, (*range(matrix.ndim - 2), matrix.ndim - 1, matrix.ndim - 2))


def _is_flipped(ctx: Context, matrix: Array) -> bool:
    order = ctx.layouts.order(matrix)
    return order.index(matrix.ndim - 2) > order.index(matrix.ndim - 1)
