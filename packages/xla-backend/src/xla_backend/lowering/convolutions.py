"""Ways to convolve a channels-last array, and the choice among them.

A weight is as torch stores it: outputs, inputs, then the window.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, widen
from xla_backend.lowering.folding import folded, suits_folding
from xla_backend.lowering.layout import VECTOR_LANES, stored
from xla_backend.lowering.products import contract
from xla_backend.lowering.shortcuts import if_finite
from xla_backend.lowering.tiling import largest_divisor
from xla_backend.lowering.windows import Window
from xla_backend.lowering.winograd import tile_size, winograd

Method: TypeAlias = Callable[[Context, Array, Array, Window, int], Array]

_MAX_DEPTHWISE_TAPS = 81
_MAX_PATCH_TAPS = 49
_MAX_SHIFTS = 9
_MIN_HALF_OUTPUTS = 64
_MAX_RUNS_SIZE = 2**24
# Of positions to output channels.
_HALF_WINOGRAD_RATIO = 32
_SEGMENTS_RATIO = 8
_GROUP_WIDTH = 32
_MAX_GROUPS = 32


def convolve(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    if not ctx.on_cpu or is_depthwise(weight, groups) or not suits_blocks(weight, groups):
        return convolve_linearly(ctx, x, weight, window, groups)
    if groups > 1:
        y = by_blocks(convolve, ctx, x, weight, window, groups)
        if _joined(weight, groups) == 1:
            return y
        # Zero times an infinity or a NaN would carry it into other groups.
        return if_finite(y, y, lambda: convolve_linearly(ctx, x, weight, window, groups))
    x = ctx.layouts.fence(x)
    size, stays_half = tile_size(x, len(weight), window), x.dtype == jnp.bfloat16 and ctx.target.has_fast_bfloat16
    if size and (not stays_half or len(x) * math.prod(window.positions) >= _HALF_WINOGRAD_RATIO * len(weight)):
        return winograd(ctx, x, weight, window, size, lambda: convolve_linearly(ctx, x, weight, window, groups))
    if suits_folding(x, len(weight), window):
        return folded(lambda filters, walk: convolve_linearly(ctx, x, filters, walk, 1), x, weight, window)
    if _suits_shifts(x, weight, window):
        return _by_shifts(ctx, x, weight, window)
    if _suits_segments(len(x), weight, window):
        return _as_product(ctx, window.segments(x), weight, window)
    if stays_half and _suits_runs(x, weight, window):
        return _as_product(ctx, window.runs(x), stored(jnp.moveaxis(weight, 1, -1)), window)
    # XLA would pull the product into a reduction that follows, such as a global pool, where it runs at half speed.
    return ctx.layouts.fence(convolve_linearly(ctx, x, weight, window, groups))


def convolve_linearly(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    """Only by operators that JAX can transpose."""
    if not ctx.on_cpu:
        return _native(ctx, x, weight, window, groups)
    if is_depthwise(weight, groups):
        return _depthwise(x, weight, window)
    if groups == 1 and suits_patches(len(x), len(weight), window):
        return by_patches(ctx, x, weight, window, groups)
    if len(window.size) != 2:
        return _in_two_dimensions(ctx, x, weight, window, groups)
    x, weight = widen(x), widen(weight)
    is_small = any(max(pair) > size for *pair, size in zip(window.size, window.positions, x.shape[1:-1], strict=True))
    if is_small or min(window.padding) < 0:
        # XLA's fast kernel takes no window or result that is larger than the image.
        x, window = stored(window.pad(x, 0)), dataclasses.replace(window, padding=(0, 0))
    return _native(ctx, x, weight, window, groups)


def is_depthwise(weight: Array, groups: int) -> bool:
    return groups > 1 and weight.shape[1] == 1 and weight[0].size <= _MAX_DEPTHWISE_TAPS


def suits_patches(batch: int, outputs: int, window: Window) -> bool:
    """XLA's kernel wants the weight transposed. With few positions it is cheaper to rearrange the image."""
    if window.area == 1 or window.is_tiling:
        return True
    return batch * math.prod(window.positions) <= outputs and window.area <= _MAX_PATCH_TAPS


def runs_fit(x: Array, window: Window) -> bool:
    return len(x) * math.prod(window.positions) * window.area * x.shape[-1] <= _MAX_RUNS_SIZE


def _suits_runs(x: Array, weight: Array, window: Window) -> bool:
    """XLA's kernel has no bfloat16 form, and a wide product in that type repays copying out every window."""
    is_wide = len(weight) >= _MIN_HALF_OUTPUTS and x.shape[-1] >= VECTOR_LANES
    return is_wide and runs_fit(x, window) and not suits_patches(len(x), len(weight), window)


def _suits_segments(batch: int, weight: Array, window: Window) -> bool:
    """A long window on a short line, as audio models have, where transposing the weight would be most of the work."""
    is_long = window.dilation == (1,) and window.area > _MAX_PATCH_TAPS
    return is_long and batch * window.positions[0] <= _SEGMENTS_RATIO * len(weight)


def _as_product(ctx: Context, rows: Array, weight: Array, window: Window) -> Array:
    product = contract(ctx, rows, weight.reshape(len(weight), -1), 1, 1)
    return ctx.layouts.fence(product).reshape(-1, *window.positions, len(weight))


