"""Reductions, scans and softmax."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.graph.geometry import Dims
from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import divide
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, is_complex, is_float, is_inexact, opmath, widen
from xla_backend.lowering.helpers import aten, axes_of, count_along, extreme, first_along, prims, refuse_complex
from xla_backend.lowering.kernels.elementary import exp_of_shifted
from xla_backend.lowering.kernels.products import reduce_over, sum_over
from xla_backend.lowering.registry import lowers

_FLOAT32_INTEGERS = 2**24


def _accumulated(ctx: Context, x: Array) -> Array:
    """Eager casts to the result's dtype first, then accumulates half precision in float32."""
    return ctx.map(lambda x: widen(cast(x, ctx.dtype)), x)  # type: ignore[no-any-return]


@lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum.default)
def _sum(ctx: Context, x: Array, dims: Dims = None, *_: bool) -> Array:
    x = _accumulated(ctx, x)
    return sum_over(ctx, x, axes_of(x, dims))


@lowers(aten.mean.default, aten.mean.dim)
def _mean(ctx: Context, x: Array, dims: Dims = None, *_: bool) -> Array:
    total = _sum(ctx, x, dims)
    return ctx.seal(divide(total, cast(count_along(x, axes_of(x, dims)), total.dtype)))


@lowers(aten.prod.default, aten.prod.dim_int, prims.prod.default)
def _prod(ctx: Context, x: Array, dims: Dims = None, *_: bool) -> Array:
    x = _accumulated(ctx, x)
    return ctx.seal(jnp.prod(x, axes_of(x, dims), dtype=x.dtype))


def _extreme(reduce: Callable[..., Array], ctx: Context, x: Array, dims: Dims = None, *_: bool) -> Array:
    return extreme(reduce, x, axes_of(x, dims))


def _position(name: str, ctx: Context, x: Array, dim: int | None, *_: bool) -> Array:
    x, dim = (x.reshape(-1), 0) if dim is None or not x.ndim else (x, dim % x.ndim)
    if (
        not ctx.on_cpu
        or not is_float(x.dtype)
        or not tuning.MIN_TWO_PASS_ARGMAX_LENGTH <= x.shape[dim] <= _FLOAT32_INTEGERS
    ):
        return getattr(jnp, f"arg{name}")(x, dim)  # type: ignore[no-any-return]
    # Two plain reductions of floats vectorise, and one over pairs does not. A NaN wins, so its place ranks lower still.
    x, length = widen(x), x.shape[dim]
    places = lax.broadcasted_iota(np.float32, x.shape, dim)
    is_best = x == getattr(jnp, name)(x, dim, keepdims=True)
    first = jnp.min(jnp.where(x != x, places - length, jnp.where(is_best, places, length)), dim)
    return jnp.where(first < 0, first + length, first)


def _extreme_and_position(name: str, ctx: Context, x: Array, dim: int, _keepdim: bool) -> list[Array | None]:
    value = _extreme(getattr(jnp, name), ctx, x, dim)
    return [value, _position(name, ctx, x, dim) if ctx.wants(1) else None]


for _name in ("max", "min"):
    _packet = getattr(aten, _name)
    lowers(_packet.default, getattr(aten, f"a{_name}").default)(functools.partial(_extreme, getattr(jnp, _name)))
    lowers(getattr(aten, f"arg{_name}").default)(functools.partial(_position, _name))
    lowers(_packet.dim)(functools.partial(_extreme_and_position, _name))


def _truth(reduce: Callable[..., Array], ctx: Context, x: Array, dims: Dims = None, *_: bool) -> Array:
    # Unlike other reductions, these take an empty list to mean no dimension.
    return reduce(cast(x, np.dtype(np.bool_)), () if dims == [] else axes_of(x, dims))


lowers(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, jnp.any))
lowers(aten._is_any_true.default)(functools.partial(_truth, jnp.any))
lowers(aten._is_all_true.default, aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, jnp.all))


@lowers(aten.var_mean.correction)
def _var_mean(ctx: Context, x: Array, dims: Dims, correction: float | None) -> list[Array]:
    # Eager's CPU kernel accumulates in double precision, where the squares of large values still fit.
    wide = np.promote_types(opmath(x.dtype), np.float64 if ctx.target.platform == "cpu" else np.float32)
    x, axes = ctx.map(lambda x: cast(x, wide), x), axes_of(x, dims)
    pivot = first_along(x, axes)
    mean = pivot + ctx.seal(jnp.mean(ctx.map(jnp.subtract, x, pivot), axes, keepdims=True))
    centred = ctx.map(jnp.subtract, x, mean)
    squares = ctx.map(lambda x: lax.real(x * lax.conj(x)) if is_complex(wide) else lax.square(x), centred)
    freedom = max(0.0, count_along(x, axes) - (1 if correction is None else correction))
    total = jnp.sum(squares, axes)
    return [ctx.seal(divide(total, cast(freedom, total.dtype))), mean]


