"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from xla_backend.lazy._torch_xla import barrier
from xla_backend.lazy.rules.context import Context, aten, rule, widen

_SMALLEST_COSTLY_COPY = 2**14


@rule(aten.bmm.default)
def matmul(ctx: Context, left: Tensor, right: Tensor) -> Tensor:
    """XLA's CPU kernels would accumulate half precision in half precision. A TPU's accumulate in float32."""
    return torch.matmul(widen(left), widen(right)) if ctx.on_cpu else torch.matmul(left, right)


@rule(aten.mm.default)
def _mm(ctx: Context, left: Tensor, right: Tensor) -> Tensor:
    """On the CPU XLA copies a transposed operand. For few rows it is cheaper to transpose the rows and the result."""
    rows, (inner, columns) = left.shape[0], right.shape
    is_worth_it = right.numel() >= _SMALLEST_COSTLY_COPY and rows < inner * columns / (inner + columns)
    if ctx.on_cpu and is_worth_it and _is_transpose(ctx.node.args[-1]):
        # Without the barriers XLA would simplify this back.
        return barrier(matmul(ctx, right.t(), barrier(left.t()))).t()
    return matmul(ctx, left, right)


def _is_transpose(operand: Any) -> bool:
    return bool(operand.target is aten.permute.default and operand.args[1] == [1, 0])


@rule(aten.addmm.default)
def _addmm(ctx: Context, bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """torch_xla's kernel falls back to the CPU unless both factors are 1."""
    product = widen(_mm(ctx, left, right))
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (widen(bias) if beta == 1 else widen(bias) * beta)
