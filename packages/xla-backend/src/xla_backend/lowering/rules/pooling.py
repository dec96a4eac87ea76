"""Max and average pooling, and their gradients."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.graph.geometry import Sizes, channels_last
from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import barrier, divide
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, is_float, lowest, widen
from xla_backend.lowering.helpers import aten, pull_back
from xla_backend.lowering.kernels.windows import Window, unrolls
from xla_backend.lowering.miscompiles import FOLDED_CROP, isolated, maximum
from xla_backend.lowering.registry import lowers


def _to_channels_last(ctx: Context, x: Array, rank: int) -> Array:
    return ctx.layouts.permute(x if x.ndim == rank + 2 else x[None], channels_last(rank + 2))


def _from_channels_last(ctx: Context, x: Array) -> Array:
    return ctx.layouts.restore(x, channels_last(x.ndim))


def _reduce(ctx: Context, x: Any, fill: Any, combine: Callable[[Any, Any], Any], window: Window) -> Any:
    """Fold each window of a tuple of arrays."""
    if unrolls(ctx.target, window.area, tuning.MAX_UNROLLED_WINDOW):
        return functools.reduce(combine, zip(*map(window.taps, x, fill), strict=True))
    margins = [(0, 0), *window.margins(x[0].shape[1:-1]), (0, 0)]
    size, stride, dilation = ((1, *values, 1) for values in (window.size, window.stride, window.dilation))
    fill = tuple(cast(value, array.dtype) for value, array in zip(fill, x, strict=True))
    return lax.reduce_window(tuple(jnp.broadcast_arrays(*x)), fill, combine, size, stride, margins, None, dilation)


def _flat_positions(extent: Sizes) -> Array:
    return lax.iota(np.int32, math.prod(extent)).reshape(1, *extent, 1)


def _larger(best: tuple[Array, Array], candidate: tuple[Array, Array]) -> tuple[Array, Array]:
    """Eager keeps the first of equal values and the last NaN. Padding has position -1, and never wins."""
    (value, position), (other, other_position) = best, candidate
    wins = (other > value) | (other != other) | ((position < 0) & (other_position >= 0))
    return jnp.where(wins, other, value), jnp.where(wins, other_position, position)


def _max_pool(rank: int, ctx: Context, x: Array, *args: Any) -> list[Array | None]:
    window, x = Window.of(ctx.shape[-rank:], *args[:4]), widen(_to_channels_last(ctx, x, rank))
    if not ctx.wants(1):
        (values,) = _reduce(ctx, (x,), (lowest(x.dtype),), lambda a, b: (maximum(ctx.target, a[0], b[0]),), window)
        return [_from_channels_last(ctx, values), None]
    positions = _flat_positions(x.shape[1:-1])
    values, chosen = _reduce(ctx, (x, positions), (lowest(x.dtype), -1), _larger, window)
    return [_from_channels_last(ctx, jnp.broadcast_to(y, values.shape)) for y in (values, chosen)]


def _max_pool_backward(rank: int, ctx: Context, grad: Array, x: Array, *args: Any) -> Array:
    extent, window = x.shape[-rank:], Window.of(grad.shape[-rank:], *args[:4])
    grad, chosen = widen(_to_channels_last(ctx, grad, rank)), _to_channels_last(ctx, args[-1], rank)
    is_unrolled = unrolls(ctx.target, math.prod(window.overlap), tuning.MAX_UNROLLED_WINDOW)
    summed = _collect(grad, chosen, extent, window) if is_unrolled else _scatter(grad, chosen, extent)
    return _from_channels_last(ctx, summed)


def _scatter(grad: Array, chosen: Array, extent: Sizes) -> Array:
    batch, channel = (lax.broadcasted_iota(np.int32, grad.shape, dim) for dim in (0, grad.ndim - 1))
    blank = jnp.zeros((len(grad), math.prod(extent), grad.shape[-1]), grad.dtype)
    return blank.at[batch, chosen, channel].add(grad, mode="drop").reshape(len(grad), *extent, -1)


def _collect(grad: Array, chosen: Array, extent: Sizes, window: Window) -> Array:
    """The gradient without a scatter: each input element sums the gradients of the windows that chose it.

    The input is split into cells the size of a stride. All elements of a cell lie under the same few windows.
    """
    rank, ones = len(extent), (1,) * len(extent)
    dims = list(zip(extent, window.padding, window.stride, strict=True))
    cells = tuple(math.ceil((length + pad) / step) for length, pad, step in dims)
    over_cell = Window(window.overlap, ones, ones, tuple(count - 1 for count in window.overlap), cells)
    grid = Window(ones, ones, ones, window.padding, tuple(map(operator.mul, cells, window.stride)))
    split = itertools.chain(*zip(cells, window.stride, strict=True))
    own = barrier(grid.pad(_flat_positions(extent), -2).reshape(1, *split, 1))
    inside = tuple(range(2, 2 * rank + 1, 2))
    offers = zip(over_cell.taps(grad), over_cell.taps(cast(chosen, own.dtype), -1), strict=True)
    terms = (jnp.where(lax.expand_dims(at, inside) == own, lax.expand_dims(part, inside), 0) for part, at in offers)
    summed: Array = barrier(functools.reduce(operator.add, terms))
    return summed.reshape(len(grad), *grid.positions, -1)[:, *(slice(pad, pad + length) for length, pad, _ in dims)]


def _divisors(window: Window, extent: Sizes, counts_padding: bool, override: int | None) -> Any:
    """How many elements each window averages. What `ceil_mode` adds beyond the padding never counts."""
    if override:
        return np.asarray(override)
    counts = []
    for length, size, step, pad, n in zip(
        extent, window.size, window.stride, window.padding, window.positions, strict=True
    ):
        starts, edge = np.arange(n) * step - pad, pad * counts_padding
        counts.append(np.minimum(starts + size, length + edge) - np.maximum(starts, -edge))
    return functools.reduce(np.multiply.outer, counts)[..., None]


def _window_sums(ctx: Context, window: Window, x: Array) -> Array:
    if unrolls(ctx.target, window.area, tuning.MAX_UNROLLED_WINDOW):
        total: Array = functools.reduce(operator.add, window.taps(x))
        return total
    size, stride = (1, *window.size, 1), (1, *window.stride, 1)
    padded = isolated(FOLDED_CROP, ctx.target, window.pad(x, 0))
    return lax.reduce_window(padded, cast(0, x.dtype), lax.add, size, stride, "VALID")  # type: ignore[no-any-return]


def _per_element(totals: Array, window: Window, extent: Sizes, counts_padding: bool, override: int | None) -> Array:
    divisors = cast(_divisors(window, extent, counts_padding, override), totals.dtype)
    if not is_float(totals.dtype):
        return lax.div(totals, jnp.broadcast_to(divisors, totals.shape))
    return divide(totals, np.ravel(divisors)[0] if np.ptp(divisors) == 0 else jnp.asarray(divisors))


def _avg_pool(rank: int, ctx: Context, x: Array, *args: Any) -> Array:
    window = Window.of(ctx.shape[-rank:], *args[:3])
    totals = _window_sums(ctx, window, widen(_to_channels_last(ctx, x, rank)))
    return _from_channels_last(ctx, _per_element(totals, window, x.shape[-rank:], *args[4:]))


def _avg_pool_backward(rank: int, ctx: Context, grad: Array, x: Array, *args: Any) -> Array:
    window = Window.of(grad.shape[-rank:], *args[:3])
    shares = _per_element(widen(_to_channels_last(ctx, grad, rank)), window, x.shape[-rank:], *args[4:])
    (spread,) = pull_back(functools.partial(_window_sums, ctx, window), shares, _to_channels_last(ctx, x, rank))
    return _from_channels_last(ctx, spread)


_RULES: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
}
for (_name, _rule), _rank in itertools.product(_RULES.items(), (2, 3)):
    lowers(getattr(aten, _name.format(_rank)).default)(functools.partial(_rule, _rank))
