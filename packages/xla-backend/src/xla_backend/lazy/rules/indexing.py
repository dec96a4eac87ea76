"""Gathers and scatters, with the range checks that XLA leaves out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from xla_backend._torch import tree_leaves
from xla_backend.lazy.rules.context import Context, aten, rule
from xla_backend.nodes import arguments

Indices = Sequence[Tensor | None]


def _index_nodes(ctx: Context) -> list[fx.Node]:
    given = arguments(ctx.node)
    return [node for node in tree_leaves(given.get("index", given.get("indices"))) if node is not None]


def _checked(ctx: Context, index: Tensor, size: int, kind: type[Exception], *, wraps: bool = False) -> Tensor:
    index, valid = index.long(), range(-size if wraps else 0, size)
    wrong = (index < valid.start) | (index >= valid.stop)
    # With several index tensors, it is not worth telling which node this one came from.
    source, *others = _index_nodes(ctx)
    problem = f"index out of range for a dimension of size {size}"
    ctx.forbid(wrong, kind, problem, indices=None if others else source, valid=valid)
    return torch.where(index < 0, index + size, index) if wraps else index


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _all_checked(ctx: Context, x: Tensor, indices: Indices) -> Indices:
    if any(map(_is_mask, indices)):
        raise NotImplementedError("the number of elements under a mask depends on its values")
    sized = zip(indices, x.shape, strict=False)
    return [index if index is None else _checked(ctx, index, size, IndexError, wraps=True) for index, size in sized]


@rule(aten.embedding.default)
def _embedding(ctx: Context, table: Tensor, ids: Tensor, *_for_gradients: Any) -> Tensor:
    return _index_select(ctx, table, 0, ids.flatten())


@rule(aten.index_select.default)
def _index_select(ctx: Context, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = torch.atleast_1d(x)
    return x.index_select(dim, _checked(ctx, index.flatten(), x.shape[dim], IndexError)).reshape(ctx.shape)


@rule(aten.take.default)
def _take(ctx: Context, x: Tensor, index: Tensor) -> Tensor:
    index = _checked(ctx, index.flatten(), x.numel(), IndexError, wraps=True)
    return x.flatten().index_select(0, index).reshape(ctx.shape)


@rule(aten.index.Tensor)
def _index(ctx: Context, x: Tensor, indices: Indices) -> Any:
    return ctx.native(x, _all_checked(ctx, x, indices))


@rule(aten._unsafe_index.Tensor)
def _unsafe_index(ctx: Context, x: Tensor, indices: Indices) -> Any:
    return aten.index.Tensor(x, indices)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(ctx: Context, x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Any:
    values, mask = values.to(x.dtype), indices[-1]
    if mask is not None and _is_mask(mask) and values.numel() == 1 and all(index is None for index in indices[:-1]):
        mask = mask.bool().reshape(*mask.shape, *[1] * (x.ndim - mask.ndim - len(indices) + 1))
        return torch.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    is_safe = ctx.node.target is aten.index_put.default
    return aten.index_put.default(x, _all_checked(ctx, x, indices) if is_safe else indices, values, accumulate)


@rule(aten.gather.default, aten.scatter, aten.scatter_add.default, aten.scatter_reduce.two)
def _along_a_dimension(ctx: Context, x: Tensor, dim: int, index: Tensor, *args: Any, **options: Any) -> Any:
    x, index, *rest = (torch.atleast_1d(each) if torch.is_tensor(each) else each for each in (x, index, *args))
    return ctx.native(x, dim, _checked(ctx, index, x.shape[dim], RuntimeError), *rest, **options)
