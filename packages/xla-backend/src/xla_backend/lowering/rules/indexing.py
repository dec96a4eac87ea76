"""Gathers and scatters."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from xla_backend.graph.geometry import channels_last
from xla_backend.graph.nodes import arguments, packet_of, tensors_in
from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import row_major_barrier
from xla_backend.lowering.context import Context, Patch
from xla_backend.lowering.dtypes import cast, highest, is_inexact, lowest, widen
from xla_backend.lowering.gathering import checked, take_slices, unexpanded
from xla_backend.lowering.helpers import Operand, aten
from xla_backend.lowering.kernels.messages import add_rows
from xla_backend.lowering.miscompiles import FAST_MIN_MAX
from xla_backend.lowering.registry import lowers

_INT64 = np.dtype(np.int64)


def _take(ctx: Context, x: Array, dim: int, index: Array) -> Any:
    index = checked(ctx, index, x.shape[dim])
    return ctx.layouts.reshape(take_slices(ctx, x, dim, index.reshape(-1)), ctx.shape) if x.size else 0


lowers(aten.embedding.default)(lambda ctx, weight, index, *_: _take(ctx, weight, 0, index))
lowers(aten.index_select.default)(lambda ctx, x, dim, index: _take(ctx, jnp.atleast_1d(x), dim, index.reshape(-1)))


@lowers(aten.repeat_interleave.Tensor)
def _repeat_interleave(ctx: Context, repeats: Array) -> Array:
    ctx.check(
        (repeats >= 0) & (jnp.sum(repeats) == ctx.shape[0]),
        problem="repeats must not be negative, and must sum to output_size",
    )
    return jnp.repeat(jnp.arange(repeats.size), repeats, total_repeat_length=ctx.shape[0])


@lowers(aten.gather.default)
def _gather(ctx: Context, x: Array, dim: int, index: Array) -> Array:
    x, index = jnp.atleast_1d(x), jnp.atleast_1d(index)
    dim %= x.ndim
    if (line := unexpanded(x, dim, index, arguments(ctx.node)["index"])) is not None:
        return _take(ctx, x, dim, line)  # type: ignore[no-any-return]
    x = lax.slice(x, [0] * x.ndim, [x.shape[d] if d == dim else index.shape[d] for d in range(x.ndim)])
    return jnp.take_along_axis(x, checked(ctx, index, x.shape[dim]), dim, mode="clip")


def _is_mask(index: torch.Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _refuse_masks(node: fx.Node) -> str | None:
    return (
        "a mask selects a number of elements that depends on its values"
        if any(map(_is_mask, tensors_in(node.args[1])))
        else None
    )


def _subscript(ctx: Context, x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if packet_of(ctx.node) in (aten._unsafe_index, aten._unsafe_index_put):
        return tuple(slice(None) if index is None else index for index in indices)
    return tuple(
        slice(None) if index is None else checked(ctx, index, size, wraps=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, refuse=_refuse_masks)
def _index(ctx: Context, x: Array, indices: Sequence[Array | None]) -> Array:
    subscript = _subscript(ctx, x, indices)
    given = {dim: index for dim, index in enumerate(subscript) if isinstance(index, Array)}
    if not _is_grid(given) or not x.size:
        return x.at[subscript].get(mode="clip")
    for dim, index in reversed(given.items()):
        x = take_slices(ctx, x, dim, jnp.where(index < 0, index + x.shape[dim], index).reshape(-1))
    return ctx.layouts.reshape(x, ctx.shape)


def _is_grid(indices: dict[int, Array]) -> bool:
    """Whether each of these neighbouring dimensions is indexed on its own, as in `x[:, rows[:, None], columns]`."""
    if max(indices) - min(indices) >= len(indices):
        return False
    later = zip(reversed(indices.values()), itertools.count())
    return len(indices) == 1 or all(index.shape == (index.size, *[1] * ones) for index, ones in later)


lowers(aten.take.default)(lambda ctx, x, index: _index(ctx, x.reshape(-1), [index]))


def _refuse_masked_values(node: fx.Node) -> str | None:
    """One mask that is given one value is only a `where`."""
    (value,) = tensors_in(node.args[2])
    is_fill = len(tensors_in(node.args[1])) == 1 and all(isinstance(size, int) and size == 1 for size in value.shape)
    return None if is_fill else _refuse_masks(node)


def _combine(target: Any, values: Array, accumulate: bool) -> Array:
    if not accumulate:
        return target.set(values, mode="drop")  # type: ignore[no-any-return]
    return (target.max if values.dtype == np.bool_ else target.add)(values, mode="drop")  # type: ignore[no-any-return]


@lowers(aten.index_put.default, aten._unsafe_index_put.default, refuse=_refuse_masked_values)
def _index_put(ctx: Context, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    values = cast(values, x.dtype)
    dim, first = next((dim, index) for dim, index in enumerate(indices) if index is not None)
    if first.dtype in (np.bool_, np.uint8):
        mask = first.reshape(first.shape + (1,) * (x.ndim - dim - first.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    subscript = _subscript(ctx, x, indices)
    if ctx.on_cpu and dim and values.size >= x.size // 2 and all(index is not None for index in indices[dim:]):
        return _put_rows(ctx, x, dim, subscript[dim:], values, accumulate)
    if accumulate and len(indices) == 1 and x.dtype != np.bool_ and (source := arguments(ctx.node).get("values")):
        return add_rows(ctx, x, subscript[0], values, source)
    result = _combine(x.at[subscript], values, accumulate)
    is_one_row = not accumulate and len(indices) == dim + 1 and first.shape == (1,)
    return _noting_patch(ctx, result, x, dim, first, values) if is_one_row else result


def _put_rows(ctx: Context, x: Array, dim: int, indices: Sequence[Array], values: Array, accumulate: bool) -> Array:
    """For indices of neighbouring dimensions from `dim`. With those outermost, each write is one run of memory."""
    picked = np.broadcast_shapes(*(index.shape for index in indices))
    shape = (*x.shape[:dim], *picked, *x.shape[dim + len(indices) :])
    values = values if values.shape == shape else jnp.broadcast_to(values[(0,) * (values.ndim - len(shape))], shape)

    is_planar = len(picked) == len(indices) == x.ndim - 2 and dim == 2
    if is_planar and ctx.layouts.order(values) == channels_last(x.ndim) and x.shape[1] >= tuning.VECTOR_LANES:
        # The gradient of upsampling, between convolutions. Each pixel is a run already.
        order, images = channels_last(x.ndim), jnp.arange(len(x)).reshape(-1, *[1] * len(picked))
        pixels = row_major_barrier(ctx.layouts.move(x, order)).at[images, *indices]
        return ctx.layouts.restore(
            _combine(pixels, row_major_barrier(ctx.layouts.move(values, order)), accumulate), order
        )

    def outermost(count: int, rank: int) -> tuple[int, ...]:
        return (*range(dim, dim + count), *range(dim), *range(dim + count, rank))

    order = outermost(len(indices), x.ndim)
    rows = row_major_barrier(ctx.layouts.move(values, outermost(len(picked), values.ndim)))
    return ctx.layouts.restore(
        _combine(row_major_barrier(ctx.layouts.move(x, order)).at[*indices], rows, accumulate), order
    )


def _noting_patch(ctx: Context, result: Array, x: Array, dim: int, index: Array, values: Array) -> Array:
    row = jnp.broadcast_to(values[(0,) * (values.ndim - x.ndim)], (*x.shape[:dim], 1, *x.shape[dim + 1 :]))
    position = index.reshape(()) % x.shape[dim]
    if ctx.target.platform == "cuda":
        # A selection fuses into whatever reads it. For a scatter, XLA first copies the array, which it does not own.
        return jnp.where(lax.broadcasted_iota(position.dtype, x.shape, dim) == position, row, x)
    ctx.scope.patches[id(result)] = Patch(result, x, dim, position, row)
    return result


@lowers(aten.put.default)
def _put(ctx: Context, x: Array, index: Array, source: Array, accumulate: bool) -> Array:
    return _index_put(ctx, x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@lowers(aten.masked_scatter.default)
def _masked_scatter(ctx: Context, x: Array, mask: Array, source: Array) -> Array:
    mask = jnp.broadcast_to(mask, ctx.shape)
    counts = jnp.cumsum(mask.reshape(-1), dtype=_INT64)
    ctx.check(counts[-1] <= source.size, problem="the mask selects more elements than the source has")
    return jnp.where(mask, jnp.take(source, counts.reshape(ctx.shape) - 1, mode="clip"), x) if source.size else x


@lowers(aten.masked_scatter_backward.default)
def _masked_scatter_backward(ctx: Context, grad: Array, mask: Array, _shape: Sequence[int]) -> Array:
    mask, blank = jnp.broadcast_to(mask, grad.shape).reshape(-1), jnp.zeros(ctx.shape, grad.dtype).reshape(-1)
    sources = jnp.where(mask, jnp.cumsum(mask, dtype=_INT64) - 1, blank.size)
    return blank.at[sources].set(grad.reshape(-1), mode="drop").reshape(ctx.shape)


def _slices(ctx: Context, x: Array, dim: int, index: Array, *, wraps: bool = False) -> tuple[Any, ...]:
    """The subscript for the slices of `x` that a one-dimensional index picks."""
    return (slice(None),) * (dim % x.ndim) + (checked(ctx, index.reshape(-1), x.shape[dim], wraps=wraps),)


def _along(ctx: Context, x: Array, dim: int, index: Array, *, wraps: bool = False) -> Any:
    x = jnp.atleast_1d(x)
    return x.at[_slices(ctx, x, dim, index, wraps=wraps)]


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(ctx: Context, x: Array, dim: int, index: Array, value: Operand) -> Array:
    return _combine(_along(ctx, x, dim, index, wraps=True), cast(value, x.dtype), accumulate=False)


@lowers(aten.index_reduce.default)
def _index_reduce(
    ctx: Context, x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool
) -> Array:
    x = widen(jnp.atleast_1d(x))
    return _reduce_at(ctx, x, _slices(ctx, x, dim, index), widen(source), reduce, include_self)


@lowers(aten.embedding_renorm.default)
def _embedding_renorm(ctx: Context, weight: Array, index: Array, limit: float, p: float) -> Array:
    chosen = _along(ctx, weight, 0, index, wraps=True)
    rows = widen(chosen.get(mode="clip"))
    norms = jnp.linalg.norm(rows, p, axis=1, keepdims=True)
    return _combine(chosen, cast(jnp.where(norms > limit, rows * (limit / (norms + 1e-7)), rows), weight.dtype), False)


@lowers(aten.index_copy.default)
def _index_copy(ctx: Context, x: Array, dim: int, index: Array, source: Array) -> Array:
    result = _combine(_along(ctx, x, dim, index), source, accumulate=False)
    return _noting_patch(ctx, result, x, dim % x.ndim, index, source) if x.ndim and index.size == 1 else result


@lowers(aten.index_add.default)
def _index_add(ctx: Context, x: Array, dim: int, index: Array, source: Array, alpha: Operand) -> Array:
    source = widen(source)
    if x.ndim and dim % x.ndim == 0 and not isinstance(alpha, Array) and alpha == 1 and is_inexact(x.dtype):
        return add_rows(ctx, widen(x), _slices(ctx, x, 0, index)[0], source, arguments(ctx.node)["source"])
    return _combine(_along(ctx, widen(x), dim, index), source * cast(alpha, source.dtype), accumulate=True)


@lowers(aten.embedding_dense_backward.default)
def _embedding_backward(ctx: Context, grad: Array, index: Array, rows: int, padding: int, by_frequency: bool) -> Array:
    index, grad = index.reshape(-1), widen(grad).reshape(index.size, ctx.shape[1])
    if by_frequency:
        grad /= jnp.zeros(rows, grad.dtype).at[index].add(1)[index][:, None]
    return jnp.zeros(ctx.shape, grad.dtype).at[jnp.where(index == padding, rows, index)].add(grad, mode="drop")


def _scatter_operands(ctx: Context, x: Array, dim: int, index: Array, source: Operand) -> tuple[tuple[Any, ...], Array]:
    """The subscript of the scattered elements, and their values."""
    index = jnp.atleast_1d(index)
    if np.ndim(source):
        source = lax.slice(source, [0] * index.ndim, index.shape)
    values = jnp.broadcast_to(cast(source, x.dtype), index.shape)
    if (line := unexpanded(x, dim, index, arguments(ctx.node)["index"])) is not None:
        return _slices(ctx, x, dim, line), values
    index = checked(ctx, index, x.shape[dim])
    coordinates = (index if d == dim % x.ndim else lax.broadcasted_iota(_INT64, index.shape, d) for d in range(x.ndim))
    return tuple(coordinates), values


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(ctx: Context, x: Array, dim: int, index: Array, source: Operand, reduce: str | None = None) -> Array:
    if reduce:
        return _scatter_reduce(ctx, x, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce], True)
    if not index.size:
        return x
    x = jnp.atleast_1d(x)
    coordinates, values = _scatter_operands(ctx, x, dim, index, source)
    return x.at[coordinates].set(values, mode="drop")


@lowers(aten.scatter_reduce.two)
def _scatter_reduce(
    ctx: Context, x: Array, dim: int, index: Array, source: Operand, reduce: str, include_self: bool
) -> Array:
    if not index.size:
        return x
    x = widen(jnp.atleast_1d(x))
    where, values = _scatter_operands(ctx, x, dim, index, source)
    if reduce == "sum" and include_self and len(where) == 1 and np.ndim(source) and is_inexact(x.dtype):
        return add_rows(ctx, x, where[0], values, arguments(ctx.node)["src"])
    return _reduce_at(ctx, x, where, values, reduce, include_self)


lowers(aten.scatter_add.default)(
    lambda ctx, x, dim, index, source: _scatter_reduce(ctx, x, dim, index, source, "sum", True)
)


def _reduce_at(ctx: Context, x: Array, where: Any, values: Array, reduce: str, include_self: bool) -> Array:
    if x.dtype == np.bool_:
        reduce = {"sum": "amax", "mean": "amax", "prod": "amin"}.get(reduce, reduce)
    if not include_self:
        neutral = lowest(x.dtype) if reduce == "amax" else highest(x.dtype) if reduce == "amin" else reduce == "prod"
        x = x.at[where].set(cast(neutral, x.dtype), mode="drop")
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    result: Array = getattr(x.at[where], method)(values, mode="drop")
    if method in ("max", "min") and is_inexact(x.dtype) and FAST_MIN_MAX.affects(ctx.target):
        return jnp.where((x != x).at[where].max(values != values, mode="drop"), np.nan, result)
    if reduce != "mean":
        return result
    counts = jnp.full(x.shape, include_self, _INT64).at[where].add(1, mode="drop")
    divisor = cast(jnp.maximum(counts, 1), x.dtype)
    return result / divisor if is_inexact(x.dtype) else result // divisor
