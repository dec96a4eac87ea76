"""Fourier transforms, and the windows and frequencies that go with them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import widen
from xla_backend.lowering.helpers import aten
from xla_backend.lowering.registry import lowers

# torch says how to scale: not at all, by the root of the size, or by the size. NumPy says which direction is scaled.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@lowers(aten._fft_c2c.default)
def _complex_to_complex(ctx: Context, x: Array, dims: Sequence[int], scaling: int, forward: bool) -> Array:
    transform, norms = (jnp.fft.fftn, _FORWARD) if forward else (jnp.fft.ifftn, _INVERSE)
    return transform(x, axes=dims, norm=norms[scaling])


@lowers(aten._fft_r2c.default)
def _real_to_complex(ctx: Context, x: Array, dims: Sequence[int], scaling: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(widen(x), axes=dims, norm=_FORWARD[scaling])


@lowers(aten._fft_c2r.default)
def _complex_to_real(ctx: Context, x: Array, dims: Sequence[int], scaling: int, _last_size: int) -> Array:
    return jnp.fft.irfftn(x, [ctx.shape[dim] for dim in dims], dims, _INVERSE[scaling])


@lowers(aten.fft_fftfreq.default, aten.fft_rfftfreq.default)
def _frequencies(ctx: Context, count: int, spacing: float) -> Array:
    steps = lax.iota(np.float64, ctx.shape[0])
    if ctx.node.target is aten.fft_fftfreq.default:
        steps = jnp.where(2 * steps < count, steps, steps - count)
    return steps / (count * spacing)


def _window(
    curve: Callable[..., Array], ctx: Context, length: int, periodic: bool = True, *shape: float
) -> Array | int:
    """`curve` is the window over the interval from -1 to 1."""
    return 1 if length == 1 else curve(2 * lax.iota(np.float64, length) / (length - 1 + periodic) - 1, *shape)


def _hamming(t: Array, alpha: float = 0.54, beta: float = 0.46) -> Array:
    return alpha + beta * lax.cos(math.pi * t)


def _kaiser(t: Array, beta: float = 12.0) -> Array:
    return jnp.i0(beta * lax.sqrt(abs(1 - t * t))) / float(np.i0(beta))


_CURVES: dict[Any, Callable[..., Array]] = {
    aten.bartlett_window: lambda t: 1 - abs(t),
    aten.blackman_window: lambda t: 0.42 + 0.5 * lax.cos(math.pi * t) + 0.08 * lax.cos(2 * math.pi * t),
    aten.hamming_window: _hamming,
    aten.kaiser_window: _kaiser,
}
for _packet, _curve in _CURVES.items():
    lowers(_packet)(functools.partial(_window, _curve))
