"""Distances between every pair of rows, and their gradients."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, widen
from xla_backend.lowering.helpers import aten, extreme
from xla_backend.lowering.registry import lowers


def _differences(first: Array, second: Array) -> Array:
    return widen(first)[..., :, None, :] - widen(second)[..., None, :, :]


def _power(x: Array, exponent: float) -> Array:
    return lax.integer_pow(x, int(exponent)) if exponent in range(4) else x**exponent


@lowers(aten._cdist_forward.default)
def _cdist(ctx: Context, first: Array, second: Array, p: float, *_: Any) -> Any:
    gaps = abs(_differences(first, second))
    if not gaps.size:
        return 0
    if p == 0:
        return jnp.sum(jnp.minimum(jnp.ceil(gaps), 1), -1)
    if p == math.inf:
        return extreme(jnp.max, gaps, (gaps.ndim - 1,))
    total = jnp.sum(_power(gaps, p), -1)
    return lax.sqrt(total) if p == 2 else _power(total, 1 / p)


@lowers(aten._cdist_backward.default)
def _cdist_backward(ctx: Context, grad: Array, first: Array, second: Array, p: float, distances: Array) -> Any:
    differences, distances = _differences(first, second), widen(distances)[..., None]
    if p == 0 or not differences.size:
        return 0
    if p == math.inf:
        slopes = cast(abs(differences) == distances, differences.dtype)
    else:
        slopes = jnp.where(differences == 0, 0, _power(abs(differences) / distances, p - 1))
    return jnp.sum(widen(grad)[..., None] * jnp.sign(differences) * slopes, -2)


def _pair_numbers(rows: int) -> Array:
    """For each two rows, where `pdist` lists their distance."""
    row, column = (lax.broadcasted_iota(np.int64, (rows, rows), dim) for dim in (0, 1))
    low, high = jnp.minimum(row, column), jnp.maximum(row, column)
    return jnp.where(row == column, rows * rows, low * rows - low * (low + 3) // 2 + high - 1)


@lowers(aten._pdist_forward.default)
def _pdist(ctx: Context, x: Array, p: float) -> Array:
    return jnp.zeros(ctx.shape, widen(x).dtype).at[_pair_numbers(len(x))].set(_cdist(ctx, x, x, p), mode="drop")


@lowers(aten._pdist_backward.default)
def _pdist_backward(ctx: Context, grad: Array, x: Array, p: float, distances: Array) -> Any:
    if not grad.size:
        return 0
    grad, distances = (listed.at[_pair_numbers(len(x))].get(mode="fill", fill_value=0) for listed in (grad, distances))
    return _cdist_backward(ctx, grad, x, x, p, distances)
