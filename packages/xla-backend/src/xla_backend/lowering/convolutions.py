"""Ways to convolve a channels-last array, and the choice among them."""

import functools
import math
import operator

import jax.numpy as jnp
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import widen
from xla_backend.lowering.products import contract
from xla_backend.lowering.windows import Window


def convolve(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    """`weight` is as torch stores it: outputs, inputs, then the window."""
    if ctx.on_cpu:
        if groups == x.shape[-1] == weight.shape[0] and window.area <= 49:
            return _depthwise(x, weight, window)
        if groups == 1 and window.area == 1:
            return _pointwise(ctx, x, weight, window)
        if groups == 1 and window.area <= 27 and x.shape[0] * math.prod(window.positions) <= weight.shape[0]:
            return _patches(ctx, x, weight, window)
        x, weight = widen(x), widen(weight)
    return _native(ctx, x, weight, window, groups)


def _native(ctx: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    spatial = range(1, x.ndim - 1)
    activations = (0, x.ndim - 1, *spatial)
    dims = lax.ConvDimensionNumbers(activations, tuple(range(x.ndim)), activations)
    margins = window.margins(x.shape[1:-1])
    return lax.conv_general_dilated(
        x, weight, window.stride, margins, None, window.dilation, dims, groups, precision=ctx.target.conv_precision
    )


def _depthwise(x: Array, weight: Array, window: Window) -> Array:
    factors = widen(weight).reshape(weight.shape[0], window.area).T
    return functools.reduce(operator.add, (widen(tap) * factors[index] for index, tap in enumerate(window.taps(x))))


def _pointwise(ctx: Context, x: Array, weight: Array, window: Window) -> Array:
    (pixels,) = window.taps(x)
    product = contract(ctx, pixels.reshape(-1, x.shape[-1]), weight.reshape(weight.shape[:2]), 1, 1)
    return product.reshape(*pixels.shape[:-1], -1)


def _patches(ctx: Context, x: Array, weight: Array, window: Window) -> Array:
    patches = jnp.stack(list(window.taps(x)), -1)
    product = contract(ctx, patches.reshape(-1, weight[0].size), weight.reshape(weight.shape[0], -1), 1, 1)
    return product.reshape(*patches.shape[:-2], -1)
