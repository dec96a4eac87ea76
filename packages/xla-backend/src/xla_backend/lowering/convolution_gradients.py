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
    runs_fit,
    suits_blocks,
    suits_patches,
)
from xla_backend.lowering.dtypes import cast, opmath, widen
from xla_backend.lowering.products import contract
from xla_backend.lowering.windows import Window

_MAX_PHASES = 16


def input_gradient(
    ctx: Context, grad: Array, weight: Array, window: Window, groups: int, shape: Sequence[int]
) -> Array:
    if ctx.on_cpu and groups == 1 and suits_patches(len(grad), len(weight), window):
        patches = contract(ctx, _rows(grad), weight.reshape(len(weight), -1), 1, 0)
        return _transposed(lambda x: window.patches(x).reshape(patches.shape), shape, patches)
    has_phases = math.prod(window.stride) <= _MAX_PHASES and all(
        1 in pair for pair in zip(window.stride, window.dilation, strict=True)
    )
    if ctx.on_cpu and has_phases:
        return _by_phases(ctx, grad, weight, window, groups, shape)
    return _transposed(lambda x: convolve_linearly(ctx, x, weight, window, groups), shape, grad)


def weight_gradient(ctx: Context, grad: Array, x: Array, window: Window, groups: int, shape: Sequence[int]) -> Array:
    if ctx.on_cpu and groups > 1 and window.stride == (1, 1) and tuple(shape[:2]) == (groups, 1):
        return _depthwise_by_rows(widen(grad), widen(x), window)
    if not ctx.on_cpu or groups > 1:
        return _by_transposing(ctx, grad, x, window, groups, shape)
    # These products are spelled out, since JAX would transpose a bfloat16 one into a float32 one.
    if suits_patches(len(x), shape[0], window):
        return contract(ctx, _rows(grad), window.patches(x).reshape(-1, math.prod(shape[1:])), 0, 0).reshape(shape)
    if len(window.size) < 3 and runs_fit(x, window):
        by_tap = lax.optimization_barrier(contract(ctx, _rows(grad), window.runs(x), 0, 0))
        return jnp.moveaxis(by_tap.reshape(shape[0], *window.size, -1), -1, 1)
    return _by_transposing(ctx, grad, x, window, groups, shape)


def _by_transposing(ctx: Context, grad: Array, x: Array, window: Window, groups: int, shape: Sequence[int]) -> Array:
    def forward(weight: Array) -> Array:
        if not ctx.on_cpu or groups == 1 or is_depthwise(weight, groups):
            return convolve_linearly(ctx, x, weight, window, groups)
        # XLA has no fast kernel for the weight's gradient of a grouped convolution.
        if suits_blocks(weight, groups):
            return by_blocks(convolve_linearly, ctx, x, weight, window, groups)
        return by_patches(ctx, x, weight, window, groups)

    return _transposed(forward, shape, grad)


def _depthwise_by_rows(grad: Array, x: Array, window: Window) -> Array:
    """One pass over the image, with every tap's sums in cache. A reduction for each tap would copy what it sees."""
    (batch, height, width, channels), (down, across) = grad.shape, window.dilation
    padded = lax.optimization_barrier(window.pad(x, 0))
    # With each row flat, the loop vectorises however few the channels.
    rows, factors = (lax.optimization_barrier(array.reshape(batch * array.shape[1], -1)) for array in (padded, grad))

    def add_row(index: Array, totals: list[Array]) -> list[Array]:
        first = index + index // height * (padded.shape[1] - height)
        band = lax.dynamic_slice_in_dim(rows, first, padded.shape[1] - height + 1, allow_negative_indices=False)
        factor = lax.dynamic_index_in_dim(factors, index, allow_negative_indices=False)
        starts = itertools.count(0, across * channels)
        return [total + band[::down, at : at + factor.size] * factor for total, at in zip(totals, starts, strict=False)]

    blank = jnp.zeros((window.size[0], width * channels), grad.dtype)
    totals = jnp.stack(lax.fori_loop(0, len(factors), add_row, [blank] * window.size[1]))
    return totals.reshape(*totals.shape[:2], width, channels).sum(2).T


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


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
