"""What can be known of an operator before it is called."""

from collections.abc import Callable
from typing import Any

import torch

from xla_fallback._torch import HigherOrderOperator, OpOverload, OpOverloadPacket, schema_of

Op = Callable[..., Any]

# Higher-order operators that only wrap another, and the position of that one among their arguments.
_WRAPPERS = {"auto_functionalized": 0, "auto_functionalized_v2": 0, "with_effects": 1}


class FallbackError(RuntimeError):
    """An operator has to run on the CPU, and would not give eager's result there."""


def is_torch_op(op: object) -> bool:
    return isinstance(op, OpOverload | OpOverloadPacket | HigherOrderOperator)


def name_of(op: Op) -> str:
    """A name that is the same in every process, such as "aten.sin.default", "higher_order.cond" or "operator.add"."""
    if isinstance(op, HigherOrderOperator):
        return f"{op.namespace}.{op.name()}"
    if is_torch_op(op):
        return str(op)
    name = getattr(op, "__name__", type(op).__name__)
    module = getattr(op, "__module__", None)
    return f"{module.lstrip('_')}.{name}" if module else name


def spellings(op: Op) -> set[str]:
    """Every name by which a user may list the operator: with or without its namespace and its overload."""
    name, packet = name_of(op), name_of(getattr(op, "overloadpacket", op))
    short = packet.rpartition(".")[2]
    return {name, packet, short, short + name.removeprefix(packet)}


def wrapped_position(op: Op) -> int | None:
    return _WRAPPERS.get(op.name()) if isinstance(op, HigherOrderOperator) else None


def is_view(op: Op) -> bool:
    """Whether the operator returns an alias of an argument, or changes which memory an argument refers to."""
    return isinstance(op, OpOverload) and (op.is_view or torch.Tag.inplace_view in op.tags)


def device_positions(op: Op) -> tuple[int, ...]:
    """Where the operator takes a device as a positional argument."""
    schema = schema_of(op)
    formals = () if schema is None else schema.arguments
    return tuple(at for at, formal in enumerate(formals) if "Device" in str(formal.type) and not formal.kwarg_only)


def placed_mask(op: Op) -> tuple[bool, ...] | None:
    """For each argument, False if it is a list of sizes, and so not worth searching. None if there is no such list."""
    schema = schema_of(op)
    mask = () if schema is None else tuple("List[int]" not in str(formal.type) for formal in schema.arguments)
    return None if all(mask) else mask
