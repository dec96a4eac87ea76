"""Convolutions and their gradients. XLA's CPU kernel is slow on depthwise and 1x1 ones, and on small maps."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_backend.lazy.rules.context import Context, aten, rule, widen
from xla_backend.lazy.rules.windows import Window

_MAX_TAPS = 49


def _window(ctx: Context, weight: Tensor, result_shape: Sequence[int], *settings: Any) -> Window | None:
    """The convolution's window, if it may be taken apart tap by tap."""
    stride, padding, dilation, transposed, *_ = settings
    if not ctx.on_cpu or transposed or math.prod(weight.shape[2:]) > _MAX_TAPS:
        return None
    return Window.of(result_shape[2:], weight.shape[2:], stride, padding, dilation)


def _is_depthwise(x: Tensor, weight: Tensor, groups: int) -> bool:
    return groups == x.shape[1] == weight.shape[0]


def _suits_a_product(window: Window, x: Tensor, weight: Tensor, groups: int) -> bool:
    pixels = x.shape[0] * math.prod(window.positions)
    # XLA's kernel transposes the weights on every call, and turns to a plain loop when a window overhangs its map.
    overhangs = any(map(operator.lt, x.shape[2:], window.size))
    return groups == 1 and (overhangs or pixels <= weight.shape[0] or window.area == 1)


def _patches(window: Window, x: Tensor) -> Tensor:
    """A row for each channel and tap, and a column for each output pixel."""
    return torch.stack(window.taps(x.transpose(0, 1)), 1).reshape(x.shape[1] * window.area, -1)


def _factors(weight: Tensor) -> Sequence[Tensor]:
    """For each tap of a depthwise convolution, its weight in every channel."""
    return weight.reshape(weight.shape[0], -1, *[1] * (weight.ndim - 2)).unbind(1)


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@rule(aten.convolution.default)
def _convolution(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    x, weight = (widen(x), widen(weight)) if ctx.on_cpu else (x, weight)
    window, groups = _window(ctx, weight, ctx.shape, *settings), settings[-1]
    if window and _is_depthwise(x, weight, groups):
        result: Tensor = functools.reduce(operator.add, map(operator.mul, window.taps(x), _factors(weight)))
    elif window and _suits_a_product(window, x, weight, groups):
        result = (weight.flatten(1) @ _patches(window, x)).reshape(-1, x.shape[0], *ctx.shape[2:]).transpose(0, 1)
    else:
        result = ctx.native(x, weight, None, *settings)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@rule(aten.convolution_backward.default)
def _gradients(ctx: Context, grad: Tensor, x: Tensor, weight: Tensor, _bias_sizes: Any, *settings: Any) -> Any:
    grad, x, weight = map(widen, (grad, x, weight)) if ctx.on_cpu else (grad, x, weight)
    window, groups = _window(ctx, weight, grad.shape, *settings), settings[-2]
    # What the mask leaves out is never read, and so never becomes part of the graph.
    if window and _is_depthwise(x, weight, groups):
        to_x = window.spread((grad * factor for factor in _factors(weight)), x)
        to_weight = torch.stack([(grad * tap).sum(_all_but_channels(x)) for tap in window.taps(x)], 1)
    elif window and _suits_a_product(window, x, weight, groups):
        rows = grad.transpose(0, 1).flatten(1)
        to_patches = (rows.t() @ weight.flatten(1)).t().reshape(x.shape[1], -1, x.shape[0], *grad.shape[2:])
        to_x = window.spread(to_patches.unbind(1), x).transpose(0, 1)
        to_weight = rows @ _patches(window, x).t()
    else:
        to_x, to_weight, _ = ctx.native(grad, x, weight, None, *settings[:-1], [True, True, False])
    return to_x, to_weight.reshape(weight.shape), widen(grad).sum(_all_but_channels(x))
