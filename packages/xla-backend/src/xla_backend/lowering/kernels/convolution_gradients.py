"""A convolution's two gradients. The input's is also the transposed convolution."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import barrier
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, opmath, widen
from xla_backend.lowering.kernels import im2col
from xla_backend.lowering.kernels.convolution_problem import Convolution
from xla_backend.lowering.kernels.convolutions import by_blocks, convolve, convolve_linearly, is_depthwise, suits_blocks
from xla_backend.lowering.kernels.products import contract
from xla_backend.lowering.kernels.windows import Window
from xla_backend.lowering.methods import Method, always, by_first_method


class Gradient(NamedTuple):
    """Of the operand that has `shape`, given the result's gradient and the `other` operand."""

    ctx: Context
    grad: Array
    other: Array
    window: Window
    groups: int
    shape: Sequence[int]


def input_gradient(gradient: Gradient) -> Array:
    return by_first_method(_INPUT_METHODS, gradient)  # type: ignore[no-any-return]


def weight_gradient(gradient: Gradient) -> Array:
    return by_first_method(_WEIGHT_METHODS, gradient)  # type: ignore[no-any-return]


def _suits_im2col(gradient: Gradient) -> bool:
    ctx, grad, _, window, groups, _ = gradient
    return ctx.on_cpu and groups == 1 and im2col.is_cheap(ctx, math.prod(grad.shape[:-1]), grad.shape[-1], window)


def _input_by_col2im(gradient: Gradient) -> Array:
    ctx, grad, weight, window, _, shape = gradient
    columns = contract(ctx, _rows(grad), weight.reshape(len(weight), -1), 1, 0)
    return _transposed(lambda x: window.im2col(x).reshape(columns.shape), shape, columns)


def _suits_phases(gradient: Gradient) -> bool:
    window = gradient.window
    is_strided_or_dilated = all(1 in pair for pair in zip(window.stride, window.dilation, strict=True))
    return gradient.ctx.on_cpu and is_strided_or_dilated and math.prod(window.stride) <= tuning.MAX_PHASES


def _input_by_phases(gradient: Gradient) -> Array:
    """Positions that agree modulo the stride see the same taps, so each such phase is a convolution with stride 1."""
    ctx, grad, weight, window, groups, shape = gradient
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
        return convolve(Convolution(ctx, grad, lax.rev(taps, range(2, rank + 2)), backward, groups))

    parts = list(map(phase, itertools.product(*map(range, window.stride))))
    for axis, step in reversed(list(enumerate(window.stride, 1))):
        woven = (jnp.stack(parts[start : start + step], axis + 1) for start in range(0, len(parts), step))
        parts = [lax.slice_in_dim(lax.collapse(part, axis, axis + 2), 0, shape[axis], axis=axis) for part in woven]
    return parts[0]


def _input_by_transposing(gradient: Gradient) -> Array:
    ctx, grad, weight, window, groups, shape = gradient
    return _transposed(lambda x: convolve_linearly(Convolution(ctx, x, weight, window, groups)), shape, grad)


def _suits_rows(gradient: Gradient) -> bool:
    ctx, _, _, window, groups, shape = gradient
    return ctx.on_cpu and groups > 1 and window.stride == (1, 1) and tuple(shape[:2]) == (groups, 1)


def _depthwise_weight_by_rows(gradient: Gradient) -> Array:
    """One pass over the image, with every tap's sums in cache. A reduction for each tap would copy what it sees."""
    grad, x, window = widen(gradient.grad), widen(gradient.other), gradient.window
    (batch, height, width, channels), (down, across) = grad.shape, window.dilation
    padded = barrier(window.pad(x, 0))
    # With each row flat, the loop vectorises however few the channels.
    rows, factors = (barrier(array.reshape(batch * array.shape[1], -1)) for array in (padded, grad))

    def add_row(index: Array, totals: list[Array]) -> list[Array]:
        first = index + index // height * (padded.shape[1] - height)
        band = lax.dynamic_slice_in_dim(rows, first, padded.shape[1] - height + 1, allow_negative_indices=False)
        factor = lax.dynamic_index_in_dim(factors, index, allow_negative_indices=False)
        starts = itertools.count(0, across * channels)
        return [total + band[::down, at : at + factor.size] * factor for total, at in zip(totals, starts, strict=False)]

    blank = jnp.zeros((window.size[0], width * channels), grad.dtype)
    totals = jnp.stack(lax.fori_loop(0, len(factors), add_row, [blank] * window.size[1]))
    return totals.reshape(*totals.shape[:2], width, channels).sum(2).T


def _weight_by_im2col(gradient: Gradient) -> Array:
    """Spelled out, since JAX would transpose a bfloat16 product into a float32 one."""
    ctx, grad, x, window, _, shape = gradient
    return contract(ctx, _rows(grad), window.im2col(x).reshape(-1, math.prod(shape[1:])), 0, 0).reshape(shape)


def _suits_taps(gradient: Gradient) -> bool:
    ctx, _, x, window, groups, _ = gradient
    return ctx.on_cpu and groups == 1 and len(window.size) < 3 and im2col.can_gather(ctx, x, window)


def _weight_by_taps(gradient: Gradient) -> Array:
    ctx, grad, x, window, _, shape = gradient
    by_tap = barrier(contract(ctx, _rows(grad), window.im2col_by_taps(x), 0, 0))
    return jnp.moveaxis(by_tap.reshape(shape[0], *window.size, -1), -1, 1)


def _weight_by_transposing(gradient: Gradient) -> Array:
    ctx, grad, x, window, groups, shape = gradient

    def forward(weight: Array) -> Array:
        conv = Convolution(ctx, x, weight, window, groups)
        if not ctx.on_cpu or groups == 1 or is_depthwise(conv):
            return convolve_linearly(conv)
        # XLA has no fast kernel for the weight's gradient of a grouped convolution.
        return by_blocks(convolve_linearly, conv) if suits_blocks(conv) else im2col.by_channels(conv)

    return _transposed(forward, shape, grad)


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def _transposed(function: Callable[[Array], Array], shape: Sequence[int], cotangent: Array) -> Array:
    """Apply the transpose of a linear function of an array of this shape."""
    operand = jax.ShapeDtypeStruct(shape, cotangent.dtype)
    return jax.linear_transpose(lambda x: cast(function(x), cotangent.dtype), operand)(cotangent)[0]  # type: ignore[no-any-return]


_INPUT_METHODS: list[Method[Gradient]] = [
    Method("input gradient by col2im", _suits_im2col, _input_by_col2im),
    Method("input gradient by phases", _suits_phases, _input_by_phases),
    Method("input gradient by transposing", always, _input_by_transposing),
]
_WEIGHT_METHODS: list[Method[Gradient]] = [
    Method("depthwise weight gradient by rows", _suits_rows, _depthwise_weight_by_rows),
    Method("weight gradient by im2col", _suits_im2col, _weight_by_im2col),
    Method("weight gradient by taps", _suits_taps, _weight_by_taps),
    Method("weight gradient by transposing", always, _weight_by_transposing),
]
