"""Sliding windows over a tensor's last dimensions, which convolution and pooling share."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Walk(NamedTuple):
    """A window's walk along one dimension."""

    extent: int
    positions: int
    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        """From the first element that one tap sees to the last."""
        return (self.positions - 1) * self.stride + 1

    @property
    def offsets(self) -> range:
        return range(0, self.size * self.dilation, self.dilation)

    def seen_from(self, offset: int) -> slice:
        return slice(offset, offset + self.span, self.stride)


class Window:
    def __init__(self, extent: Sequence[int], positions: Sequence[int], *settings: Sequence[int] | int) -> None:
        """`settings` are the size, stride, padding and dilation. One value stands for every dimension."""
        listed = ([setting] if isinstance(setting, int) else setting for setting in settings)
        self.walks = list(map(Walk, extent, positions, *map(itertools.cycle, listed)))
        self.area = math.prod(walk.size for walk in self.walks)
        self.starts = list(itertools.product(*(walk.offsets for walk in self.walks)))

    def taps(self, x: Tensor, fill: float = 0) -> list[Tensor]:
        """For each tap, in row-major order, the element that it sees at every position."""
        margins = [(w.padding, max(w.offsets[-1] + w.span - w.extent - w.padding, 0)) for w in self.walks]
        padded = _pad(x, margins, fill)
        return [
            padded[..., *map(Walk.seen_from, self.walks, start)]  # type: ignore[index]
            for start in self.starts
        ]

    def spread(self, taps: Iterable[Tensor]) -> Tensor:
        """The transpose of `taps`: add each tap's values to the elements that it sees."""
        return functools.reduce(operator.add, map(self._placed, taps, self.starts))

    def _placed(self, tap: Tensor, start: Sequence[int]) -> Tensor:
        margins = []
        for dim, walk, offset in zip(itertools.count(tap.ndim - len(start)), self.walks, start):
            if walk.stride > 1:
                gaps = [(0, walk.stride - 1), *[(0, 0)] * (tap.ndim - dim - 1)]
                tap = _pad(tap.unsqueeze(dim + 1), gaps, 0).flatten(dim, dim + 1)
            margins.append((offset - walk.padding, walk.extent - tap.shape[dim] - offset + walk.padding))
        return _pad(tap, margins, 0)


def _pad(x: Tensor, margins: Sequence[tuple[int, int]], fill: float) -> Tensor:
    widths = [width for margin in reversed(margins) for width in margin]
    return F.pad(x, widths, value=fill) if any(widths) else x
