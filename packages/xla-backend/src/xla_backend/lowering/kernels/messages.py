"""Adding rows that were themselves gathered, as a graph network passes messages along its edges."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from xla_backend.graph.nodes import arguments, packet_of, packets_named, value_of
from xla_backend.lowering import tuning
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast
from xla_backend.lowering.gathering import unexpanded
from xla_backend.lowering.methods import Method, always, by_first_method
from xla_backend.lowering.registry import user_rules

aten = torch.ops.aten

_READ_NO_VALUES = packets_named("new_empty new_full new_ones new_zeros")


class _Messages(NamedTuple):
    ctx: Context
    totals: Array
    targets: Array
    rows: Array
    source: fx.Node


class _Recipe(NamedTuple):
    """`make` computes some of the rows from as many elements of each of `by_edge`."""

    make: Callable[..., Array]
    by_edge: list[Array]


def add_rows(ctx: Context, totals: Array, targets: Array, rows: Array, source: fx.Node) -> Array:
    """`totals[targets] += rows`, for the rows that `source` gives. A target out of range is dropped."""
    return by_first_method(_METHODS, _Messages(ctx, totals, targets, rows, source))  # type: ignore[no-any-return]


def _at_once(messages: _Messages) -> Array:
    return messages.totals.at[messages.targets].add(messages.rows, mode="drop")


def _suits_tiles(messages: _Messages) -> bool:
    ctx, totals, targets, rows, source = messages
    is_whole = value_of(source).shape == rows.shape == (*targets.shape, *totals.shape[1:]) and targets.ndim == 1
    is_large = rows.size >= tuning.MIN_TILED_MESSAGES_SIZE and len(rows) >= tuning.MIN_MESSAGE_TILES * _tile(rows)
    is_exact = value_of(source).dtype in (torch.float32, torch.float64) and rows.dtype == totals.dtype
    return ctx.on_cpu and is_whole and is_large and is_exact and _recipe(ctx, source) is not None


def _in_tiles(messages: _Messages) -> Array:
    """A few edges at a time, so that their rows stay in cache. The terms and their order are the same."""
    ctx, totals, targets, rows, source = messages
    recipe, tile = _recipe(ctx, source), _tile(rows)
    assert recipe

    def tiled(array: Array, fill: int = 0) -> Array:
        margins = [(0, -len(rows) % tile), *[(0, 0)] * (array.ndim - 1)]
        return jnp.pad(array, margins, constant_values=fill).reshape(-1, tile, *array.shape[1:])

    def add_tile(totals: Array, edges: list[Array]) -> tuple[Array, None]:
        return totals.at[edges[0]].add(recipe.make(*edges[1:]), mode="drop"), None

    return lax.scan(add_tile, totals, [tiled(targets, len(totals)), *map(tiled, recipe.by_edge)])[0]


def _tile(rows: Array) -> int:
    return max(tuning.MESSAGE_TILE_SIZE // math.prod(rows.shape[1:]), 1)


def _recipe(ctx: Context, node: Any) -> _Recipe | None:
    """For a gather of rows, perhaps scaled, that nothing else reads."""
    if not isinstance(node, fx.Node) or node.target in user_rules:
        return None
    if sum(packet_of(user) not in _READ_NO_VALUES for user in node.users) > 1:
        return None
    if node.target is aten.mul.Tensor:
        left, right = arguments(node).values()
        return _scaled(ctx, node, left, right) or _scaled(ctx, node, right, left)
    match node.target, node.args:
        case (aten.index.Tensor, (fx.Node() as table, [fx.Node() as index])):
            return _gathered(ctx.scope.arrays[table], ctx.scope.arrays[index])
        case (aten.index_select.default, (fx.Node() as table, 0, fx.Node() as index)):
            return _gathered(ctx.scope.arrays[table], ctx.scope.arrays[index])
        case (aten.gather.default, (fx.Node() as table, 0, fx.Node() as index)):
            line = unexpanded(ctx.scope.arrays[table], 0, ctx.scope.arrays[index], index)
            return None if line is None else _gathered(ctx.scope.arrays[table], line)
    return None


def _gathered(table: Array, index: Array) -> _Recipe | None:
    """The gather's own rule has checked the index."""
    if index.ndim != 1 or not table.size:
        return None
    index = cast(index, np.dtype(np.int64))
    index = jnp.clip(jnp.where(index < 0, index + len(table), index), 0, len(table) - 1)
    return _Recipe(lambda part: table.at[part].get(mode="promise_in_bounds", wrap_negative_indices=False), [index])


def _scaled(ctx: Context, product: fx.Node, source: Any, scale: Any) -> _Recipe | None:
    result = value_of(product)
    if not (inner := _recipe(ctx, source)) or not isinstance(scale, fx.Node):
        return None
    factor = ctx.scope.arrays[scale]
    is_alike = value_of(source).shape == result.shape and value_of(source).dtype == result.dtype
    if not (is_alike and isinstance(factor, Array) and value_of(scale).dtype == result.dtype):
        return None
    if factor.ndim < result.ndim or len(factor) == 1:
        return _Recipe(lambda *parts: inner.make(*parts) * factor, inner.by_edge)
    return _Recipe(lambda own, *parts: inner.make(*parts) * own, [factor, *inner.by_edge])


_METHODS: list[Method[_Messages]] = [
    Method("messages in tiles", _suits_tiles, _in_tiles),
    Method("scatter", always, _at_once),
]
