"""Matrix products."""

from typing import Any

from jax import Array

from xla_backend.graph.nodes import value_of
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast
from xla_backend.lowering.helpers import Operand, aten
from xla_backend.lowering.kernels.products import contract, matmul
from xla_backend.lowering.registry import lowers

lowers(aten.mm.default, aten.mm.dtype)(lambda ctx, x, y, *_: matmul(ctx, x, y))
lowers(aten.mv.default, aten.dot.default)(lambda ctx, left, right: contract(ctx, left, right, -1, 0))


@lowers(aten.bmm.default, aten.bmm.dtype)
def _bmm(ctx: Context, left: Array, right: Array, *_: Any) -> Array:
    """torch expands one matrix over the batch where it cannot fold the other. XLA would store every copy."""
    left_is_shared, right_is_shared = (len(x) > 1 and x.stride(0) == 0 for x in value_of(ctx.node.args[:2]))
    if right_is_shared:
        rows = ctx.layouts.reshape(left, (left.shape[0] * left.shape[1], left.shape[2]))
        return ctx.layouts.reshape(matmul(ctx, rows, right[0]), ctx.shape)
    if left_is_shared:
        return ctx.layouts.permute(contract(ctx, left[0], right, 1, 1), (1, 0, 2))
    return matmul(ctx, left, right)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmm.dtype, aten.baddbmm.dtype)
def _addmm(ctx: Context, bias: Array, left: Array, right: Array, *_: Any, beta: Operand, alpha: Operand) -> Any:
    def scaled(array: Array, factor: Operand) -> Array:
        return array if factor == 1 else ctx.seal(array * cast(factor, array.dtype))

    def add(product: Array, bias: Array) -> Array:
        # A bias with a factor of zero is not read, so its NaNs do not spread.
        return scaled(product, alpha) + scaled(cast(bias, product.dtype), beta) if beta else scaled(product, alpha)

    return ctx.map(add, matmul(ctx, left, right), bias)
