"""cuDNN's fused attention, and where it is used. The limits are narrower than cuDNN's own."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import fx

from xla_backend._compat._jax import cudnn_attention
from xla_backend.graph.nodes import all_nodes, arguments, value_of
from xla_backend.lowering.dtypes import cast
from xla_backend.lowering.kernels.blocked_attention import Attention
from xla_backend.lowering.target import CudaTarget

_MAX_HEAD_SIZE = 128
# cuDNN is given a finite mask, far enough from the limit that its own scaling cannot overflow.
_HIDDEN = {np.dtype(jnp.bfloat16): -(2.0**41), np.dtype(np.float16): -(2.0**15)}


def supports_fused_attention(compute_capability: str, cudnn_version: int) -> bool:
    major = int(compute_capability.partition(".")[0])
    return major >= 8 and cudnn_version >= (91100 if major >= 10 else 90800)


def has_attention(module: fx.GraphModule) -> bool:
    return any(str(node.target).startswith("aten._scaled_dot_product_") for node in all_nodes(module))


def suits_forward(attention: Attention) -> bool:
    # A clamped mask would give the backward pass the wrong total for a query that sees nothing.
    return _applies(attention) and (attention.mask is None or not (attention.wants_logsumexp or attention.causal))


def forward(attention: Attention) -> list[Any]:
    mask = attention.mask
    bias = None if mask is None else _bias(attention, mask)
    output, *rest = _call(attention, bias, (), attention.wants_logsumexp)
    output = _arranged(attention, output)
    if mask is not None:
        output = jnp.where(jnp.all(mask == -np.inf, -1, keepdims=True), 0, output)
    return [output, rest[0][..., None] if attention.wants_logsumexp else None]


def suits_backward(attention: Attention) -> bool:
    return _applies(attention) and attention.mask is None


def backward(attention: Attention, grad: Array, output: Array, logsumexp: Array) -> list[Array]:
    saved = (logsumexp, _arranged(attention, output), _arranged(attention, grad))
    return [_arranged(attention, result) for result in _call(attention, None, saved)]


def _applies(attention: Attention) -> bool:
    target, (*_, queries, width), keys = attention.ctx.target, attention.query.shape, attention.key.shape[2]
    return (
        isinstance(target, CudaTarget)
        and target.fuses_attention
        and attention.query.dtype in _HIDDEN
        and width == attention.value.shape[3] <= _MAX_HEAD_SIZE
        and width % 8 == 0
        and attention.key.shape[1] == attention.value.shape[1]
        # This leaves out decoding too, where one query's scores are small enough to store.
        and queries % 2 == keys % 2 == 0
        and (queries == keys or not attention.causal)
    )


def _call(
    attention: Attention, bias: Array | None, saved: tuple[Array, ...], wants_logsumexp: bool = False
) -> list[Array]:
    operands = [_arranged(attention, array) for array in (attention.query, attention.key, attention.value)]
    layout = "BTNH" if _has_heads_inside(attention) else "BNTH"
    scale, causal = attention.scale, attention.causal
    return cudnn_attention(
        operands, bias, saved, scale=scale, causal=causal, layout=layout, wants_logsumexp=wants_logsumexp
    )


def _has_heads_inside(attention: Attention) -> bool:
    """cuDNN takes either order, so the keys, which may be a whole cache, are left as they lie."""
    key: torch.Tensor = value_of(arguments(attention.ctx.node)["key"])
    return key.stride(1) < key.stride(2)


def _arranged(attention: Attention, array: Array) -> Array:
    """From torch's order of dimensions to the one that cuDNN is given, or back."""
    return array.swapaxes(1, 2) if _has_heads_inside(attention) else array


def _bias(attention: Attention, mask: Array) -> Array:
    dtype = attention.query.dtype
    shape = (*mask.shape[:2], attention.query.shape[2], attention.key.shape[2])
    return jnp.broadcast_to(cast(jnp.maximum(mask, _HIDDEN[dtype]), dtype), shape)
