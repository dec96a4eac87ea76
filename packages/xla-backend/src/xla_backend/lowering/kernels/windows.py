"""Sliding windows over channels-last arrays, which convolution and pooling share."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.graph.geometry import Sizes, per_dim
from xla_backend.lowering.barriers import barrier
from xla_backend.lowering.dtypes import cast
from xla_backend.lowering.target import Target


@dataclass(frozen=True)
class Window:
    """A sliding window over the dimensions between the batch and the channels. Each of its elements is a tap."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]
    """Before the first element. What is needed after the last follows from `positions`."""
    positions: tuple[int, ...]

    @classmethod
    def of(cls, positions: Sizes, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)) -> Self:
        """From an operator's arguments, in torch's order. Pooling without a stride steps by its size."""
        settings = (size, stride or size, dilation, padding, positions)
        return cls(*(per_dim(values, len(positions)) for values in settings))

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
        dims = zip(self.size, self.dilation, self.stride, strict=True)
        return tuple((k - 1) * gap // step + 1 for k, gap, step in dims)

    def margins(self, extent: Sizes) -> list[tuple[int, int]]:
        """The padding on each side, negative where the last window stops short of the end."""
        dims = zip(extent, self.size, self.stride, self.dilation, self.padding, self.positions, strict=True)
        return [(pad, (n - 1) * step + (k - 1) * gap + 1 - length - pad) for length, k, step, gap, pad, n in dims]

    def offsets(self) -> list[tuple[int, ...]]:
        """Where each tap lies in the window, in row-major order."""
        along = (range(0, k * gap, gap) for k, gap in zip(self.size, self.dilation, strict=True))
        return list(itertools.product(*along))

    def seen_from(self, offset: Sizes) -> list[slice]:
        """The elements of the padded dimensions that one tap passes over."""
        dims = zip(offset, self.positions, self.stride, strict=True)
        return [slice(first, first + (n - 1) * step + 1, step) for first, n, step in dims]

    def pad(self, x: Array, fill: Any) -> Array:
        widths = [(before, after, 0) for before, after in self.margins(x.shape[1:-1])]
        return lax.pad(x, cast(fill, x.dtype), [(0, 0, 0), *widths, (0, 0, 0)]) if any(map(any, widths)) else x

    def taps(self, x: Array, fill: Any = 0) -> Iterator[Array]:
        """For each tap, the element that it sees at every position."""
        padded = self.pad(x, fill)
        padded = barrier(padded) if self.area > 1 else padded  # Else each tap recomputes it.
        for start in self.offsets():
            stop = [seen.stop for seen in self.seen_from(start)]
            yield lax.slice(padded, (0, *start, 0), (x.shape[0], *stop, x.shape[-1]), (1, *self.stride, 1))

    def im2col(self, x: Array) -> Array:
        """Every window's elements: batch, positions, channels, then taps."""
        if not self.is_tiling:
            return jnp.stack(list(self.taps(x)), -1)
        rank, split = len(self.size), itertools.chain(*zip(self.positions, self.size, strict=True))
        tiles = self.pad(x, 0).reshape(x.shape[0], *split, x.shape[-1])
        return tiles.transpose(0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 1, 2))

    def im2col_by_taps(self, x: Array) -> Array:
        """Every window's elements, one row for each position: taps, then channels."""
        padded, channels = barrier(self.pad(x, 0)), x.shape[-1]
        # Neighbouring taps lie side by side, and are copied as one.
        joined = self.size[-1] if self.dilation[-1] == 1 else 1
        corners = _places(padded.shape[:-1])[:, *self.seen_from([0] * len(self.size))]
        steps = np.ravel_multi_index(tuple(np.transpose(self.offsets()[::joined])), padded.shape[1:-1])
        return _copy_runs(padded, (corners[..., None] + steps) * channels, joined * channels).reshape(corners.size, -1)

    def im2col_of_line(self, x: Array) -> Array:
        """`im2col` as rows, for one dimension without dilation. With channels first, the taps lie side by side."""
        lines = self.pad(x, 0).swapaxes(1, 2)
        starts = _places(lines.shape)[..., *self.seen_from([0])].swapaxes(1, 2)
        return _copy_runs(lines, starts, self.area).reshape(-1, x.shape[-1] * self.area)


def unrolls(target: Target, taps: int, most: int) -> bool:
    """Whether to take a slice for each tap. torch_xla's XLA would compile the slices' source once for each."""
    return target.on_cpu and taps <= most and not target.in_torch_xla


def _places(shape: tuple[int, ...]) -> Array:
    return lax.iota(np.int64, math.prod(shape)).reshape(shape)


def _copy_runs(x: Array, starts: Array, length: int) -> Array:
    """`length` elements from each flat position, in one gather."""
    flat, starts = barrier((x.reshape(-1), starts.reshape(-1, 1)))
    runs = lax.gather(flat, starts, lax.GatherDimensionNumbers((1,), (), (0,)), (length,), mode="promise_in_bounds")
    return barrier(runs)
