"""Calls that torch_xla traces without complaint, and then answers differently from eager."""

import torch
from torch import fx

from xla_backend.lazy._torch_xla import DTYPES
from xla_backend.lazy.rules.context import ops_named
from xla_backend.nodes import arguments, is_view, packet_of, tensors_at, tensors_in

_FAULTY = {
    "torch_xla's lowering breaks ties differently from eager": "cummax",
    "torch_xla's lowering is wrong for some norms": "_pdist_forward",
    "torch_xla's lowering is a few digits short": "erfinv linspace logspace",
    "torch_xla's lowering does not check its indices": (
        "_embedding_bag _embedding_bag_backward _embedding_bag_forward_only max_unpool2d max_unpool3d put"
    ),
    "torch_xla's factorisation differs from eager's in signs and in the errors that it reports": (
        "_linalg_eigh _linalg_slogdet _linalg_svd cholesky linalg_inv_ex linalg_pinv triangular_solve"
    ),
}
_REASONS = {op: reason for reason, names in _FAULTY.items() for op in ops_named(names)}
_TAKE_COMPLEX = set(ops_named("_to_copy add cat clone div full mul neg sub sum where"))
_TAKE_EMPTY = set(ops_named("cat full_like slice_scatter"))


def known_fault(node: fx.Node) -> str | None:
    packet, tensors = packet_of(node), tensors_at(node)
    if reason := _REASONS.get(packet):
        return reason
    if "avg_pool" in packet.__name__ and any(map(arguments(node).get, ("divisor_override", "ceil_mode"))):
        return "torch_xla's lowering divides by another count than eager"
    if foreign := {tensor.dtype for tensor in tensors} - DTYPES:
        return f"torch_xla cannot compute in {foreign.pop()}"
    if node.target.namespace not in ("aten", "prims"):  # type: ignore[union-attr]
        return None
    if any(tensor.is_complex() for tensor in tensors) and not (is_view(node) or packet in _TAKE_COMPLEX):
        return "torch_xla's lowering is unreliable for complex numbers"
    makes_nothing = isinstance(node.meta["val"], torch.Tensor) and _is_empty(node.meta["val"])
    if any(map(_is_empty, tensors_in(node.all_input_nodes))) and not (makes_nothing or packet in _TAKE_EMPTY):
        return "torch_xla's lowering is unreliable for empty tensors"
    return None


def _is_empty(tensor: torch.Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)
