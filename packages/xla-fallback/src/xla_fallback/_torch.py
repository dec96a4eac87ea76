"""Every private torch name that this package uses."""

from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "destroy_library",
    "has_kernel",
    "schema_of",
    "tree_leaves",
    "tree_map",
]

_COMPOSITE_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")


def schema_of(op: object) -> Any:
    """The schema of an operator overload, or None for any other callable."""
    return op._schema if isinstance(op, OpOverload) else None


def has_kernel(op: OpOverload, device_type: str) -> bool:
    """Whether the operator has a kernel for dense tensors there. A catch-all kernel does not count."""
    if not torch._C._dispatch_has_kernel(op.name()):  # TorchScript's own operators are not in the dispatcher.
        return False
    keys = (torch._C._dispatch_key_for_device(device_type), *_COMPOSITE_KEYS)
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()
