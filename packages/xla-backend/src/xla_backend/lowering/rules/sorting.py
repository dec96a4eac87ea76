"""Sorting and selecting by rank."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import is_float, widen
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.support import aten


def sort_order(x: Array, dim: int, descending: bool) -> Array:
    """The indices that sort `x` stably, with NaN as the largest value."""
    return jnp.argsort(x, dim, stable=True, descending=descending)


@lowers(aten.sort.default)
def _sort(ctx: Context, x: Array, dim: int, descending: bool) -> list[Array | int]:
    if not x.ndim or not x.size:
        return [x, 0]
    order = sort_order(x, dim, descending)
    return [jnp.take_along_axis(x, order, dim, mode="promise_in_bounds"), order]


lowers(aten.sort.stable)(lambda ctx, x, dim, descending: _sort(ctx, x, dim, descending))


@lowers(aten.topk.default)
def _topk(ctx: Context, x: Array, k: int, dim: int, largest: bool, _sorted: bool) -> list[Array | int]:
    if not x.ndim or not x.size:
        return [x, 0]
    if is_float(x.dtype):
        # XLA ranks a NaN by its sign bit, and torch puts every NaN on top.
        keys = jnp.where(jnp.isnan(x), np.nan, widen(x))
        order = jnp.moveaxis(lax.top_k(jnp.moveaxis(keys if largest else -keys, dim, -1), k)[1], -1, dim)
    else:
        order = lax.slice_in_dim(sort_order(x, dim, largest), 0, k, axis=dim % x.ndim)
    return [jnp.take_along_axis(x, order, dim, mode="promise_in_bounds"), order]
