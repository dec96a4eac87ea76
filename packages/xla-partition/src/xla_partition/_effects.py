"""What a node does besides computing its result. What cannot be known is taken to be the worst."""

import builtins
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node

from . import _calls, _torch


@dataclass(frozen=True, slots=True)
class Effects:
    writes: tuple[Node, ...] = ()
    """Nodes whose memory is written. A module call stands for the module's parameters and buffers."""
    aliases: tuple[Node, ...] = ()
    """Operands that the result may share memory with."""
    is_view: bool = False
    """The result always shares memory, and making it reads no data."""
    is_random: bool = False
    is_observable: bool = False
    """It prints, raises or the like, so it keeps its place among writes and other such nodes."""
    is_barrier: bool = False
    """It may change a shape, a global mode or anything else, so nothing moves across it."""

    @property
    def is_pure(self) -> bool:
        return not (self.writes or self.is_random or self.is_observable or self.is_barrier)


_Overloads = Sequence[_torch.OpOverload]

_PURE = Effects()
_PURE_BUILTINS = {"abs", "bool", "divmod", "float", "getattr", "int", "len", "max", "min", "pow", "round", "slice"}
_IN_PLACE_OPERATORS = {"setitem", "delitem"} | {
    name for name in dir(operator) if name[0] == "i" and hasattr(operator, f"__{name[1:]}__")
}
# Where torch's schemas and tags are silent.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_UNDECLARED_BARRIERS = {"backward", "register_hook", "requires_grad_", "resize_storage_bytes_", "set_", "set_data"}
_UPDATE_RUNNING_STATISTICS = {
    "_batch_norm_impl_index",
    "batch_norm",
    "cudnn_batch_norm",
    "instance_norm",
    "miopen_batch_norm",
    "native_batch_norm",
}
_RANDOM_NAME_PARTS = ("dropout", "rrelu", "gumbel", "fractional", "attention")


def graph_effects(graph: fx.Graph) -> dict[Node, Effects]:
    """The effects of every node, in graph order."""
    effects: dict[Node, Effects] = {}
    plain_ops: set[object] = set()  # Most nodes call one of a few ops that are pure whatever their arguments.
    for node in graph.nodes:
        if node.target in plain_ops or not node.op.startswith("call_"):
            effects[node] = _PURE
        elif isinstance(node.target, _torch.OpOverload) and _is_plain(node.target):
            plain_ops.add(node.target)
            effects[node] = _PURE
        else:
            effects[node] = _call_effects(node)
    return effects


def _is_plain(op: _torch.OpOverload) -> bool:
    special = _UNDECLARED_BARRIERS | _UPDATE_RUNNING_STATISTICS
    return not (_may_alias(op) or _is_random(op) or _is_observable(op) or _calls.short_name(op) in special)


def _call_effects(node: Node) -> Effects:
    operands = tuple(node.all_input_nodes)
    name, home = _calls.short_name(node.target), _calls.module_name(node.target)
    if node.op == "call_module":
        return _module_effects(node, operands)
    if isinstance(node.target, _torch.HigherOrderOperator):
        return _higher_order_effects(node, node.target, operands)
    if home == "_operator" or (node.op == "call_method" and name.startswith("__") and hasattr(operator, name)):
        return _operator_effects(name.strip("_"), operands)
    if home == "math" or (home == "torch" and name.startswith("sym_")):
        return _PURE
    if name in _PURE_BUILTINS and node.target is getattr(builtins, name):
        return Effects(aliases=operands)
    is_tensor_method = node.op == "call_method" and hasattr(torch.Tensor, name)
    if is_tensor_method or _calls.overloads(node.target) or _calls.is_torch_functional(node.target):
        return _torch_effects(node, name, operands)
    if node.target in _torch.SCALAR_ASSERTIONS:
        return Effects(is_observable=True)
    return _unknown_effects(operands)


def _unknown_effects(operands: tuple[Node, ...]) -> Effects:
    return Effects(writes=operands, aliases=operands, is_barrier=True)


def _operator_effects(name: str, operands: tuple[Node, ...]) -> Effects:
    if name == "call":
        return _unknown_effects(operands)
    if name in _IN_PLACE_OPERATORS:
        return Effects(writes=operands[:1], aliases=operands[:1])
    if name in ("getitem", "pos"):
        return Effects(aliases=operands[:1], is_view=len(operands) == 1 and bool(_calls.returns_sequence(operands[0])))
    # `+` and `*` also join tuples of tensors.
    return Effects(aliases=tuple(filter(_calls.returns_sequence, operands)))


def _torch_effects(node: Node, name: str, operands: tuple[Node, ...]) -> Effects:
    ops = _calls.overloads(node.target)
    if name in _UNDECLARED_BARRIERS or _may_change_a_shape(node, ops):
        return _unknown_effects(operands)
    arguments = _calls.named_arguments(node)
    is_training = all(arguments.get(flag) is not False for flag in ("train", "training", "use_input_stats"))
    writes = _declared_writes(node, name, ops, arguments) + _undeclared_writes(name, arguments, is_training)
    is_view = bool(ops) and not writes and all(map(_is_view, ops))
    may_be_random = any(map(_is_random, ops)) if ops else _sounds_random(name)
    return Effects(
        writes=writes,
        aliases=operands[:1] if is_view else _possible_aliases(ops, operands, writes),
        is_view=is_view,
        is_random=may_be_random and is_training and arguments.get("dropout_p") != 0,
        is_observable=any(map(_is_observable, ops)),
    )


