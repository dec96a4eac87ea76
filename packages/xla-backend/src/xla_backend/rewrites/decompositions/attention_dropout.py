"""CUDA's fused attention in plain operators, where it drops weights or its bias is trained.

A fused kernel draws its mask again in the backward pass, from a seed that means nothing to any other kernel. Here the
mask itself is saved in the seed's place, so the gradients are right whichever pass runs on XLA and whichever in eager.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_backend._compat._torch import OpOverload, schema

aten = torch.ops.aten

_FLASH = aten._scaled_dot_product_flash_attention.default
_EFFICIENT = aten._scaled_dot_product_efficient_attention.default
_CUDNN = aten._scaled_dot_product_cudnn_attention.default
_EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
_BACKWARDS = (
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
    _EFFICIENT_BACKWARD,
)


def _forward(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    given = _named(op, args, kwargs)
    query, key, value = given["query"], given["key"], given["value"]
    if not given["dropout_p"] or given.get("return_debug_mask"):
        return NotImplemented
    if op is _FLASH and given["is_causal"] and query.shape[2] != key.shape[2]:
        return NotImplemented
    # The code that follows was traced with the kernel's strides.
    if op is _EFFICIENT:
        like = query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
    elif query.shape[3] == value.shape[3]:
        like = torch.empty_like(query)
    else:
        return NotImplemented
    weights, logsumexp = _weights(given)
    kept = torch.rand_like(weights) >= given["dropout_p"]
    output = aten.copy(like, _drop(weights, kept, given).to(value.dtype) @ _for_each_head(value, query))
    unused = query.new_zeros((), dtype=torch.int64)
    if op is _EFFICIENT:
        return output, logsumexp, kept, unused
    return output, logsumexp, None, None, query.shape[2], key.shape[2], kept, unused, query.new_empty(0)


def _backward(op: OpOverload, grad: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = _named(op, (grad, *args), kwargs)
    query, key, value, kept = given["query"], given["key"], given["value"], given["philox_seed"]
    wants_bias = given.get("grad_input_mask", [False])[-1]
    if not (kept.dtype == torch.bool if given["dropout_p"] else wants_bias):
        return NotImplemented
    weights, _ = _weights(given)
    grad_weights = _drop((grad @ _for_each_head(value, query).mT).to(weights.dtype), kept, given)
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True))
    grad_product = (grad_scores * _scale(given)).to(query.dtype)
    grads = (
        grad_product @ _for_each_head(key, query),
        _over_groups(grad_product.mT @ query, key),
        _over_groups(_drop(weights, kept, given).to(grad.dtype).mT @ grad, value),
    )
    if op is not _EFFICIENT_BACKWARD:
        return grads
    bias = given["attn_bias"]
    return *grads, grad_scores.sum_to_size(bias.shape).to(bias.dtype) if wants_bias else None


def _named(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = {formal.name: formal.default_value for formal in schema(op).arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _scale(given: dict[str, Any]) -> Any:
    return int(given["query"].shape[-1]) ** -0.5 if given["scale"] is None else given["scale"]


def _weights(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The softmax of the scores, in float32 as the kernels have it, and the logarithm of its denominator."""
    query, bias = given["query"], given.get("attn_bias")
    scores = query.float() @ _for_each_head(given["key"], query).float().mT * _scale(given)
    if bias is not None:
        scores = scores + bias
    if given["is_causal"]:
        queries, keys = (torch.arange(length, device=query.device) for length in scores.shape[2:])
        scores = scores.masked_fill(queries.unsqueeze(1) < keys, -torch.inf)
    return aten._safe_softmax(scores, -1), scores.logsumexp(-1)


def _drop(weights: Tensor, kept: Tensor, given: dict[str, Any]) -> Tensor:
    chance: float = given["dropout_p"]
    return weights * kept * (0.0 if chance == 1 else 1 / (1 - chance)) if chance else weights


def _for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.unsqueeze(2).expand(-1, -1, query.shape[1] // grouped.shape[1], -1, -1).flatten(1, 2)


def _over_groups(grad: Tensor, grouped: Tensor) -> Tensor:
    return torch.unflatten(grad, 1, (grouped.shape[1], -1)).sum(2)


ATTENTION_DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    **{op: functools.partial(_forward, op) for op in (_FLASH, _EFFICIENT, _CUDNN)},
    **{op: functools.partial(_backward, op) for op in _BACKWARDS},
}
