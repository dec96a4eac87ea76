"""Arithmetic on shapes and strides."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Layout(NamedTuple):
    """A tensor of this shape and dtype, on this device, for which `tensor.permute(order)` is contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    device: torch.device


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The permutation of dimensions, outermost first, under which a layout is contiguous.

    It is the identity whenever the layout already is contiguous: dimensions of size 1 keep their place, and the
    strides of an empty shape do not matter. It is None for a stepped, expanded or overlapping layout.
    """
    if len(shape) != len(strides):
        raise ValueError(f"Shape {tuple(shape)} and strides {tuple(strides)} must have the same length.")
    if 0 in shape:
        return tuple(range(len(shape)))
    innermost_first = sorted((dim for dim, size in enumerate(shape) if size != 1), key=strides.__getitem__)
    step = 1
    for dim in innermost_first:
        if strides[dim] != step:
            return None
        step *= shape[dim]
    return tuple(dim if size == 1 else innermost_first.pop() for dim, size in enumerate(shape))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * max(shape[dim + 1], 1)
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements of storage from a layout's first element to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
