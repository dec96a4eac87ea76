"""A loop over tiles, which keeps a large intermediate small enough to stay in cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def largest_divisor(number: int, limit: int) -> int:
    return next(size for size in range(max(1, min(number, limit)), 0, -1) if number % size == 0)


def sum_over_tiles(
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Array | None],
    results: Sequence[Any],
    extent: Sequence[int],
    tile: Sequence[int],
) -> Sequence[Array]:
    """Call `function` on each tile of the leading dimensions, and assemble `results` (shapes and dtypes) from its own.

    Along a leading dimension of size 1, an operand is shared by all tiles, and a result is summed over them.
    """
    counts = [whole // part for whole, part in zip(extent, tile, strict=True)]
    if math.prod(counts) == 1:
        return function(*operands)

    def step(index: Array, totals: list[Array]) -> list[Array]:
        corner = [place * part for place, part in zip(jnp.unravel_index(index, counts), tile, strict=True)]

        def start(array: Array) -> list[Any]:
            return [corner[dim] if dim < len(tile) and size > 1 else 0 * index for dim, size in enumerate(array.shape)]

        def cut(array: Array) -> Array:
            sizes = [*map(min, array.shape, tile), *array.shape[len(tile) :]]
            return lax.dynamic_slice(array, start(array), sizes, allow_negative_indices=False)

        def place(total: Array, part: Array) -> Array:
            is_shared = any(size == 1 < count for size, count in zip(total.shape, counts, strict=False))
            part = cut(total) + part if is_shared else part
            return lax.dynamic_update_slice(total, part, start(total), allow_negative_indices=False)

        return list(map(place, totals, function(*(None if array is None else cut(array) for array in operands))))

    return lax.fori_loop(0, math.prod(counts), step, [jnp.zeros(kind.shape, kind.dtype) for kind in results])  # type: ignore[no-any-return]
