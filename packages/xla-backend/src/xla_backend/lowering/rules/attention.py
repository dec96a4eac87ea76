"""Scaled dot-product attention, under each name that torch's CPU and CUDA kernels give it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import fx

from xla_backend.lowering.attention import Attention
from xla_backend.lowering.context import Context
from xla_backend.lowering.cudnn import fused_backward, fused_forward
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.support import aten
from xla_backend.nodes import arguments, tensors_in, value_of
from xla_backend.symbols import expression_of

_CUDA_FLASH = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_backward.default,
)


def _refuse(node: fx.Node) -> str | None:
    given = arguments(node)
    # Where it can, `attention_dropout` has spelled out the first two cases while tracing.
    if given["dropout_p"] or given.get("return_debug_mask"):
        return "a fused kernel's dropout mask is known only to that kernel"
    if given.get("grad_input_mask", [False])[-1]:
        return "it asks for the gradient of the mask"
    queries, keys = (expression_of(tensor.shape[-2]) for tensor in tensors_in([given["query"], given["key"]]))
    if node.target in _CUDA_FLASH and given["is_causal"] and queries != keys:
        return "this kernel aligns a causal mask with the last key"
    return None


def _named(ctx: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(arguments(ctx.node), args, strict=False)), **kwargs}


def _unexpanded(ctx: Context, mask: Array) -> Array:
    """torch expands a mask over the batch, the heads or the queries, which would have to be written out."""
    given = arguments(ctx.node)
    strides = value_of(given.get("attn_mask", given.get("attn_bias"))).stride()
    return mask[*(slice(None if stride else 1) for stride in strides[:-1])] if 0 in strides else mask


def _attention(ctx: Context, given: dict[str, Any]) -> Attention | None:
    query, key, mask = given["query"], given["key"], given.get("attn_mask", given.get("attn_bias"))
    if not query.size or not key.size:
        return None
    mask = None if mask is None else lax.expand_dims(_unexpanded(ctx, mask), range(4 - mask.ndim))
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    return Attention(ctx, query, key, given["value"], mask, given["is_causal"], scale)


@lowers(
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    refuse=_refuse,
)
def _forward(ctx: Context, *args: Any, **kwargs: Any) -> list[Any]:
    attention, expected = _attention(ctx, _named(ctx, args, kwargs)), value_of(ctx.node)
    wants_log_total = ctx.wants(1) and bool(expected[1].numel())
    output, log_total = (
        fused_forward(attention, wants_log_total) or attention.forward(wants_log_total) if attention else (0, 0)
    )
    if isinstance(log_total, Array):
        # One CUDA kernel pads this to a multiple of 32, with a total that leaves those rows no weight.
        padding = ((0, 0), (0, 0), (0, expected[1].shape[2] - log_total.shape[2]))
        log_total = jnp.pad(log_total[..., 0], padding, constant_values=np.inf)
    # The rest are sizes, and the state of a dropout that does not happen.
    return [output, log_total, *(value if isinstance(value, int | None) else 0 for value in expected[2:])]


@lowers(
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
    refuse=_refuse,
)
def _backward(ctx: Context, grad: Array, *args: Any, **kwargs: Any) -> list[Any]:
    given = _named(ctx, (grad, *args), kwargs)
    attention = _attention(ctx, given)
    log_total = given["logsumexp"].reshape(given["logsumexp"].shape[:3])[:, :, : grad.shape[2]]
    saved = (grad, given["out"], log_total)
    grads = fused_backward(attention, *saved) or attention.backward(*saved) if attention else [0, 0, 0]
    return [*grads, None][: len(value_of(ctx.node))]