def by_patches(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    """One matrix product of every window's elements with the weight, where it lies."""
    patches, depth = window.patches(x), math.prod(weight.shape[1:])
    if groups == 1:
        product = contract(ctx, patches.reshape(-1, depth), weight.reshape(-1, depth), 1, 1)
    else:
        by_group = patches.reshape(-1, groups, depth).swapaxes(0, 1)
        product = contract(ctx, by_group, weight.reshape(groups, -1, depth), 2, 2, batch=1).swapaxes(0, 1)
    return product.reshape(x.shape[0], *window.positions, -1)


def _suits_shifts(x: Array, weight: Array, window: Window) -> bool:
    keeps_size = set(window.stride) == {1} and window.positions == x.shape[1:-1]
    return keeps_size and 1 < window.area <= _MAX_SHIFTS and 4 * math.prod(x.shape[:-1]) <= len(weight)


def _by_shifts(ctx: Context, x: Array, weight: Array, window: Window) -> Array:
    """Patches for few positions. With channels first, each tap is one flat shift, and the weight needs no repacking."""
    order, extent, count = (x.ndim - 1, *range(x.ndim - 1)), x.shape[1:-1], math.prod(x.shape[:-1])
    lanes = math.ceil(count / VECTOR_LANES) * VECTOR_LANES
    moves = np.array(window.offsets()) - window.padding
    shifts = moves @ [math.prod(extent[dim + 1 :]) for dim in range(len(extent))]
    seen = moves[:, None] + np.stack(np.unravel_index(np.arange(lanes) % math.prod(extent), extent), 1)
    is_inside = ((seen >= 0) & (seen < extent)).all(2)

    reach = int(abs(shifts).max())
    flat = ctx.layouts.permute(x, order).reshape(-1, 1, count)
    flat = lax.optimization_barrier(jnp.pad(flat, ((0, 0), (0, 0), (reach, reach + lanes - count))))
    # Selected, not stacked, so that one loop writes them all.
    tap, patches = lax.broadcasted_iota(np.int32, (1, window.area, 1), 1), cast(0, x.dtype)
    for index, start in enumerate(reach + shifts):
        patches = jnp.where(tap == index, flat[..., start : start + lanes], patches)
    patches = lax.optimization_barrier(jnp.where(is_inside, patches, 0)).reshape(-1, lanes)
    product = lax.optimization_barrier(contract(ctx, weight.reshape(len(weight), -1), patches, 1, 0))
    return ctx.layouts.restore(product[:, :count].reshape(-1, *x.shape[:-1]), order)


def _joined(weight: Array, groups: int) -> int:
    return largest_divisor(groups, _GROUP_WIDTH * groups // len(weight))


def suits_blocks(weight: Array, groups: int) -> bool:
    return groups // _joined(weight, groups) <= _MAX_GROUPS


def by_blocks(dense: Method, ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    """XLA's grouped kernel runs at a quarter of its dense one. Narrow groups are joined, with zeros between them."""
    outputs, inputs, joined = len(weight) // groups, weight.shape[1], _joined(weight, groups)
    count = groups // joined
    on_diagonal = np.eye(joined, dtype=bool).reshape(joined, 1, joined, 1, 1)
    blocks = jnp.where(on_diagonal, weight.reshape(count, joined, outputs, 1, inputs, -1), 0)
    blocks = blocks.reshape(count * joined * outputs, joined * inputs, *window.size)
    pairs = zip(jnp.split(x, count, -1), jnp.split(blocks, count), strict=True)
    return jnp.concatenate([dense(ctx, part, block, window, 1) for part, block in pairs], -1)


def _native(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    activations = (0, x.ndim - 1, *range(1, x.ndim - 1))
    dims = lax.ConvDimensionNumbers(activations, tuple(range(x.ndim)), activations)
    margins = window.margins(x.shape[1:-1])
    return lax.conv_general_dilated(
        x, weight, window.stride, margins, None, window.dilation, dims, groups, precision=ctx.target.conv_precision
    )


def _depthwise(x: Array, weight: Array, window: Window) -> Array:
    """Shifted multiply-adds, which vectorise over the channels."""
    channels = weight.shape[0]
    by_tap = widen(weight).reshape(channels, window.area)
    # A transpose would be fused into the loop, as a strided read that stops it from vectorising.
    factors = stored(jnp.concatenate([by_tap[:, tap] for tap in range(window.area)])).reshape(window.area, channels)
    taps = window.taps(widen(jnp.repeat(x, channels // x.shape[-1], -1) if channels > x.shape[-1] else x))
    return functools.reduce(operator.add, (tap * factors[index] for index, tap in enumerate(taps)))


def _in_two_dimensions(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    """XLA's fast kernel is for two. A line becomes an image of one row, and a volume's depth joins the channels."""
    fields = dataclasses.astuple(window)
    if x.ndim == 3:
        plane = Window(*((lead, *values) for lead, values in zip((1, 1, 1, 0, 1), fields, strict=True)))
        return convolve_linearly(ctx, x[:, None], weight[:, :, None], plane, groups)[:, 0]
    depth, plane = Window(*(values[:1] for values in fields)), Window(*(values[1:] for values in fields))
    layers = [
        tap.reshape(-1, *x.shape[2:4], groups, weight.shape[1]) for tap in depth.taps(x.reshape(*x.shape[:2], -1))
    ]
    stacked = jnp.concatenate(layers, -1).reshape(*layers[0].shape[:3], -1)
    weight = weight.swapaxes(1, 2).reshape(weight.shape[0], -1, *weight.shape[3:])
    return convolve_linearly(ctx, stacked, weight, plane, groups).reshape(x.shape[0], *window.positions, -1)
