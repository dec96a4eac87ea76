"""The walk over a graph with which each runtime lowers it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from xla_backend.nodes import describe


def interpret_graph(
    module: fx.GraphModule, inputs: Sequence[Any], apply: Callable[[fx.Node, Callable[[fx.Node], Any]], Any]
) -> Any:
    """The graph's results, where `apply(node, operand)` stands in for each operator."""
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            values[node] = getattr(module, node.target)
        elif node.target is operator.getitem:
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            try:
                values[node] = apply(node, values.__getitem__)
            except Exception as error:
                error.add_note(f"while lowering {describe(node)}")
                raise
    return fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)
