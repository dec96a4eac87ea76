"""Reductions, in the type that eager accumulates in."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_backend.geometry import listed_dims
from xla_backend.lazy.rules.context import Context, aten, opmath, ops_named, rule, widen
from xla_backend.nodes import arguments


def _accumulated(ctx: Context, x: Tensor) -> Tensor:
    return x.to(ctx.dtype).to(torch.int32 if ctx.dtype == torch.bool else opmath(ctx.dtype)).reshape(x.shape or [1])


@rule(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def _sum(ctx: Context, x: Tensor, dim: Any = None, _keep: bool = False, dtype: Any = None) -> Tensor:
    x = _accumulated(ctx, x)
    total = x.sum(listed_dims(x.ndim, dim), dtype=x.dtype)
    is_mean = ctx.node.target in (aten.mean.default, aten.mean.dim)
    return total / (x.numel() // total.numel()) if is_mean else total


@rule(aten.prod.default, aten.prod.dim_int, aten.cumsum.default, aten.cumprod.default)
def _accumulate(ctx: Context, x: Tensor, *args: Any, dtype: Any = None) -> Any:
    return ctx.native(_accumulated(ctx, x), *args)


@rule(aten.var.correction, aten.var_mean.correction)
def _variance(ctx: Context, x: Tensor, dim: Any, correction: float | None = None, keepdim: bool = False) -> Any:
    x = torch.atleast_1d(widen(x))
    total = x.sum(listed_dims(x.ndim, dim), keepdim=True)
    count = x.numel() // total.numel()
    mean = total / count
    deviation = x - mean
    freedom = max(count - (1 if correction is None else correction), 0)
    variance = (deviation * deviation).sum(listed_dims(x.ndim, dim)) / freedom
    return variance if ctx.node.target is aten.var.correction else (variance, mean)


def _extreme(reduce: Callable[..., Tensor], x: Tensor, dim: Any) -> Tensor:
    """torch_xla starts from the last finite number and not from infinity, and XLA's loop can drop a NaN."""
    result = reduce(x, listed_dims(x.ndim, dim))
    if not x.is_floating_point():
        return result
    identity = -math.inf if reduce is torch.amax else math.inf
    seen = ((x != identity).int() + (x != x).int()).amax(listed_dims(x.ndim, dim))
    return result.masked_fill(seen == 0, identity).masked_fill(seen == 2, math.nan)


@rule(aten.amax.default, aten.max.default)
def _largest(ctx: Context, x: Tensor, dim: Any = None, _keep: bool = False) -> Tensor:
    return _extreme(torch.amax, _accumulated(ctx, x), dim)


@rule(aten.amin.default, aten.min.default)
def _smallest(ctx: Context, x: Tensor, dim: Any = None, _keep: bool = False) -> Tensor:
    return _extreme(torch.amin, _accumulated(ctx, x), dim)


@rule(aten.max.dim, aten.min.dim, aten.argmax.default, aten.argmin.default)
def _extreme_and_its_index(ctx: Context, x: Tensor, dim: int | None, _keep: bool) -> Any:
    """The first index that holds the extreme, which is NaN if there is one."""
    x = torch.atleast_1d(widen(x.to(torch.uint8) if x.dtype == torch.bool else x))
    x = x.flatten() if dim is None else x.movedim(dim, -1)
    extreme = _extreme(torch.amax if ctx.node.target in (aten.max.dim, aten.argmax.default) else torch.amin, x, -1)
    holds_it = (x == extreme.unsqueeze(-1)) | (x != x)
    index = torch.where(holds_it, ctx.iota(x.shape[-1]), x.shape[-1]).amin(-1)
    return (extreme, index) if ctx.node.target in (aten.max.dim, aten.min.dim) else index


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(ctx: Context, x: Tensor, dim: Any = None, _keep: bool = False) -> Tensor:
    x = torch.atleast_1d(x.bool())
    return x if dim is not None and dim in ([], ()) else x.to(torch.uint8).amax(listed_dims(x.ndim, dim)).bool()


@rule(*ops_named("_softmax _log_softmax"))
def _softmax(ctx: Context, x: Tensor, dim: int, _half_to_float: bool) -> Any:
    return ctx.native(torch.atleast_1d(widen(x)), dim, False)


@rule(aten.sort.default, aten.sort.stable, aten.topk.default)
def _order(ctx: Context, x: Tensor, *args: Any, **options: Any) -> Any:
    """XLA orders floats by their bits: -0.0 comes before 0.0, and a NaN with its sign set before everything."""
    x = torch.atleast_1d(x)
    keys = x.masked_fill(x == 0, 0).masked_fill(x != x, math.nan) if x.is_floating_point() else x
    _, index = ctx.native(keys, *args, **options)
    return x.gather(arguments(ctx.node)["dim"], index), index
