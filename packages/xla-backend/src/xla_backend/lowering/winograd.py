"""Winograd's convolution for 3x3 windows: a quarter of the multiplications in tiles of 4, under half in tiles of 2."""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from xla_backend.lowering.context import Context
from xla_backend.lowering.products import contract
from xla_backend.lowering.shortcuts import if_finite
from xla_backend.lowering.windows import Window

# Where the polynomials are evaluated, besides infinity. Points near 1 in size lose the least precision.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# With fewer of either, transforming the image or the weight costs more than the products save.
_MIN_CHANNELS = 64
_MIN_TILES = 48


def tile_size(x: Array, weight: Array, window: Window) -> int | None:
    """The best tile, or None where this method does not apply or does not pay."""
    if (window.size, window.stride, window.dilation) != ((3, 3), (1, 1), (1, 1)) or min(
        weight.shape[:2]
    ) < _MIN_CHANNELS:
        return None
    sizes = (size for size in (4, 2) if size <= min(window.positions))
    return next((size for size in sizes if x.shape[0] * math.prod(_tiles(window, size)) >= _MIN_TILES), None)


def winograd(ctx: Context, x: Array, weight: Array, window: Window, size: int, directly: Callable[[], Array]) -> Array:
    """Convolve a channels-last float32 array."""
    read, spread, gather = _transforms(size)
    span, (rows, columns), (outputs, channels) = size + 2, _tiles(window, size), weight.shape[:2]
    covering = Window(window.size, window.stride, window.dilation, window.padding, (rows * size, columns * size))
    x = lax.optimization_barrier(covering.pad(x, 0))

    def every_tile(array: Array, axis: int, offset: int, count: int) -> Array:
        return lax.slice_in_dim(array, offset, offset + size * (count - 1) + 1, size, axis)

    half = _mix(read, 0, (every_tile(x, 1, offset, rows) for offset in range(span)))
    tiles = _mix(read, 1, (every_tile(half, 3, offset, columns) for offset in range(span)))
    filters = contract(ctx, jnp.asarray(np.kron(spread, spread), x.dtype), weight.reshape(-1, 9), 1, 1)
    products = contract(
        ctx, tiles.reshape(span**2, -1, channels), filters.reshape(-1, outputs, channels), 2, 2, batch=1
    )
    products = lax.optimization_barrier(products).reshape(span, span, -1, rows, columns, outputs)
    half = _mix(gather, 4, (products[:, offset] for offset in range(span)))
    half = half.reshape(span, -1, rows, columns * size, outputs)
    y = _mix(gather, 2, (half[offset] for offset in range(span))).reshape(-1, rows * size, columns * size, outputs)
    y = y[:, : window.positions[0], : window.positions[1]]
    # The transforms would smear an infinity or a NaN over its whole tile.
    return if_finite(products, y, directly)


def _tiles(window: Window, size: int) -> list[int]:
    return [math.ceil(length / size) for length in window.positions]


def _mix(matrix: NDArray[np.float64], axis: int, terms: Iterable[Array]) -> Array:
    """Along a new axis, one weighted sum of the terms for each row of the matrix."""
    weighted = (
        jnp.expand_dims(term, axis) * column.astype(term.dtype).reshape(-1, *[1] * (term.ndim - axis))
        for term, column in zip(terms, matrix.T, strict=True)
    )
    return lax.optimization_barrier(functools.reduce(operator.add, weighted))  # type: ignore[no-any-return]


@functools.cache
def _transforms(size: int) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """For the image, the weight and the result: Toom-Cook's polynomial product, transposed."""

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS[size], terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(size + 2)).T, evaluation(3), evaluation(size).T
