"""Convolution of any rank, plain or transposed, and its gradients."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import fx

from xla_backend.graph.geometry import Sizes, channels_last
from xla_backend.graph.nodes import tensors_at
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, widen
from xla_backend.lowering.helpers import aten
from xla_backend.lowering.kernels.convolution_gradients import Gradient, input_gradient, weight_gradient
from xla_backend.lowering.kernels.convolution_problem import Convolution
from xla_backend.lowering.kernels.convolutions import convolve
from xla_backend.lowering.kernels.windows import Window
from xla_backend.lowering.registry import lowers

_library = torch.library.Library("xla_backend", "FRAGMENT")
_library.define("with_winograd_filters(Tensor weight, Tensor filters, Tensor is_irregular) -> Tensor")
WITH_WINOGRAD_FILTERS = torch.ops.xla_backend.with_winograd_filters.default
_library.impl(WITH_WINOGRAD_FILTERS, lambda weight, *_: weight.clone(), "CompositeExplicitAutograd")
torch.library.register_fake(WITH_WINOGRAD_FILTERS, lambda weight, *_: weight.clone(), lib=_library)


@lowers(WITH_WINOGRAD_FILTERS)
def _with_winograd_filters(ctx: Context, weight: Array, filters: Array, is_irregular: Array) -> Array:
    ctx.scope.winograd_filters[id(weight)] = weight, filters, is_irregular
    return weight


def _refuse_non_floats(node: fx.Node) -> str | None:
    return None if all(t.is_floating_point() for t in tensors_at(node)) else "its lowering takes floating point only"


@lowers(aten.convolution.default, refuse=_refuse_non_floats)
def _convolution(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
) -> Array:
    order = channels_last(x.ndim)
    window = Window.of((x.shape if transposed else ctx.shape)[2:], weight.shape[2:], stride, padding, dilation)
    x = ctx.layouts.move(x, order)
    if transposed:
        y = input_gradient(Gradient(ctx, x, weight, window, groups, [ctx.shape[dim] for dim in order]))
    else:
        y = convolve(Convolution(ctx, x, weight, window, groups))
    return ctx.layouts.restore(y if bias is None else ctx.map(jnp.add, y, cast(bias, y.dtype)), order)


@lowers(aten.convolution_backward.default, refuse=_refuse_non_floats)
def _convolution_backward(
    ctx: Context,
    grad: Array,
    x: Array,
    weight: Array,
    _bias_shape: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    _output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> list[Any]:
    if not grad.size or not x.size:
        return [0, 0, 0]
    order = channels_last(x.ndim)
    window = Window.of((x if transposed else grad).shape[2:], weight.shape[2:], stride, padding, dilation)
    grad, x = (ctx.layouts.move(ctx.kernel_boundary(array), order) for array in (grad, x))
    grads: list[Any] = [None, None, jnp.sum(widen(grad), range(grad.ndim - 1)) if wanted[2] else None]
    if wanted[0] and transposed:
        grads[0] = ctx.layouts.restore(convolve(Convolution(ctx, grad, weight, window, groups)), order)
    elif wanted[0]:
        grads[0] = ctx.layouts.restore(input_gradient(Gradient(ctx, grad, weight, window, groups, x.shape)), order)
    if wanted[1]:
        outer, inner = (x, grad) if transposed else (grad, x)
        grads[1] = weight_gradient(Gradient(ctx, outer, inner, window, groups, weight.shape))
    return grads
