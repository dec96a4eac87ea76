"""Max pooling."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from xla_backend.lazy.rules.context import Context, aten, rule
from xla_backend.lazy.rules.pointwise import maximum
from xla_backend.lazy.rules.windows import Window
from xla_backend.limits import lowest

_MAX_TAPS = 64
_RANKS: dict[Any, int] = {
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
}


def _window(ctx: Context, result_shape: Any, *settings: Any) -> Window:
    return Window.of(result_shape[-_RANKS[ctx.node.target] :], *settings[:4])


def _places(ctx: Context, window: Window, x: Tensor) -> list[Tensor]:
    """For each tap, the index that eager gives the element that it sees; -1 in the padding."""
    return window.taps(ctx.iota(math.prod(window.extent(x))).int().reshape(window.extent(x)), -1)


@rule(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def _max_pool(ctx: Context, x: Tensor, *settings: Any) -> Any:
    window = _window(ctx, ctx.shape, *settings)
    if not ctx.on_cpu or window.area > _MAX_TAPS:
        return ctx.native(x, *settings)
    taps = window.taps(x, lowest(x.dtype))
    largest = functools.reduce(maximum, taps)
    index = ctx.full((), 0, torch.int32)
    # Backwards, so that the first of equals wins.
    for tap, place in reversed(list(zip(taps, _places(ctx, window, x), strict=True))):
        index = torch.where(((tap == largest) | (tap != tap)) & (place >= 0), place, index)
    return largest, index


@rule(aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
def _max_pool_gradient(ctx: Context, grad: Tensor, x: Tensor, *settings: Any) -> Any:
    window = _window(ctx, grad.shape, *settings)
    if not ctx.on_cpu or window.area > _MAX_TAPS:
        return ctx.native(grad, x, *settings)
    index, zero = settings[-1].int(), ctx.full((), 0)
    return window.spread((torch.where(index == place, grad, zero) for place in _places(ctx, window, x)), x)
