"""A convolution's two gradients. The input's is also the transposed convolution."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.convolutions import (
    by_blocks,
    by_patches,
    convolve,
    convolve_linearly,
    is_depthwise,
    suits_blocks,
    suits_patches,
)
from xla_backend.lowering.dtypes import cast, opmath
from xla_backend.lowering.windows import Window

_MAX_PHASES = 16


def input_gradient(
    ctx: Context, grad: Array, weight: Array, window: Window, groups: int, shape: Sequence[int]
) -> Array:
    has_phases = math.prod(window.stride) <= _MAX_PHASES and all(
        1 in pair for pair in zip(window.stride, window.dilation, strict=True)
    )
    if ctx.on_cpu and has_phases and not (groups == 1 and suits_patches(shape[0], weight, window)):
        return _by_phases(ctx, grad, weight, window, groups, shape)
    return _transposed(lambda x: convolve_linearly(ctx, x, weight, window, groups), shape, grad)


def weight_gradient(ctx: Context, grad: Array, x: Array, window: Window, groups: int, shape: Sequence[int]) -> Array:
    def forward(weight: Array) -> Array:
        if not ctx.on_cpu or groups == 1 or is_depthwise(weight, groups):
            return convolve_linearly(ctx, x, weight, window, groups)
        # XLA has no fast kernel for the weight's gradient of a grouped convolution.
        if suits_blocks(weight, groups):
            return by_blocks(convolve_linearly, ctx, x, weight, window, groups)
        return by_patches(ctx, x, weight, window, groups)

    return _transposed(forward, shape, grad)


def _transposed(function: Callable[[Array], Array], shape: Sequence[int], cotangent: Array) -> Array:
    """Apply the transpose of a linear function of an array of this shape."""
    operand = jax.ShapeDtypeStruct(shape, cotangent.dtype)
    return jax.linear_transpose(lambda x: cast(function(x), cotangent.dtype), operand)(cotangent)[0]  # type: ignore[no-any-return]


def _by_phases(ctx: Context, grad: Array, weight: Array, window: Window, groups: int, shape: Sequence[int]) -> Array:
    """Positions that agree modulo the stride see the same taps, so each such phase is a convolution with stride 1."""
    extent, rank = shape[1:-1], len(window.size)
    counts = tuple(math.ceil(length / step) for length, step in zip(extent, window.stride, strict=True))
    swapped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(shape[-1], -1, *window.size)

    def phase(remainders: tuple[int, ...]) -> Array:
        dims = zip(remainders, window.padding, window.stride, strict=True)
        shifts, firsts = zip(*(divmod(remainder + pad, step) for remainder, pad, step in dims), strict=True)
        taps = swapped[(..., *(slice(first, None, step) for first, step in zip(firsts, window.stride, strict=True)))]
        if not taps.size:
            return jnp.zeros((shape[0], *counts, shape[-1]), opmath(grad.dtype))
        padding = tuple(
            (k - 1) * gap - shift for k, gap, shift in zip(taps.shape[2:], window.dilation, shifts, strict=True)
        )
        backward = Window(taps.shape[2:], (1,) * rank, window.dilation, padding, counts)
        return convolve(ctx, grad, lax.rev(taps, range(2, rank + 2)), backward, groups)

    parts = list(map(phase, itertools.product(*map(range, window.stride))))
    for axis, step in reversed(list(enumerate(window.stride, 1))):
        woven = (jnp.stack(parts[start : start + step], axis + 1) for start in range(0, len(parts), step))
        parts = [lax.slice_in_dim(lax.collapse(part, axis, axis + 2), 0, shape[axis], axis=axis) for part in woven]
    return parts[0]
