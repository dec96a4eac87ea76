"""Remembers which arrays are only transposes of others.

XLA does not carry a transpose across elementwise operators, so a network of convolutions would go to channels-last
and back at every layer. Rules see logical arrays; those that care ask here for the order in memory.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from xla_backend.graph.geometry import inverse
from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import barrier
from xla_backend.lowering.target import Target

type Order = tuple[int, ...]


class Layouts:
    def __init__(self, target: Target) -> None:
        self._is_tuned = target.on_cpu
        self._moves_in_tiles = target.on_cpu and not target.in_torch_xla
        self._flattened: dict[int, tuple[Array, Array]] = {}
        self._origins: dict[int, tuple[Array, Array, Order]] = {}

    def _origin(self, array: Array) -> tuple[Array, Order]:
        _, base, dims = self._origins.get(id(array)) or (array, array, tuple(range(array.ndim)))
        return base, dims

    def order(self, array: Array) -> Order:
        """The array's dimensions as they lie in memory, outermost first."""
        return inverse(self._origin(array)[1])

    def permute(self, array: Array, dims: Sequence[int]) -> Array:
        base, earlier = self._origin(array)
        combined = tuple(earlier[dim] for dim in dims)
        if combined == tuple(range(base.ndim)):
            return base
        result = lax.transpose(base, combined)
        # Holding the result keeps its id from being used again.
        self._origins[id(result)] = (result, base, combined)
        return result

    def move(self, array: Array, dims: Sequence[int]) -> Array:
        """`permute`, for a reader that needs the result in that order in memory.

        XLA transposes a tile at a time only in a kernel that does nothing else, and is then several times as fast.
        """
        result = self.permute(array, dims)
        if not self._moves_in_tiles or array.size < tuning.MIN_TILED_TRANSPOSE_SIZE:
            return result
        base, combined = self._origin(result)
        start, stop = _innermost_run(base.shape, combined)
        sides = math.prod(base.shape[start:stop]), math.prod(base.shape[stop:])
        if min(sides) < tuning.TRANSPOSE_TILE:
            return result
        swapped = barrier(base.reshape(-1, *sides)).swapaxes(1, 2)
        swapped = barrier(with_layout_constraint(swapped, Layout((0, 1, 2))))
        order = (*range(start), *range(stop, base.ndim), *range(start, stop))
        return self.permute(self.restore(swapped.reshape([base.shape[dim] for dim in order]), order), combined)

    def restore(self, array: Array, order: Sequence[int]) -> Array:
        """Undo `permute(array, order)`."""
        return self.permute(array, inverse(order))

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        """Reshape, moving nothing in memory if the dimensions that merge are neighbours there."""
        order = self.order(array)
        position = {dim: index for index, dim in enumerate(dim for dim in order if array.shape[dim] != 1)}
        if list(position) == sorted(position) or not array.size:
            return lax.reshape(array, shape)
        groups = _reshape_groups(array.shape, shape)
        if any(position[b] != position[a] + 1 for old, _ in groups for a, b in itertools.pairwise(old)):
            return lax.reshape(array, shape)
        new_order = [dim for dim, size in enumerate(shape) if size == 1]
        new_order += [dim for _, new in sorted(groups, key=lambda group: position[group[0][0]]) for dim in new]
        return self.restore(lax.reshape(self.permute(array, order), [shape[dim] for dim in new_order]), new_order)

    def along(self, function: Callable[..., Array], array: Array, dim: int) -> Array:
        """Apply `function(array, axis)`, which keeps the rank, in the array's memory order."""
        order = self.order(array)
        return self.restore(function(self.permute(array, order), order.index(dim % array.ndim)), order)

    def map(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply an elementwise function to broadcastable operands, in the memory order of the largest."""
        arrays = [operand for operand in operands if isinstance(operand, Array) and operand.ndim]
        rank = max((array.ndim for array in arrays), default=0)
        identity = tuple(range(rank))
        orders = [(array.size, self.order(array)) for array in arrays if array.ndim == rank]
        order = max(orders, key=lambda entry: (entry[0], entry[1] != identity), default=(0, identity))[1]

        def align(operand: Any) -> Any:
            if not isinstance(operand, Array) or not operand.ndim:
                return operand
            if operand.ndim < rank:
                operand = lax.expand_dims(operand, range(rank - operand.ndim))
            return self.permute(operand, order) if order != identity else operand

        result = self._vectorised(function, list(map(align, operands)))
        return self.restore(result, order) if order != identity and np.ndim(result) == rank else result

    def _vectorised(self, function: Callable[..., Any], operands: list[Any]) -> Any:
        """XLA vectorises only the last dimension, so a large array with a short one, like a 3x3 weight, goes flat."""
        shapes = {operand.shape for operand in operands if isinstance(operand, Array) and operand.ndim}
        shape = shapes.pop() if self._is_tuned and len(shapes) == 1 else ()
        if (
            math.prod(shape) < tuning.MIN_FLATTENED_SIZE
            or next(size for size in reversed(shape) if size > 1) >= tuning.VECTOR_LANES
        ):
            return function(*operands)
        flat = function(*(self._flat(operand) if np.ndim(operand) else operand for operand in operands))
        if np.ndim(flat) == 0:
            return flat
        result = barrier(flat).reshape(shape)
        self._flattened[id(result)] = (result, flat)
        return result

    def _flat(self, array: Array) -> Array:
        if id(array) not in self._flattened:
            self._flattened[id(array)] = (array, barrier(array.reshape(-1)))
        return self._flattened[id(array)][1]


def _innermost_run(shape: Sequence[int], dims: Sequence[int]) -> tuple[int, int]:
    """The range of neighbouring dimensions that `dims` ends with, whatever it does with those of size 1."""
    *others, last = (dim for dim in dims if shape[dim] > 1)
    first = last
    while others and others[-1] < first and math.prod(shape[others[-1] + 1 : first]) == 1:
        first = others.pop()
    return first, last + 1


def _reshape_groups(old_shape: Sequence[int], new_shape: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The runs of old and of new dimensions that hold the same elements, leaving out those of size 1."""
    old, new = (iter([dim for dim, size in enumerate(shape) if size != 1]) for shape in (old_shape, new_shape))
    groups = []
    for first in old:
        old_run, new_run, old_size, new_size = [first], list[int](), old_shape[first], 1
        while old_size != new_size:
            if new_size < old_size:
                new_run.append(next(new))
                new_size *= new_shape[new_run[-1]]
            else:
                old_run.append(next(old))
                old_size *= old_shape[old_run[-1]]
        groups.append((old_run, new_run))
    return groups
