"""Matrix products."""

from typing import Any

from jax import Array

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast
from xla_backend.lowering.products import contract, matmul
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.support import Operand, aten

lowers(aten.mm.default, aten.bmm.default, aten.mm.dtype, aten.bmm.dtype)(lambda ctx, x, y, *_: matmul(ctx, x, y))
lowers(aten.mv.default, aten.dot.default)(lambda ctx, left, right: contract(ctx, left, right, -1, 0))


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmm.dtype, aten.baddbmm.dtype)
def _addmm(ctx: Context, bias: Array, left: Array, right: Array, *_: Any, beta: Operand, alpha: Operand) -> Any:
    def scaled(array: Array, factor: Operand) -> Array:
        return array if factor == 1 else array * cast(factor, array.dtype)

    def add(product: Array, bias: Array) -> Array:
        # A bias with a factor of zero is not read, so its NaNs do not spread.
        return scaled(product, alpha) + scaled(cast(bias, product.dtype), beta) if beta else scaled(product, alpha)

    return ctx.map(add, matmul(ctx, left, right), bias)
