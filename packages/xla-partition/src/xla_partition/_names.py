"""Name ops, and match them against what a user wrote."""

from collections.abc import Iterable

from torch.fx import Node

from ._torch import HigherOrderOperator, OpOverload, OpOverloadPacket


def op_name(node_or_target: object) -> str:
    """A readable name for an op, such as `aten.sin.default`, `operator.add` or, for a method, `add_`."""
    target = _target(node_or_target)
    if isinstance(target, str | OpOverload | OpOverloadPacket):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"{target.namespace}.{target.name()}"
    name = getattr(target, "__name__", type(target).__name__)
    module = getattr(target, "__module__", None)
    return f"{module.removeprefix('_')}.{name}" if module else name


def matches_op(target: object, ops: Iterable[object]) -> bool:
    """Whether `ops` lists a target (or a node's target): as itself, by its packet, or by name.

    `aten.sin.default`, `aten.sin`, `aten::sin` and `sin` all name `torch.ops.aten.sin.default`.
    """
    target = _target(target)
    spellings = {op_name(target)}
    packet = target.overloadpacket if isinstance(target, OpOverload) else target
    spellings |= {op_name(packet), op_name(packet).rpartition(".")[2]}
    if isinstance(target, OpOverload):
        spellings.add(target.__name__)
    return any(op.replace("::", ".") in spellings if isinstance(op, str) else op in (target, packet) for op in ops)


def _target(node_or_target: object) -> object:
    return node_or_target.target if isinstance(node_or_target, Node) else node_or_target
