"""Matrix products."""

from typing import Any

import torch
from torch import Tensor

from xla_backend.lazy.rules.context import Context, aten, rule, widen


def matmul(ctx: Context, left: Tensor, right: Tensor) -> Tensor:
    """XLA's CPU kernels would accumulate half precision in half precision. A TPU's accumulate in float32."""
    return torch.matmul(widen(left), widen(right)) if ctx.on_cpu else torch.matmul(left, right)


rule(aten.mm.default, aten.bmm.default)(matmul)


@rule(aten.addmm.default)
def _addmm(ctx: Context, bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """torch_xla's kernel falls back to the CPU unless both factors are 1."""
    product = widen(matmul(ctx, left, right))
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (widen(bias) if beta == 1 else widen(bias) * beta)
