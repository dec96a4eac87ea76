"""Sliding windows over channels-last arrays, which convolution and pooling share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from xla_backend.lowering.dtypes import cast


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Window:
    """A window's walk over the spatial dimensions, which lie between the batch and the channels."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    """Before the first element. What is needed after the last follows from `positions`."""
    positions: tuple[int, ...]

    @property
    def area(self) -> int:
        return math.prod(self.size)

    @property
    def is_tiling(self) -> bool:
        """Whether the windows lie side by side, as a vision transformer's patches do."""
        return self.size == self.stride and set(self.dilation) == {1}

    @property
    def overlap(self) -> tuple[int, ...]:
        """Along each dimension, the most windows that reach over one element."""
        return tuple(
            (k - 1) * gap // step + 1 for k, gap, step in zip(self.size, self.dilation, self.stride, strict=True)
        )

    def margins(self, extent: Sequence[int]) -> list[tuple[int, int]]:
        """The padding on each side, negative where the walk stops short of the end."""
        dims = zip(extent, self.size, self.stride, self.dilation, self.padding, self.positions, strict=True)
        return [(pad, (n - 1) * step + (k - 1) * gap + 1 - length - pad) for length, k, step, gap, pad, n in dims]

    def pad(self, x: Array, fill: Any) -> Array:
        widths = [(before, after, 0) for before, after in self.margins(x.shape[1:-1])]
        return lax.pad(x, cast(fill, x.dtype), [(0, 0, 0), *widths, (0, 0, 0)]) if any(map(any, widths)) else x

    def offsets(self) -> list[tuple[int, ...]]:
        """Where each tap lies in the window, in row-major order."""
        return list(
            itertools.product(*(range(0, k * gap, gap) for k, gap in zip(self.size, self.dilation, strict=True)))
        )

    def taps(self, x: Array, fill: Any = 0) -> Iterator[Array]:
        """For each tap, the element that it sees at every position."""
        padded = self.pad(x, fill)
        padded = lax.optimization_barrier(padded) if self.area > 1 else padded  # Else each tap recomputes it.
        for start in self.offsets():
            stop = [
                first + (n - 1) * step + 1 for first, n, step in zip(start, self.positions, self.stride, strict=True)
            ]
            yield lax.slice(padded, (0, *start, 0), (x.shape[0], *stop, x.shape[-1]), (1, *self.stride, 1))

    def patches(self, x: Array) -> Array:
        """Every window's elements: batch, positions, channels, then taps."""
        if not self.is_tiling:
            return jnp.stack(list(self.taps(x)), -1)
        rank, split = len(self.size), itertools.chain(*zip(self.positions, self.size, strict=True))
        tiles = self.pad(x, 0).reshape(x.shape[0], *split, x.shape[-1])
        return tiles.transpose(0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 1, 2))
