"""Sliding windows over a tensor's last dimensions, which convolution and pooling share."""

import functools
import operator
from collections.abc import Iterable, Sequence

import torch.nn.functional as F
from torch import Tensor

from xla_backend.geometry import Sizes, Walk


class Window(Walk):
    def extent(self, x: Tensor) -> Sizes:
        return x.shape[-len(self.size) :]

    def taps(self, x: Tensor, fill: float = 0) -> list[Tensor]:
        """For each tap, in row-major order, the element that it sees at every position."""
        padded = _pad(x, [(before, max(after, 0)) for before, after in self.margins(self.extent(x))], fill)
        return [padded[..., *self.seen_from(start)] for start in self.offsets()]  # type: ignore[index]

    def spread(self, taps: Iterable[Tensor], x: Tensor) -> Tensor:
        """The transpose of `taps(x)`: add each tap's values to the elements that it sees."""
        place = functools.partial(self._placed, self.extent(x))
        return functools.reduce(operator.add, map(place, taps, self.offsets()))

    def _placed(self, extent: Sizes, tap: Tensor, start: Sizes) -> Tensor:
        margins, dims = [], zip(extent, self.stride, self.padding, start, strict=True)
        for dim, (length, step, pad, offset) in enumerate(dims, tap.ndim - len(start)):
            if step > 1:
                gaps = [(0, step - 1), *[(0, 0)] * (tap.ndim - dim - 1)]
                tap = _pad(tap.unsqueeze(dim + 1), gaps, 0).flatten(dim, dim + 1)
            margins.append((offset - pad, length - tap.shape[dim] - offset + pad))
        return _pad(tap, margins, 0)


def _pad(x: Tensor, margins: Sequence[tuple[int, int]], fill: float) -> Tensor:
    widths = [width for margin in reversed(margins) for width in margin]
    return F.pad(x, widths, value=fill) if any(widths) else x