def _may_change_a_shape(node: Node, ops: _Overloads) -> bool:
    """An `out` argument may be resized."""
    if isinstance(node.kwargs.get("out"), Node | tuple | list):
        return True
    if isinstance(node.target, _torch.OpOverload) and any(each.is_out for each in _written_arguments(node.target)):
        return True
    return any(torch.Tag.inplace_view in op.tags for op in ops)


def _written_arguments(op: _torch.OpOverload) -> list[torch.Argument]:
    return [each for each in _torch.schema(op).arguments if each.alias_info and each.alias_info.is_write]


def _declared_writes(node: Node, name: str, ops: _Overloads, arguments: Mapping[str, Any]) -> tuple[Node, ...]:
    operands = tuple(node.all_input_nodes)
    if isinstance(node.target, _torch.OpOverload):
        return _nodes_in([arguments.get(each.name) for each in _written_arguments(node.target)])
    if arguments.get("inplace") is True or (node.op == "call_method" and name.endswith("_")):
        return operands[:1]
    return operands if name.endswith("_") or any(_torch.schema(op).is_mutable for op in ops) else ()


def _undeclared_writes(name: str, arguments: Mapping[str, Any], is_training: bool) -> tuple[Node, ...]:
    if name in _UPDATE_RUNNING_STATISTICS and is_training:
        return _nodes_in([arguments.get("running_mean"), arguments.get("running_var")])
    return _nodes_in(arguments.get("weight")) if isinstance(arguments.get("max_norm"), int | float) else ()


def _possible_aliases(ops: _Overloads, operands: tuple[Node, ...], writes: tuple[Node, ...]) -> tuple[Node, ...]:
    if not ops or any(map(_torch.is_composite, ops)):
        return operands
    return (writes or operands) if any(map(_may_alias, ops)) else writes


def _module_effects(node: Node, operands: tuple[Node, ...]) -> Effects:
    parts: list[nn.Module] = list(_calls.attribute(node).modules())
    if any(_torch.has_hooks(part) or not _calls.module_name(type(part)).startswith("torch.nn.") for part in parts):
        return _unknown_effects(operands)
    training = [part for part in parts if part.training]
    writes = operands[:1] if any(getattr(part, "inplace", False) for part in parts) else ()
    if any(list(part.buffers()) for part in training) or any(getattr(part, "max_norm", None) for part in parts):
        writes += (node,)
    is_random = any(_sounds_random(type(part).__name__) or getattr(part, "dropout", 0) for part in training)
    is_random |= any(isinstance(part, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d) for part in parts)
    return Effects(writes=writes, aliases=operands, is_random=is_random)


def _higher_order_effects(node: Node, op: _torch.HigherOrderOperator, operands: tuple[Node, ...]) -> Effects:
    """A higher-order op does whatever its bodies, or the op that it wraps, do."""
    inner = [effects for body in _bodies(operands) for effects in graph_effects(body.graph).values()]
    if "mutation" in op.name() or any(effects.writes or effects.is_barrier for effects in inner):
        return _unknown_effects(operands)
    wrapped = [argument for argument in node.args if isinstance(argument, _torch.OpOverload)]
    return Effects(
        aliases=operands,
        is_random="rng" in op.name() or any(map(_is_random, wrapped)) or any(each.is_random for each in inner),
        is_observable=_torch.has_declared_effect(op)
        or any(map(_torch.has_declared_effect, wrapped))
        or any(each.is_observable for each in inner),
    )


def _bodies(operands: tuple[Node, ...]) -> Iterator[fx.GraphModule]:
    attributes = (_calls.attribute(operand) for operand in operands if operand.op == "get_attr")
    return (each for each in attributes if isinstance(each, fx.GraphModule))


def _may_alias(op: _torch.OpOverload) -> bool:
    declared = any(argument.alias_info for argument in _torch.schema(op).arguments)
    return declared or _calls.short_name(op) in _UNDECLARED_VIEWS or _torch.is_composite(op)


def _is_view(op: _torch.OpOverload) -> bool:
    return op.namespace in ("aten", "prims") and _may_alias(op) and not _torch.is_composite(op)


def _is_random(op: _torch.OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _sounds_random(name: str) -> bool:
    return any(part in name.lower() for part in _RANDOM_NAME_PARTS)


def _is_observable(op: _torch.OpOverload) -> bool:
    # An op that returns nothing and writes nothing can only be there for some other effect.
    schema = _torch.schema(op)
    return _torch.has_declared_effect(op) or not (schema.returns or schema.is_mutable)


def _nodes_in(argument: fx.node.Argument) -> tuple[Node, ...]:
    nodes: list[Node] = []
    fx.map_arg(argument, nodes.append)
    return tuple(nodes)