@lowers(aten.std_mean.correction)
def _std_mean(ctx: Context, x: Array, dims: Dims, correction: float | None) -> list[Array]:
    variance, mean = _var_mean(ctx, x, dims, correction)
    return [ctx.seal(lax.sqrt(variance)), mean]


lowers(aten.var.correction, prims.var.default)(lambda ctx, x, dims, correction: _var_mean(ctx, x, dims, correction)[0])
lowers(aten.std.correction)(lambda ctx, x, dims, correction: _std_mean(ctx, x, dims, correction)[0])


def _scan(scan: Callable[..., Array], ctx: Context, x: Array, dim: int) -> Array:
    x = _accumulated(ctx, x)
    return ctx.seal(scan(x, dim, dtype=x.dtype)) if x.ndim else x


def _running(scan: Callable[..., Array], combine: Any, ctx: Context, x: Array, dim: int) -> Array:
    """XLA's own scan sums every window afresh. A plain loop is quicker, unless it must take many lines one by one."""

    def along(x: Array, axis: int) -> Array:
        lines = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
        if lines.shape[1] < tuning.MIN_LOOPED_SCAN_LENGTH or (
            len(lines) > 1 and lines.shape[2] < tuning.MIN_LOOPED_SCAN_WIDTH
        ):
            return ctx.seal(scan(x, axis, dtype=x.dtype))
        # As in eager, the running value has double precision.
        wide = np.promote_types(x.dtype, np.float64) if is_inexact(x.dtype) else x.dtype
        start = jnp.full(lines.shape[2], combine.identity, wide)

        def step(total: Array, row: Array) -> tuple[Array, Array]:
            total = combine(total, cast(row, wide))
            return total, cast(total, x.dtype)

        return lax.map(lambda line: lax.scan(step, start, line)[1], lines).reshape(x.shape)  # type: ignore[no-any-return]

    return ctx.layouts.along(along, _accumulated(ctx, x), dim) if ctx.on_cpu and x.ndim else _scan(scan, ctx, x, dim)


lowers(aten.cumsum.default)(functools.partial(_running, jnp.cumsum, jnp.add))
lowers(aten.cumprod.default)(functools.partial(_running, jnp.cumprod, jnp.multiply))
lowers(aten.logcumsumexp.default, aten._logcumsumexp.default, refuse=refuse_complex)(
    functools.partial(_scan, lambda x, dim, dtype: lax.cumlogsumexp(x, dim % x.ndim))
)


def _running_extreme(scan: Callable[..., Array], ctx: Context, x: Array, dim: int) -> list[Any]:
    """The last of equal values wins, and after a NaN only another NaN does."""
    if not x.ndim:
        return [x, 0]
    dim, keys = dim % x.ndim, cast(x, np.dtype(np.uint8)) if x.dtype == np.bool_ else widen(x)
    steps = lax.broadcasted_iota(np.int64, x.shape, dim)
    last_nan = lax.cummax(jnp.where(keys != keys, steps, -1), dim)
    positions = jnp.where(last_nan < 0, lax.cummax(jnp.where(keys == scan(keys, dim), steps, 0), dim), last_nan)
    return [jnp.take_along_axis(x, positions, dim, mode="promise_in_bounds"), positions]


lowers(aten.cummax.default)(functools.partial(_running_extreme, lax.cummax))
lowers(aten.cummin.default)(functools.partial(_running_extreme, lax.cummin))


def _shifted(ctx: Context, x: Array, axes: tuple[int, ...]) -> Array:
    # A NaN that `max` drops still reaches the whole row, through the sum.
    return x - reduce_over(ctx, jnp.max, x, axes)


@lowers(aten._softmax.default)
def _softmax(ctx: Context, x: Array, dim: int, *_: Any) -> Array:
    axes = axes_of(x, dim)
    weights = exp_of_shifted(_shifted(ctx, widen(x), axes))
    return ctx.seal(weights * (1 / reduce_over(ctx, jnp.sum, weights, axes)))


@lowers(aten._safe_softmax.default)
def _safe_softmax(ctx: Context, x: Array, dim: int, _dtype: Any) -> Array:
    x = cast(x, ctx.dtype)
    return jnp.where(jnp.all(x == -np.inf, axes_of(x, dim), keepdims=True), 0, _softmax(ctx, x, dim))


@lowers(aten._log_softmax.default)
def _log_softmax(ctx: Context, x: Array, dim: int, _half_to_float: bool) -> Array:
    axes = axes_of(x, dim)
    shifted = _shifted(ctx, widen(x), axes)
    return shifted - lax.log(reduce_over(ctx, jnp.sum, lax.exp(shifted), axes))
