"""Narrow convolutions of an image's few colours, made wide enough for XLA's fast kernel."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from xla_backend.lowering import tuning
from xla_backend.lowering.dtypes import widen
from xla_backend.lowering.kernels.convolution_problem import Convolution
from xla_backend.lowering.kernels.if_finite import if_finite


def suits(conv: Convolution) -> bool:
    window = conv.window
    inputs = conv.x.shape[-1] * math.prod(window.size[:-2])  # A volume's depth joins the channels.
    has_few_outputs = tuning.MIN_FOLDED_OUTPUTS <= conv.outputs < tuning.FAST_KERNEL_CHANNELS
    is_narrow = inputs <= tuning.MAX_FOLDED_INPUTS and has_few_outputs
    overlaps = window.dilation[-1] == 1 and window.stride[-1] < window.size[-1]
    return conv.is_dense_on_cpu and is_narrow and overlaps and conv.positions >= tuning.MIN_FOLDED_POSITIONS


def convolve(directly: Callable[[Convolution], Array], conv: Convolution) -> Array:
    """Neighbouring positions become further outputs, each with the weight shifted along a wider window."""
    _, x, weight, window, _ = conv
    step, length, count = window.stride[-1], window.positions[-1], math.ceil(tuning.FAST_KERNEL_CHANNELS / conv.outputs)
    slack, unpadded = (count - 1) * step, [(0, 0)] * (weight.ndim - 1)
    copies = jnp.concatenate([jnp.pad(weight, [*unpadded, (at, slack - at)]) for at in range(0, slack + 1, step)])
    wider = dataclasses.replace(
        window,
        size=copies.shape[2:],
        stride=(*window.stride[:-1], count * step),
        positions=(*window.positions[:-1], math.ceil(length / count)),
    )
    y = directly(conv._replace(weight=copies, window=wider))
    y = y.reshape(len(x), *window.positions[:-1], -1, len(weight))[..., :length, :]
    # Zero times an infinity or a NaN would carry it to the neighbours.
    return if_finite(widen(x), y, lambda: directly(conv))
