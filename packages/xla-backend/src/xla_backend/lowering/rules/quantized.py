"""Products of int8 and float8 matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax import Array, lax
from torch import fx

from xla_backend.graph.nodes import arguments, tensors_in
from xla_backend.graph.symbols import expression_of
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, widen
from xla_backend.lowering.helpers import aten
from xla_backend.lowering.kernels.products import matmul
from xla_backend.lowering.registry import lowers


@lowers(aten._int_mm.default)
def _int_mm(ctx: Context, left: Array, right: Array) -> Array:
    if left.dtype != right.dtype:
        left, right = cast(left, ctx.dtype), cast(right, ctx.dtype)
    return lax.dot(left, right, preferred_element_type=ctx.dtype)


@lowers(aten._weight_int8pack_mm.default)
def _int8_weight_mm(ctx: Context, x: Array, weight: Array, scales: Array) -> Array:
    return matmul(ctx, x, ctx.layouts.permute(cast(weight, x.dtype), (1, 0))) * widen(scales)


def _refuse_block_scales(node: fx.Node) -> str | None:
    given = arguments(node)
    for name, contracted in (("scale_a", -1), ("scale_b", 0)):
        scale, *others = tensors_in(given[name])
        if others or scale.dtype != torch.float32 or (scale.ndim and expression_of(scale.shape[contracted]) != 1):
            return "its lowering takes one scale for each tensor, or for each row and column"
    return "it scales its result" if given.get("scale_result") is not None else None


@lowers(aten._scaled_mm.default, refuse=_refuse_block_scales)
def _scaled_mm(
    ctx: Context, left: Array, right: Array, left_scale: Array, right_scale: Array, bias: Array | None, *_: Any
) -> Array:
    if ctx.on_cpu or left.dtype != right.dtype:
        left, right = (ctx.map(lambda x: cast(x, np.dtype(np.float32)), x) for x in (left, right))
    product = matmul(ctx, left, right) * left_scale * right_scale
    return product if bias is None else product + widen(bias)


def _refuse_other_contractions(node: fx.Node) -> str | None:
    is_usual = list(arguments(node)["contraction_dim"]) in ([], [1, 0])
    return _refuse_block_scales(node) if is_usual else "it contracts other dimensions than a matrix product does"


def _scaled_mm_v2(ctx: Context, left: Array, right: Array, *args: Sequence[Any]) -> Array:
    left_scales, _, _, right_scales, _, _, bias, *_ = args
    return _scaled_mm(ctx, left, right, left_scales[0], right_scales[0], bias)  # type: ignore[arg-type]


if hasattr(aten, "_scaled_mm_v2"):
    lowers(aten._scaled_mm_v2.default, refuse=_refuse_other_contractions)(_scaled_mm_v2)
