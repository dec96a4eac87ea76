"""Ways to convolve a channels-last array, and the choice among them."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, opmath, widen
from xla_backend.lowering.layout import stored
from xla_backend.lowering.products import contract
from xla_backend.lowering.windows import Window
from xla_backend.lowering.winograd import tile_size, winograd

_MAX_DEPTHWISE_TAPS = 81
_MAX_PATCH_TAPS = 49


def convolve(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    """`weight` is as torch stores it: outputs, inputs, then the window."""
    if ctx.on_cpu and groups == 1 and opmath(x.dtype) == np.float32 and (size := tile_size(x, weight, window)):
        x, weight = widen(x), widen(weight)
        return winograd(ctx, x, weight, window, size, lambda: _native(ctx, x, weight, window, groups))
    y = _directly(ctx, x, weight, window, groups)
    # XLA would pull the product into a reduction that follows, such as a global pool, where it runs at half speed.
    return lax.optimization_barrier(y) if ctx.on_cpu and groups == 1 else y  # type: ignore[no-any-return]


def input_gradient(
    ctx: Context, grad: Array, weight: Array, window: Window, groups: int, shape: Sequence[int]
) -> Array:
    if ctx.on_cpu and groups == 1 and window.size == (3, 3):
        # With a stride of 1, this is a convolution too.
        backward = dataclasses.replace(
            window, padding=tuple(2 - pad for pad in window.padding), positions=tuple(shape[1:-1])
        )
        if tile_size(grad, weight, backward) == 4:
            return convolve(ctx, grad, lax.rev(weight, (2, 3)).swapaxes(0, 1), backward, groups)
    return _transposed(lambda x: _directly(ctx, x, weight, window, groups), shape, grad)


def weight_gradient(ctx: Context, grad: Array, x: Array, window: Window, groups: int, shape: Sequence[int]) -> Array:
    return _transposed(lambda weight: _directly(ctx, x, weight, window, groups), shape, grad)


def _transposed(function: Callable[[Array], Array], shape: Sequence[int], cotangent: Array) -> Array:
    """Apply the transpose of a linear function of an array of this shape."""
    operand = jax.ShapeDtypeStruct(shape, cotangent.dtype)
    return jax.linear_transpose(lambda x: cast(function(x), cotangent.dtype), operand)(cotangent)[0]  # type: ignore[no-any-return]


def _directly(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    if not ctx.on_cpu:
        return _native(ctx, x, weight, window, groups)
    if groups == x.shape[-1] > 1 and window.area <= _MAX_DEPTHWISE_TAPS:
        return _depthwise(x, weight, window)
    # XLA's kernel wants the weight transposed. With few positions it is cheaper to rearrange the image.
    has_few_positions = x.shape[0] * math.prod(window.positions) <= weight.shape[0]
    if groups == 1 and (window.area == 1 or (has_few_positions and window.area <= _MAX_PATCH_TAPS)):
        return _patches(ctx, x, weight, window)
    if x.ndim == 3:
        # XLA's fast kernel is for two dimensions.
        flat = Window(
            *((lead, *values) for lead, values in zip((1, 1, 1, 0, 1), dataclasses.astuple(window), strict=True))
        )
        return _directly(ctx, x[:, None], weight[:, :, None], flat, groups)[:, 0]
    x, weight = widen(x), widen(weight)
    if any(max(pair) > length for *pair, length in zip(window.size, window.positions, x.shape[1:-1], strict=True)):
        # XLA's fast kernel takes no window or result that is larger than the image.
        x, window = stored(window.pad(x, 0)), dataclasses.replace(window, padding=(0,) * len(window.size))
    return _native(ctx, x, weight, window, groups)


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


def _patches(ctx: Context, x: Array, weight: Array, window: Window) -> Array:
    patches = jnp.stack(list(window.taps(x)), -1)
    product = contract(ctx, patches.reshape(-1, weight[0].size), weight.reshape(weight.shape[0], -1), 1, 1)
    return product.reshape(*patches.shape[:-2], -1)
