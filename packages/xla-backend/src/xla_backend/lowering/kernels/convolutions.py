"""Ways to convolve a channels-last array, and the choice among them."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.graph.geometry import inverse
from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import row_major_barrier
from xla_backend.lowering.dtypes import widen
from xla_backend.lowering.kernels import folding, im2col, winograd
from xla_backend.lowering.kernels.convolution_problem import Convolution
from xla_backend.lowering.kernels.if_finite import if_finite
from xla_backend.lowering.kernels.tiling import largest_divisor
from xla_backend.lowering.kernels.windows import Window
from xla_backend.lowering.methods import Method, always, by_first_method


def convolve(conv: Convolution) -> Array:
    if conv.is_dense_on_cpu:
        conv = conv._replace(x=conv.ctx.kernel_boundary(conv.x))
    return by_first_method(_METHODS, conv)  # type: ignore[no-any-return]


def convolve_linearly(conv: Convolution) -> Array:
    """Only by operators that JAX can transpose, and exact on any data."""
    return by_first_method(_LINEAR_METHODS, conv)  # type: ignore[no-any-return]


def _is_dense(conv: Convolution) -> bool:
    return conv.is_dense_on_cpu


def _linearly_and_apart(conv: Convolution) -> Array:
    """XLA would pull the product into a reduction that follows, such as a global pool, where it runs at half speed."""
    return conv.ctx.kernel_boundary(convolve_linearly(conv))


def is_depthwise(conv: Convolution) -> bool:
    is_small = conv.window.area <= tuning.MAX_DEPTHWISE_TAPS
    return conv.ctx.on_cpu and conv.groups > 1 and conv.weight.shape[1] == 1 and is_small


def _depthwise(conv: Convolution) -> Array:
    """Shifted multiply-adds, which vectorise over the channels."""
    _, x, weight, window, _ = conv
    channels = weight.shape[0]
    if (factors := conv.by_taps) is None:
        by_tap = widen(weight).reshape(channels, window.area)
        # A transpose would be fused into the loop, as a strided read that stops it from vectorising.
        factors = row_major_barrier(jnp.concatenate([by_tap[:, tap] for tap in range(window.area)]))
    factors = widen(factors).reshape(window.area, channels)
    taps = window.taps(widen(jnp.repeat(x, channels // x.shape[-1], -1) if channels > x.shape[-1] else x))
    return functools.reduce(operator.add, (tap * factors[index] for index, tap in enumerate(taps)))


def _groups_per_block(conv: Convolution) -> int:
    return largest_divisor(conv.groups, tuning.BLOCK_WIDTH * conv.groups // conv.outputs)


def suits_blocks(conv: Convolution) -> bool:
    is_grouped = conv.ctx.on_cpu and conv.groups > 1 and not is_depthwise(conv)
    return is_grouped and conv.groups // _groups_per_block(conv) <= tuning.MAX_BLOCKS


def by_blocks(dense: Callable[[Convolution], Array], conv: Convolution) -> Array:
    """XLA's grouped kernel runs at a quarter of its dense one. Narrow groups are joined, with zeros between them."""
    ctx, x, weight, window, groups = conv
    outputs, inputs, joined = conv.outputs // groups, weight.shape[1], _groups_per_block(conv)
    count = groups // joined
    on_diagonal = np.eye(joined, dtype=bool).reshape(joined, 1, joined, 1, 1)
    blocks = jnp.where(on_diagonal, weight.reshape(count, joined, outputs, 1, inputs, -1), 0)
    blocks = blocks.reshape(count * joined * outputs, joined * inputs, *window.size)
    pairs = zip(jnp.split(x, count, -1), jnp.split(blocks, count), strict=True)
    return jnp.concatenate([dense(Convolution(ctx, part, block, window)) for part, block in pairs], -1)


def _block_diagonal(conv: Convolution) -> Array:
    y = by_blocks(convolve, conv)
    # Zero times an infinity or a NaN would carry it into other groups.
    return y if _groups_per_block(conv) == 1 else if_finite(y, y, lambda: convolve_linearly(conv))


