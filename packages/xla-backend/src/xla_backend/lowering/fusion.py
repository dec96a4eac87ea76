"""Where XLA's fusion needs holding back."""

from typing import Any

import torch
from jax import Array
from torch import fx

from xla_backend.lowering.context import Scope
from xla_backend.nodes import is_pointwise, is_view, packet_of

aten = torch.ops.aten

_READS_FROM_MEMORY = (
    aten.convolution,
    aten.convolution_backward,
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.native_layer_norm,
    aten.mean,
    aten.sum,
)


def settled(scope: Scope, node: fx.Node, value: Any) -> Any:
    """Have all readers share an elementwise result that one of them needs in memory anyway.

    XLA would compute it again for each, and so read, and keep alive, every earlier term of a chain of residuals.
    """
    if isinstance(value, Array) and len(node.users) > 1 and is_pointwise(node):
        return scope.layouts.fence(value) if _is_read_from_memory(node) else value
    return value


def _is_read_from_memory(node: fx.Node) -> bool:
    return any(
        packet_of(user) in _READS_FROM_MEMORY or (is_view(user) and _is_read_from_memory(user)) for user in node.users
    )
