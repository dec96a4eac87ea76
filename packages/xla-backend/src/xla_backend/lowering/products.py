"""Matrix products, arranged as XLA runs them fastest."""

from typing import Any

import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, opmath


def contract(ctx: Context, left: Array, right: Array, left_axis: int, right_axis: int, batch: int = 0) -> Array:
    """One `dot_general` over leading batch dimensions, which accumulates half precision in float32."""
    if ctx.on_cpu and left.dtype == np.float16:
        left, right = cast(left, opmath(left.dtype)), cast(right, opmath(right.dtype))
    batched = tuple(range(batch))
    dims: Any = (((left_axis % left.ndim,), (right_axis % right.ndim,)), (batched, batched))
    return lax.dot_general(left, right, dims, ctx.target.matmul_precision, opmath(left.dtype))


def matmul(ctx: Context, left: Array, right: Array) -> Array:
    """`left @ right` for equal ranks, reading a transposed right operand where it lies."""
    batch = left.ndim - 2
    order = ctx.layouts.order(right)
    is_transposed = order.index(batch) > order.index(batch + 1)
    if is_transposed:
        right = ctx.layouts.permute(right, (*range(batch), batch + 1, batch))
    right_axis = -1 if is_transposed else -2
    if not batch and left.shape[0] == 1:
        return contract(ctx, right, left[0], right_axis, 0)[None]
    return contract(ctx, left, right, -1, right_axis, batch)
