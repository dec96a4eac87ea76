"""Running sums, products and extremes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import row_major_barrier
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, is_inexact, widen
from xla_backend.lowering.helpers import (
    accumulated,
    aten,
    refuse_complex,
)
from xla_backend.lowering.registry import lowers


def _scan(scan: Callable[..., Array], ctx: Context, x: Array, dim: int) -> Array:
    x = accumulated(ctx, x)
    return ctx.seal(scan(x, dim, dtype=x.dtype)) if x.ndim else x


def _running(scan: Callable[..., Array], combine: Any, ctx: Context, x: Array, dim: int) -> Array:
    """XLA's own scan sums every window afresh. A plain loop is quicker, if it takes all narrow lines side by side."""

    def along(x: Array, axis: int) -> Array:
        if x.shape[axis] < tuning.MIN_LOOPED_SCAN_LENGTH:
            return ctx.seal(scan(x, axis, dtype=x.dtype))
        lines = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
        if len(lines) > 1 and lines.shape[2] < tuning.MIN_LOOPED_SCAN_WIDTH:
            by_step = along(row_major_barrier(ctx.layouts.move(lines, (1, 2, 0))), 0)
            return ctx.layouts.reshape(ctx.layouts.restore(by_step, (1, 2, 0)), x.shape)
        # As in eager, the running value has double precision.
        wide = np.promote_types(x.dtype, np.float64) if is_inexact(x.dtype) else x.dtype
        start = jnp.full(lines.shape[2], combine.identity, wide)

        def step(total: Array, row: Array) -> tuple[Array, Array]:
            total = combine(total, cast(row, wide))
            return total, cast(total, x.dtype)

        return lax.map(lambda line: lax.scan(step, start, line)[1], lines).reshape(x.shape)  # type: ignore[no-any-return]

    return ctx.layouts.along(along, accumulated(ctx, x), dim) if ctx.on_cpu and x.ndim else _scan(scan, ctx, x, dim)


lowers(aten.cumsum.default)(functools.partial(_running, jnp.cumsum, jnp.add))
lowers(aten.cumprod.default)(functools.partial(_running, jnp.cumprod, jnp.multiply))
lowers(aten.logcumsumexp.default, aten._logcumsumexp.default, refuse=refuse_complex)(
    functools.partial(_scan, lambda x, dim, dtype: lax.cumlogsumexp(x, dim % x.ndim))
)


def _running_extreme(scan: Callable[..., Array], ctx: Context, x: Array, dim: int) -> list[Any]:
    """The last of equal values wins, and after a NaN only another NaN does."""
    if not x.ndim:
        return [x, 0]
    if ctx.on_cpu and x.size:
        return _extremes_by_loop(ctx, scan is lax.cummax, x, dim % x.ndim)
    dim, keys = dim % x.ndim, cast(x, np.dtype(np.uint8)) if x.dtype == np.bool_ else widen(x)
    steps = lax.broadcasted_iota(np.int64, x.shape, dim)
    last_nan = lax.cummax(jnp.where(keys != keys, steps, -1), dim)
    positions = jnp.where(last_nan < 0, lax.cummax(jnp.where(keys == scan(keys, dim), steps, 0), dim), last_nan)
    return [jnp.take_along_axis(x, positions, dim, mode="promise_in_bounds"), positions]


def _extremes_by_loop(ctx: Context, is_max: bool, x: Array, dim: int) -> list[Any]:
    def step(best: tuple[Array, Array], entry: tuple[Array, Array]) -> tuple[Any, Any]:
        value, position = entry
        wins = (value != value) | (value >= best[0] if is_max else value <= best[0])
        best = jnp.where(wins, value, best[0]), jnp.where(wins, position, best[1])
        return best, best

    def along(line: Array) -> tuple[Array, Array]:
        return lax.scan(step, (line[0], jnp.zeros(line.shape[1], np.int64)), (line, lax.iota(np.int64, len(line))))[1]  # type: ignore[no-any-return]

    lines = widen(x).reshape(math.prod(x.shape[:dim]), x.shape[dim], -1)
    return [each.reshape(x.shape) for each in lax.map(along, lines)]


lowers(aten.cummax.default)(functools.partial(_running_extreme, lax.cummax))
lowers(aten.cummin.default)(functools.partial(_running_extreme, lax.cummin))
