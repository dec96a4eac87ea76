"""The negative log likelihood, kept whole so that a bad target raises eager's own error."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, widen
from xla_backend.lowering.gathering import checked
from xla_backend.lowering.helpers import aten
from xla_backend.lowering.registry import lowers

_NONE, _MEAN, _SUM = range(3)


def _classes(ctx: Context, x: Array, target: Array, weight: Array | None, ignored: int) -> tuple[Array, Array, Any]:
    """Each target as an index beside `x`, whether it counts, and its weight."""
    axis = _class_axis(x)
    target = cast(target, np.dtype(np.int64)).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    counts = target != ignored
    target = checked(ctx, jnp.where(counts, target, 0), x.shape[axis])
    return target, counts, 1 if weight is None else widen(weight).at[target].get(mode="clip")


def _class_axis(x: Array) -> int:
    return min(1, x.ndim - 1)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(ctx: Context, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int) -> list[Any]:
    if not x.size:
        return [np.nan if reduction == _MEAN else 0, 0]
    target, counts, weights = _classes(ctx, x, target, weight, ignored)
    losses = jnp.where(counts, -weights * widen(jnp.take_along_axis(x, target, _class_axis(x), mode="clip")), 0)
    total = cast(jnp.sum(jnp.where(counts, weights, 0)), losses.dtype)
    if reduction == _NONE:
        return [losses, total if x.ndim == 1 else 0]
    return [jnp.sum(losses) / total if reduction == _MEAN else jnp.sum(losses), total]


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    ctx: Context, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int, total: Array
) -> Array:
    """A comparison fuses into the softmax's gradient, where torch's decomposition scatters into a tensor of zeros."""
    target, counts, weights = _classes(ctx, x, target, weight, ignored)
    grad = widen(grad.reshape(target.shape if grad.size > 1 else ()))
    slopes = -weights * (grad / widen(total) if reduction == _MEAN else grad)
    return jnp.where(counts & (lax.broadcasted_iota(np.int64, x.shape, _class_axis(x)) == target), slopes, 0)
