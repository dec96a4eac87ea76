"""Layer, group and batch normalisation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from xla_backend.lowering.barriers import barrier
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, widen
from xla_backend.lowering.helpers import aten, count_along, first_along
from xla_backend.lowering.kernels.products import sum_over
from xla_backend.lowering.registry import lowers


def _mean_over(ctx: Context, axes: Sequence[int]) -> Callable[[Array], Array]:
    return lambda x: sum_over(ctx, x, axes) / count_along(x, axes)


def _moments(ctx: Context, x: Array, pivot: Array, average: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The mean and the biased variance, in two passes so that a large mean costs no precision."""
    x, pivot = ctx.map(widen, x), widen(pivot)
    mean = pivot + ctx.seal(average(ctx.map(jnp.subtract, x, pivot)))
    return mean, average(ctx.map(lambda x, mean: lax.square(x - mean), x, mean))


def _moments_over(ctx: Context, x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    return _moments(ctx, x, first_along(x, axes), _mean_over(ctx, axes))


def _normalize(ctx: Context, x: Array, mean: Array, scale: Array, weight: Array | None, bias: Array | None) -> Any:
    def apply(x: Array, mean: Array, scale: Array, weight: Array | None, bias: Array | None) -> Array:
        y = (widen(x) - mean) * scale
        y = y if weight is None else y * cast(weight, y.dtype)
        return cast(ctx.seal(y) if bias is None else y + cast(bias, y.dtype), x.dtype)

    return ctx.map(apply, x, mean, scale, weight, bias)


@lowers(aten.native_layer_norm.default)
def _layer_norm(
    ctx: Context, x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    x = ctx.kernel_boundary(x)
    mean, variance = _moments_over(ctx, x, tuple(range(x.ndim - len(shape), x.ndim)))
    scale = lax.rsqrt(variance + eps)
    return [_normalize(ctx, x, mean, scale, weight, bias), mean, scale]


@lowers(aten.native_group_norm.default)
def _group_norm(
    ctx: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Array]:
    planes = ctx.layouts.reshape(ctx.kernel_boundary(x), (batch, channels, area))

    def group_mean(values: Array) -> Array:
        """For each channel. A group is often too narrow for a vector, so the large sums leave channels apart."""
        means = jnp.mean(barrier(jnp.mean(values, 2)).reshape(batch, groups, -1), 2)
        return barrier(jnp.repeat(means, channels // groups, 1))[..., None]

    pivot = jnp.repeat(first_along(planes, [2])[:, :: channels // groups], channels // groups, 1)
    mean, variance = _moments(ctx, planes, barrier(pivot), group_mean)
    scale = lax.rsqrt(variance + eps)
    y = _normalize(ctx, planes, mean, scale, _per_channel(weight, planes), _per_channel(bias, planes))
    return [ctx.layouts.reshape(y, x.shape), *(each[:, :: channels // groups] for each in (mean, scale))]


def _per_channel(values: Any, x: Array) -> Any:
    return None if values is None else widen(values).reshape(1, values.size, *[1] * (x.ndim - 2))


def _other_axes(x: Array) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


@lowers(aten._native_batch_norm_legit_functional.default)
def _batch_norm(
    ctx: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    if training:
        x = ctx.kernel_boundary(x)
        mean, variance = _moments_over(ctx, x, _other_axes(x))
    else:
        mean, variance = _per_channel(running_mean, x), _per_channel(running_var, x)
    scale = lax.rsqrt(variance + eps)
    y = _normalize(ctx, x, mean, scale, _per_channel(weight, x), _per_channel(bias, x))
    if training and running_mean is not None:
        count = count_along(x, _other_axes(x))
        running_mean = (1 - momentum) * widen(running_mean) + momentum * mean.reshape(-1)
        running_var = (1 - momentum) * widen(running_var) + momentum * variance.reshape(-1) * count / (count - 1)
    return [y, mean, scale, running_mean, running_var]


@lowers(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_inference(ctx: Context, *args: Any) -> list[Any]:
    *tensors, momentum, eps = args
    return _batch_norm(ctx, *tensors, False, momentum, eps)[:3]  # type: ignore[call-arg]


@lowers(aten._native_batch_norm_legit.no_stats)
def _batch_norm_untracked(ctx: Context, x: Array, weight: Array | None, bias: Array | None, *args: Any) -> list[Any]:
    return _batch_norm(ctx, x, weight, bias, None, None, *args)[:3]


@lowers(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Any,
    running_var: Any,
    saved_mean: Any,
    saved_scale: Any,
    training: bool,
    eps: float,
    _wanted: Sequence[bool],
) -> list[Array]:
    mean = _per_channel(saved_mean if training else running_mean, x)
    scale = _per_channel(saved_scale if training else lax.rsqrt(widen(running_var) + eps), x)
    axes, grad = _other_axes(x), ctx.map(widen, ctx.kernel_boundary(grad))
    normalized = ctx.map(lambda x, mean, scale: (widen(x) - mean) * scale, x, mean, scale)
    grad_bias = jnp.sum(grad, axes, keepdims=True)
    grad_weight = jnp.sum(ctx.map(lax.mul, grad, normalized), axes, keepdims=True)
    if training:
        share = 1 / count_along(x, axes)
        grad = ctx.map(lambda g, n, b, w: g - b - n * w, grad, normalized, grad_bias * share, grad_weight * share)
    gain = scale if weight is None else scale * _per_channel(weight, x)
    return [ctx.map(lambda grad, gain: ctx.seal(grad * gain), grad, gain), grad_weight, grad_bias]
