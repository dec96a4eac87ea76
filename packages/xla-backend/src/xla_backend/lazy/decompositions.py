"""The operators that torch expresses in simpler ones, where torch_xla's lowering is sound."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from xla_backend._torch import OpOverload, core_aten_decompositions, get_decompositions
from xla_backend.lazy.rules import RULES
from xla_backend.rewrites.foreach import foreach_decompositions
from xla_backend.rewrites.spacing import spacing_decompositions

aten = torch.ops.aten

_BEYOND_CORE = (
    "_adaptive_avg_pool2d _addmm_activation _native_batch_norm_legit _native_batch_norm_legit_functional "
    "_native_batch_norm_legit_no_training addmv bucketize dist dot elu glu grid_sampler_2d hardtanh "
    "leaky_relu linalg_vector_norm narrow_copy native_batch_norm native_group_norm native_layer_norm new_empty_strided "
    "norm permute_copy reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d "
    "upsample_trilinear3d view_copy"
)

_BATCH_NORMS = (
    aten.native_batch_norm.default,
    aten._batch_norm_with_update_functional.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
)


def _batch_norm(op: OpOverload, decomposition: Callable[..., Any], *args: Any) -> tuple[torch.Tensor, ...]:
    """The saved statistics as on the CPU: in the parameters' dtype, and none outside training."""
    result, *statistics = (results := decomposition(*args))[:3]
    dtype = next((given for given in args[1:5] if isinstance(given, torch.Tensor)), args[0]).dtype
    is_training = op is not aten._native_batch_norm_legit_no_training.default and args[5] is not False
    saved = (statistic.to(dtype) if is_training else statistic.new_zeros(0, dtype=dtype) for statistic in statistics)
    return result, *saved, *results[3:]


@functools.cache
def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    beyond_core = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    candidates = {
        **core_aten_decompositions(),
        **beyond_core,
        **get_decompositions(_BATCH_NORMS),
        **foreach_decompositions(),
        **spacing_decompositions(),
    }
    for op in _BATCH_NORMS:
        candidates[op] = functools.partial(_batch_norm, op, candidates[op])
    return {op: decomposition for op, decomposition in candidates.items() if op not in RULES}
