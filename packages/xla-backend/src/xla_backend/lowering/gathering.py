"""Checked indices, and gathering along one dimension."""

import math

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import fx

from xla_backend._compat._torch import tree_leaves
from xla_backend.graph.nodes import arguments, packet_of, packets_named, value_of
from xla_backend.lowering.barriers import barrier
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast

aten = torch.ops.aten

# For any other operator, eager raises a RuntimeError.
_RAISE_INDEX_ERROR = packets_named(
    "embedding embedding_renorm index index_copy index_fill index_put nll_loss2d_backward nll_loss2d_forward "
    "nll_loss_backward nll_loss_forward put take"
)
_INDEX_ARGUMENTS = ("index", "indices", "sorter", "target")


def checked(ctx: Context, index: Array, size: int, *, wraps: bool = False) -> Array:
    """The index as int64. XLA clamps or drops one that is out of range, so the call is made to fail."""
    index, valid = cast(index, np.dtype(np.int64)), range(-size if wraps else 0, size)
    given = arguments(ctx.node)
    sources = tree_leaves([given.get(name) for name in _INDEX_ARGUMENTS])
    problem = f"index out of range for a dimension of size {size}"
    is_inside = (index >= valid.start) & (index < size)
    ctx.check(is_inside, _index_error(ctx), problem, depends_on=sources, valid=valid, is_catchable="sorter" in given)
    return index


def _index_error(ctx: Context) -> type[Exception]:
    if packet_of(ctx.node) in (aten.index_select, aten.index_add, aten.index_reduce):
        return _error_along_dimension(ctx)
    return IndexError if packet_of(ctx.node) in _RAISE_INDEX_ERROR else RuntimeError


def _error_along_dimension(ctx: Context) -> type[Exception]:
    """Eager's kernels for these differ, by the dimension that is indexed."""
    given = arguments(ctx.node)
    dim, rank = given["dim"], max(given["self"].meta["val"].ndim, 1)
    if packet_of(ctx.node) is aten.index_select:
        return RuntimeError if dim % rank == 1 else IndexError
    is_scatter = packet_of(ctx.node) is aten.index_add and rank > 1 and dim % rank in (0, rank - 1)
    return RuntimeError if is_scatter else IndexError


def unexpanded(x: Array, dim: int, index: Array, node: fx.Node) -> Array | None:
    """The one line of an index that is expanded over all other dimensions, and so picks whole slices."""
    strides = value_of(node).stride()
    others = [each for each in range(len(strides)) if each != dim % x.ndim]
    if not others or any(
        index.shape[each] != x.shape[each] or (strides[each] and x.shape[each] > 1) for each in others
    ):
        return None
    return index[*(0 if each in others else slice(None) for each in range(x.ndim))] if index.size else None


def take_slices(ctx: Context, x: Array, dim: int, index: Array) -> Array:
    """For an index of one dimension. XLA gathers whole rows quickly, and transposes to gather anything else."""

    def by_rows(x: Array, axis: int) -> Array:
        outer, length = math.prod(x.shape[:axis]), x.shape[axis]
        rows = jnp.arange(outer)[:, None] * length + jnp.clip(index, 0, length - 1)
        # Else the fused loop would work out the row number, and the row itself, again for each element.
        rows = barrier(rows.reshape(-1)) if axis < x.ndim - 1 else rows.reshape(-1)
        source = barrier(x.reshape(outer * length, -1))
        taken: Array = source.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return taken.reshape(*x.shape[:axis], index.size, *x.shape[axis + 1 :])

    return ctx.layouts.along(by_rows, x, dim) if ctx.on_cpu else jnp.take(x, index, dim, mode="clip")
