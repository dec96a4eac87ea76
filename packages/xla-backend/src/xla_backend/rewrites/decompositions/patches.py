"""`F.unfold` as one slice for each tap. torch's own decomposition gathers single elements."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_TAPS = 49

type Pair = Sequence[int]


def _positions(extent: Pair, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> list[int] | None:
    """None for the calls that are left to torch's decomposition, which also says what is wrong with a bad one."""
    settings = (extent, kernel, dilation, padding, stride)
    if not all(len(pair) == 2 and all(isinstance(each, int) for each in pair) for pair in settings):
        return None
    if min(*kernel, *dilation, *stride) < 1 or min(padding) < 0 or kernel[0] * kernel[1] > _MAX_TAPS:
        return None
    counts = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, gap, pad, step in zip(*settings, strict=True)]
    return counts if min(counts) > 0 else None


def _taps(positions: Pair, kernel: Pair, dilation: Pair, stride: Pair) -> Iterator[tuple[slice, ...]]:
    """The rows and columns of the padded image that each tap passes over."""
    dims = zip(positions, kernel, dilation, stride, strict=True)
    return itertools.product(
        *([slice(at, at + (n - 1) * step + 1, step) for at in range(0, k * gap, gap)] for n, k, gap, step in dims)
    )


def im2col(general: Callable[..., Any], x: Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Any:
    positions = x.ndim in (3, 4) and 0 not in x.shape and _positions(x.shape[-2:], kernel, dilation, padding, stride)
    if not positions:
        return general(x, kernel, dilation, padding, stride)
    padded = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    taps = torch.stack([padded[..., rows, columns] for rows, columns in _taps(positions, kernel, dilation, stride)], -3)
    return taps.contiguous().view(*x.shape[:-3], -1, positions[0] * positions[1])
