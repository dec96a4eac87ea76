"""Scaled dot-product attention without a mask tensor, for inference."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from xla_backend.lazy.rules.context import Context, aten, rule, widen
from xla_backend.lazy.rules.products import matmul

# Queries in a block: its scores should stay in the processor's cache.
_BLOCK = 256


@rule(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(
    ctx: Context, query: Tensor, key: Tensor, value: Tensor, _dropout: float, causal: bool, scale: float | None = None
) -> Any:
    attend = functools.partial(_attend, ctx, query.shape[-1] ** -0.5 if scale is None else scale)
    if not ctx.on_cpu or query.shape[2] <= _BLOCK:
        return attend(query, key, value, 0 if causal else None), None
    blocks = []
    for start in range(0, query.shape[2], _BLOCK):
        # A causal block never sees the keys that follow it.
        seen = slice(start + _BLOCK if causal else None)
        queries = query[:, :, start : start + _BLOCK]
        blocks.append(attend(queries, key[:, :, seen], value[:, :, seen], start if causal else None))
    return torch.cat(blocks, 2), None


def _attend(
    ctx: Context, scale: float, query: Tensor, key: Tensor, value: Tensor, first_position: int | None
) -> Tensor:
    """Given the position of the first query, each query sees only the keys up to its own."""
    scores = widen(matmul(ctx, query, key.transpose(-1, -2))) * scale
    if first_position is not None:
        positions = ctx.iota(query.shape[-2]).int()[:, None] + first_position
        scores = scores.masked_fill(ctx.iota(key.shape[-2]).int() > positions, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return matmul(ctx, weights if ctx.on_cpu else weights.to(value.dtype), value) / weights.sum(-1, keepdim=True)
