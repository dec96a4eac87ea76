"""Making, copying and rearranging tensors."""

import ast
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch_xla.distributed.spmd as xs
from torch import Tensor
from xla_transfer import dense_order

from xla_backend.geometry import inverse
from xla_backend.lazy import _torch_xla
from xla_backend.lazy.rules.context import Context, aten, number_of, ops_named, rule, widen
from xla_backend.nodes import value_of


@rule(aten._to_copy.default)
def _convert(ctx: Context, x: Tensor, **_options: Any) -> Tensor:
    """Into a small integer type eager wraps around, where XLA would saturate."""
    if x.is_floating_point() and ctx.dtype in (torch.uint8, torch.int8, torch.int16):
        return x.masked_fill(widen(x).abs() >= 2**31, 0).long()
    return x


@rule(*ops_named("alias clone detach lift_fresh_copy"))
def _same_values(ctx: Context, x: Tensor, **_options: Any) -> Tensor:
    return x


@rule(aten.copy.default)
def _copy(ctx: Context, _destination: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    """torch_xla's kernel overwrites the destination."""
    return source.expand(ctx.shape)


@rule(aten.view.default, *ops_named("_unsafe_view squeeze unsqueeze"))
def _reshape(ctx: Context, x: Tensor, *_args: Any) -> Tensor:
    return x.reshape(ctx.shape)


@rule(*ops_named("empty empty_like empty_permuted empty_strided"))
def _empty(ctx: Context, *_args: Any, **_options: Any) -> Tensor:
    return ctx.full(ctx.shape, 0)


@rule(aten.full.default, aten.full_like.default, aten.scalar_tensor.default)
def _full(ctx: Context, *args: Any, **_options: Any) -> Tensor:
    return ctx.full(ctx.shape, args[-1])


@rule(aten.arange)
def _arange(ctx: Context, *args: Any, **_options: Any) -> Tensor:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    if not ctx.dtype.is_floating_point:
        return ctx.iota(ctx.shape[0]) * int(step) + int(start)
    return ctx.iota(ctx.shape[0]).to(torch.float64 if ctx.on_cpu else torch.float32) * step + start


@rule(aten.cat.default)
def _cat(ctx: Context, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([tensor.to(ctx.dtype) for tensor in tensors if tensor.numel()], dim)


@rule(aten.slice_scatter.default)
def _slice_scatter(ctx: Context, x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: int) -> Any:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return ctx.native(x, source.to(x.dtype), dim, start, end, step) if source.numel() else x


def _memory_order(ctx: Context) -> tuple[int, ...]:
    """The first operand's dimensions as eager lays them out. An xla tensor itself is always contiguous."""
    fake = value_of(ctx.node.args[0])
    order = dense_order(ctx.shape_of(fake), list(map(number_of, fake.stride())))
    if order is None or number_of(fake.storage_offset()):
        raise NotImplementedError("its operand leaves gaps in memory")
    return order


def _addresses(ctx: Context, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    """Where each element of a strided view lies in the memory of `x`."""
    if (offset or 0) + sum((length - 1) * step for length, step in zip(size, stride, strict=True)) >= x.numel():
        raise IndexError("the view reaches past the end of its operand")
    addresses = ctx.full((), offset or 0, torch.int64)
    for length, step in zip(size, stride, strict=True):
        addresses = addresses.unsqueeze(-1) + ctx.iota(length) * step
    return addresses.flatten()


def _read(ctx: Context, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    if (order := dense_order(size, stride)) is None:
        return x.flatten().index_select(0, _addresses(ctx, x, size, stride, offset)).reshape(size)
    block = x.flatten().narrow(0, offset or 0, math.prod(size))
    return block.reshape([size[dim] for dim in order]).permute(inverse(order))


def _write(ctx: Context, x: Tensor, source: Tensor, *view: Any) -> Tensor:
    return x.flatten().index_put((_addresses(ctx, x, *view),), source.to(x.dtype).flatten()).reshape(x.shape)


@rule(aten.as_strided.default, aten.as_strided_copy.default)
def _as_strided(ctx: Context, x: Tensor, *view: Any) -> Tensor:
    return _read(ctx, x.permute(_memory_order(ctx)), *view)


@rule(aten.as_strided_scatter.default)
def _as_strided_scatter(ctx: Context, x: Tensor, source: Tensor, *view: Any) -> Tensor:
    order = _memory_order(ctx)
    return _write(ctx, x.permute(order), source, *view).permute(inverse(order))


def _diagonal_view(x: Tensor, *which: int) -> tuple[Sequence[int], Sequence[int], int]:
    view = torch.empty(x.shape, device="meta").diagonal(*which)
    return view.shape, view.stride(), int(view.storage_offset())


@rule(aten.diagonal.default, aten.diagonal_copy.default)
def _diagonal(ctx: Context, x: Tensor, *which: int) -> Tensor:
    """torch_xla's kernel is wrong for some offsets."""
    return _read(ctx, x, *_diagonal_view(x, *which))


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(ctx: Context, x: Tensor, source: Tensor, *which: int) -> Tensor:
    return _write(ctx, x, source, *_diagonal_view(x, *which))


@rule(torch.ops.xla.dynamo_mark_sharding.default)
def _mark_sharding(ctx: Context, x: Tensor, devices: list[int], shape: list[int], axes: str, spec: str) -> Tensor:
    """torch_xla's kernel would move the data, which a placeholder lacks."""
    marked = x.clone()
    mesh = xs.Mesh(devices, tuple(shape), ast.literal_eval(axes))
    _torch_xla.annotate_sharding(marked, mesh.get_op_sharding(ast.literal_eval(spec)))
    return marked
