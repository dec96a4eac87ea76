"""The operators without a rule that torch can express in ones that have."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from xla_backend._torch import OpOverload, core_aten_decompositions, get_decompositions
from xla_backend.lowering.registry import rule_for
from xla_backend.rewrites.foreach import foreach_decompositions

aten = torch.ops.aten

_BEYOND_CORE = (
    "_adaptive_avg_pool2d _addmm_activation addmv as_strided_copy bucketize diagonal_scatter dist grid_sampler_2d "
    "narrow_copy new_empty_strided permute_copy polar rrelu_with_noise_backward tril_indices triu_indices unbind_copy "
    "upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d view_copy"
)


@functools.cache
def _candidates() -> dict[Any, Callable[..., Any]]:
    beyond_core = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    return {**core_aten_decompositions(), **beyond_core, **foreach_decompositions()}


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    return {op: decomposition for op, decomposition in _candidates().items() if rule_for(op) is None}
