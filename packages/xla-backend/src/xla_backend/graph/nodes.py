"""Facts about FX nodes, read from their metadata."""

import operator
import os
import re
from typing import Any

import torch
from torch import fx
from xla_partition import op_name

from xla_backend._compat._torch import OpOverload, schema

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*(?:\n +(?P<code>(?!File ")\S.*))?')


def packets_named(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """The module's nodes, and those of its branches and loop bodies."""
    return [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]


def value_of(argument: Any) -> Any:
    """The argument with each node in it replaced by its fake value."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def tensors_in(argument: Any) -> list[torch.Tensor]:
    if isinstance(argument, fx.Node):
        return tensors_in(argument.meta.get("val"))
    if isinstance(argument, list | tuple):
        return [tensor for item in argument for tensor in tensors_in(item)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def tensors_at(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that the node reads, then those that it makes."""
    return tensors_in([*node.all_input_nodes, node])


def is_scalar(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def packet_of(node: fx.Node) -> Any:
    """The operator that the node calls, whichever its overload, or None."""
    return getattr(node.target, "overloadpacket", None)


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target in _UNDECLARED_VIEWS)


def base_of(node: fx.Node) -> fx.Node:
    """The node whose memory this one views, or itself."""
    while is_view(node) and node.all_input_nodes:  # Autograd conjugates Python numbers too.
        node = node.all_input_nodes[0]
    return node


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def is_random(node: fx.Node) -> bool:
    # Attention is tagged as random even where it drops nothing.
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and arguments(node).get("dropout_p") != 0


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator call's arguments by name, in the schema's order, with defaults filled in."""
    assert isinstance(node.target, OpOverload)
    return {
        formal.name: node.args[index] if index < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
        for index, formal in enumerate(schema(node.target).arguments)
    }


def split_arguments(node: fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """`arguments`, as those that may be positional and those that are keyword-only."""
    assert isinstance(node.target, OpOverload)
    given = arguments(node)
    return [given.pop(formal.name) for formal in schema(node.target).arguments if not formal.kwarg_only], given


def source_frame(node: fx.Node) -> tuple[str, int, str] | None:
    """The file, number and text of the innermost line outside torch that led to this node."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    frames = [frame for frame in frames if not frame["file"].startswith(torch.__path__[0] + os.sep)] or frames
    return (frames[-1]["file"], int(frames[-1]["line"]), frames[-1]["code"] or "") if frames else None


def source_line(node: fx.Node) -> str | None:
    return "{}:{}: {}".format(*frame).removesuffix(": ") if (frame := source_frame(node)) else None


def type_name(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, tensor.shape))}]"


def describe(node: fx.Node) -> str:
    """The operator, its operands' types and the user's line, for messages."""
    call = f"{op_name(node)}({', '.join(map(type_name, tensors_in(node.all_input_nodes)))})"
    return f"{call} at {line}" if (line := source_line(node)) else call