def _in_two_dimensions(conv: Convolution) -> Array:
    """XLA's fast kernel is for two. A line becomes an image of one row, and a volume's depth joins the channels."""
    ctx, x, weight, window, groups = conv
    fields = dataclasses.astuple(window)
    if x.ndim == 3:
        plane = Window(*((lead, *values) for lead, values in zip((1, 1, 1, 0, 1), fields, strict=True)))
        return convolve_linearly(Convolution(ctx, x[:, None], weight[:, :, None], plane, groups))[:, 0]
    depth, plane = Window(*(values[:1] for values in fields)), Window(*(values[1:] for values in fields))
    layers = [
        tap.reshape(-1, *x.shape[2:4], groups, weight.shape[1]) for tap in depth.taps(x.reshape(*x.shape[:2], -1))
    ]
    stacked = jnp.concatenate(layers, -1).reshape(*layers[0].shape[:3], -1)
    weight = weight.swapaxes(1, 2).reshape(weight.shape[0], -1, *weight.shape[3:])
    y = convolve_linearly(Convolution(ctx, stacked, weight, plane, groups))
    return y.reshape(x.shape[0], *window.positions, -1)


def _native_on_cpu(conv: Convolution) -> Array:
    x, window = widen(conv.x), conv.window
    is_small = any(max(pair) > size for *pair, size in zip(window.size, window.positions, x.shape[1:-1], strict=True))
    if is_small or min(window.padding) < 0:
        # XLA's fast kernel takes no window or result that is larger than the image.
        x, window = row_major_barrier(window.pad(x, 0)), dataclasses.replace(window, padding=(0, 0))
    # Inside a branch or a loop XLA does not bring a weight into this order itself, and runs a hundred times slower.
    order = (*range(2, x.ndim), 1, 0)
    by_taps = row_major_barrier(widen(conv.ctx.layouts.move(conv.weight, order)))
    return _native(conv._replace(x=x, weight=by_taps, window=window), inverse(order))


def _native(conv: Convolution, weight_dims: tuple[int, ...] | None = None) -> Array:
    ctx, x, weight, window, groups = conv
    activations = (0, x.ndim - 1, *range(1, x.ndim - 1))
    dims = lax.ConvDimensionNumbers(activations, weight_dims or tuple(range(x.ndim)), activations)
    margins = window.margins(x.shape[1:-1])
    return lax.conv_general_dilated(
        x, weight, window.stride, margins, None, window.dilation, dims, groups, precision=ctx.target.conv_precision
    )


_METHODS: list[Method[Convolution]] = [
    Method("block-diagonal groups", suits_blocks, _block_diagonal),
    Method("prepared Winograd", winograd.is_prepared, functools.partial(winograd.convolve_prepared, convolve_linearly)),
    Method("im2col with prepared filters", im2col.suits_prepared, im2col.with_prepared),
    Method(
        "Winograd", winograd.tile_size, functools.partial(winograd.convolve, convolve_linearly), winograd.is_possible
    ),
    Method("folded positions", folding.suits, functools.partial(folding.convolve, convolve_linearly)),
    Method("im2col by shifts", im2col.suits_shifts, im2col.by_shifts, im2col.can_shift),
    Method("im2col of a line", im2col.suits_line, im2col.of_line),
    Method("im2col by taps", im2col.suits_taps, im2col.by_taps, im2col.can_take_taps),
    Method("dense", _is_dense, _linearly_and_apart, _is_dense),
    Method("linear", always, convolve_linearly),
]
_LINEAR_METHODS: list[Method[Convolution]] = [
    Method("depthwise", is_depthwise, _depthwise),
    Method("im2col", im2col.suits, im2col.by_channels),
    Method("in two dimensions", lambda conv: conv.ctx.on_cpu and conv.x.ndim != 4, _in_two_dimensions),
    Method("XLA's CPU convolution", lambda conv: conv.ctx.on_cpu, _native_on_cpu),
    Method("XLA's convolution", always, _native),
]
