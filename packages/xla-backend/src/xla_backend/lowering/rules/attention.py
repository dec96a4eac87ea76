"""Scaled dot-product attention."""


import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, widen
from xla_backend.lowering.products import contract
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.support import aten


def _scores(ctx, query, key, mask, causal, scale):
    scores = contract(ctx, query, key, -1, -1, 2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += cast(mask, scores.dtype)
    if causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    return scores


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def _attention(ctx: Context, query, key, value, _dropout, causal, attn_mask, scale) -> list[Array]:
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = _scores(ctx, query, key, attn_mask, causal, scale)
    top = jnp.max(scores, -1, keepdims=True)
    top = jnp.where(top == -np.inf, 0, top)
    weights = lax.exp(scores - top)
    total = jnp.sum(weights, -1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return [contract(ctx, cast(weights, value.dtype), value, -1, -2, 2) / total, top + lax.log(total)]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _attention_backward(ctx: Context, grad, query, key, value, out, log_total, _dropout, causal, attn_mask, scale):
    b, h, s, _ = key.shape
    key, value = (jnp.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    weights = lax.exp(_scores(ctx, query, key, attn_mask, causal, scale) - log_total[..., None])
    dv = contract(ctx, cast(weights, grad.dtype), grad, -2, -2, 2)
    ds = weights * (contract(ctx, grad, value, -1, -1, 2) - jnp.sum(widen(grad) * widen(out), -1, keepdims=True))
    ds = cast(ds * (query.shape[-1] ** -0.5 if scale is None else scale), grad.dtype)
    dq, dk = contract(ctx, ds, key, -1, -2, 2), contract(ctx, ds, query, -2, -2, 2)
    return [dq, *(x.reshape(b, h, -1, s, x.shape[-1]).sum(2) for x in (dk, dv))]
