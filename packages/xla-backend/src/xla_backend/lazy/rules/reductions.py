"""Reductions, in the type that eager accumulates in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_backend.lazy.rules.context import Context, aten, opmath, ops_named, rule, widen


def _dims(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """torch's `dim` argument, for `x` with at least one dimension. None or an empty list means all of them."""
    return sorted(each % x.ndim for each in ([dim] if isinstance(dim, int) else dim or range(x.ndim)))


def _accumulated(ctx: Context, x: Tensor) -> Tensor:
    return torch.atleast_1d(x.to(ctx.dtype).to(torch.int32 if ctx.dtype == torch.bool else opmath(ctx.dtype)))


@rule(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def _sum(ctx: Context, x: Tensor, dim: Any = None, _keep: bool = False, dtype: Any = None) -> Tensor:
    x = _accumulated(ctx, x)
    total = x.sum(_dims(x, dim), dtype=x.dtype)
    is_mean = ctx.node.target in (aten.mean.default, aten.mean.dim)
    return total / (x.numel() // total.numel()) if is_mean else total


@rule(aten.prod.default, aten.prod.dim_int, aten.cumsum.default, aten.cumprod.default)
def _accumulate(ctx: Context, x: Tensor, *args: Any, dtype: Any = None) -> Any:
    return ctx.native(_accumulated(ctx, x), *args)


@rule(aten.var.correction, aten.var_mean.correction)
def _variance(ctx: Context, x: Tensor, dim: Any, correction: float | None = None, keepdim: bool = False) -> Any:
    x = torch.atleast_1d(widen(x))
    total = x.sum(_dims(x, dim), keepdim=True)
    count = x.numel() // total.numel()
    mean = total / count
    deviation = x - mean
    variance = (deviation * deviation).sum(_dims(x, dim)) / max(count - (1 if correction is None else correction), 0)
    return variance if ctx.node.target is aten.var.correction else (variance, mean)


@rule(aten.amax.default, aten.amin.default)
def _extreme(ctx: Context, x: Tensor, dim: Any, _keep: bool) -> Any:
    x = _accumulated(ctx, x)
    return ctx.native(x, _dims(x, dim))


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(ctx: Context, x: Tensor, dim: Any = None, _keep: bool = False) -> Tensor:
    x = torch.atleast_1d(x.bool())
    return x if dim is not None and dim in ([], ()) else x.to(torch.uint8).amax(_dims(x, dim)).bool()


@rule(*ops_named("_softmax _log_softmax"))
def _softmax(ctx: Context, x: Tensor, dim: int, _half_to_float: bool) -> Any:
    return ctx.native(torch.atleast_1d(widen(x)), dim, False)
