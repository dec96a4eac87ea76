"""The operators without a rule that can be expressed in ones that have, mostly by torch's own decompositions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_backend._compat._torch import OpOverload, core_aten_decompositions, get_decompositions
from xla_backend.lowering.registry import rule_for
from xla_backend.rewrites.decompositions.encoder_layer import ENCODER_DECOMPOSITIONS
from xla_backend.rewrites.decompositions.foreach import foreach_decompositions
from xla_backend.rewrites.decompositions.patches import im2col
from xla_backend.rewrites.decompositions.quantising import quantising_decompositions
from xla_backend.rewrites.decompositions.spacing import spacing_decompositions
from xla_backend.rewrites.passes.linalg_checks import assert_linalg_succeeded

aten = torch.ops.aten

_BEYOND_CORE = (
    "_addmm_activation _batch_norm_no_update _batch_norm_with_update_functional addmv as_strided_copy "
    "batch_norm_backward dist ldexp linalg_vector_norm narrow_copy new_empty_strided permute_copy "
    "rrelu_with_noise_backward tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d "
    "upsample_trilinear3d"
)
_COPIED_VIEWS = {
    aten.detach_copy.default: aten.alias.default,
    aten.select_copy.int: aten.select.int,
    aten.slice_copy.Tensor: aten.slice.Tensor,
    aten.view_copy.default: aten.reshape.default,
    aten.view_copy.dtype: aten.view.dtype,
    aten.view_as_complex_copy.default: aten.view_as_complex.default,
    aten.view_as_real_copy.default: aten.view_as_real.default,
}


def _copy_of_view(view: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return view(*args, **kwargs).clone(memory_format=torch.contiguous_format)


def _addbmm(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(bias, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    wide = v.to(norms.dtype)
    grad_g = (grad * wide).sum_to_size(norms.shape) / norms
    return (g / norms * (grad - wide * (grad_g / norms))).to(v.dtype), grad_g.to(g.dtype)


def _unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    """It still falls back. But torch's fake result has the wrong rank for a negative `dim`, and we trust those."""
    return NotImplemented if dim is None or dim >= 0 else aten.unique_consecutive(x, inverse, counts, dim + x.ndim)


def _checked_entropy(decomposition: Callable[..., Any], x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch 2.9's decomposition lacks eager's check."""
    are_probabilities = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    aten._assert_async.msg(are_probabilities.all(), "all elements of input and target should be between 0 and 1")
    return decomposition(x, target, *args, **kwargs)


@functools.cache
def _candidates() -> dict[Any, Callable[..., Any]]:
    core, entropy = dict(core_aten_decompositions()), aten.binary_cross_entropy.default
    return {
        **core,
        entropy: functools.partial(_checked_entropy, core[entropy]),
        **spacing_decompositions(),
        **get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()]),
        **foreach_decompositions(),
        **ENCODER_DECOMPOSITIONS,
        aten.im2col.default: functools.partial(im2col, core[aten.im2col.default]),
        **{op: functools.partial(_copy_of_view, view) for op, view in _COPIED_VIEWS.items()},
        aten.addbmm.default: _addbmm,
        aten._weight_norm_interface_backward.default: _weight_norm_backward,
        aten.unique_consecutive.default: _unique_consecutive,
    }


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    candidates = {**_candidates(), **quantising_decompositions()}
    table = {op: decomposition for op, decomposition in candidates.items() if rule_for(op) is None}
    table[aten._linalg_check_errors.default] = assert_linalg_succeeded
    if hasattr(torch.ops.prims, "fma"):  # Dynamo defines it only once it has a use for it.
        table[torch.ops.prims.fma.default] = lambda x, y, z: x * y + z
    return table
