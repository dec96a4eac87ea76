"""Scaled dot-product attention."""

from typing import Any

from jax import Array, lax

from xla_backend.lowering.attention import Attention
from xla_backend.lowering.context import Context
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.support import aten


def _attention(
    ctx: Context, query: Array, key: Array, value: Array, mask: Array | None, causal: bool, scale: float | None
) -> Attention:
    mask = None if mask is None else lax.expand_dims(mask, range(4 - mask.ndim))
    return Attention(ctx, query, key, value, mask, causal, query.shape[-1] ** -0.5 if scale is None else scale)


# torch picks this kernel only when there is no dropout.
@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _cpu_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    _dropout: float,
    causal: bool,
    attn_mask: Array | None,
    scale: float | None,
) -> list[Any]:
    if not query.size or not key.size:
        return [0, 0]
    return _attention(ctx, query, key, value, attn_mask, causal, scale).forward(ctx.wants(1))


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _cpu_attention_backward(
    ctx: Context,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    log_total: Array,
    _dropout: float,
    causal: bool,
    attn_mask: Array | None,
    scale: float | None,
) -> list[Any]:
    if not query.size or not key.size:
        return [0, 0, 0]
    return _attention(ctx, query, key, value, attn_mask, causal, scale).backward(grad, output, log_total)
