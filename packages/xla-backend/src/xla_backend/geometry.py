"""Arithmetic on dimensions and sliding windows, which needs no array library and so serves every runtime."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

Dims: TypeAlias = int | Sequence[int] | None
Sizes: TypeAlias = Sequence[int]


def listed_dims(rank: int, dims: Dims) -> tuple[int, ...]:
    """torch's `dim` argument, counted from the start and sorted. None or an empty list means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return tuple(sorted(dim % rank for dim in listed)) if rank else ()


def per_dim(values: int | Sizes, rank: int) -> tuple[int, ...]:
    """A stride or padding argument, where one value stands for every dimension."""
    listed = [values] if isinstance(values, int) else list(values)
    return tuple(listed * rank if len(listed) == 1 else listed)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Walk:
    """A window's walk over some spatial dimensions. Each element of the window is a tap."""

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
        """The padding on each side, negative where the walk stops short of the end."""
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
