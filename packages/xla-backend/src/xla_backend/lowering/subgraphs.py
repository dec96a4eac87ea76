"""The branches and bodies that higher-order operators carry."""

import operator
from collections.abc import Sequence
from typing import Any

from jax import Array
from torch import fx

from xla_backend.lowering.context import Context, Scope
from xla_backend.lowering.interpreter import interpret, refusal
from xla_backend.nodes import all_nodes, describe, is_mutation, is_random, is_scalar
from xla_backend.symbols import symbols_of


def call(ctx: Context, subgraph: fx.GraphModule, operands: Sequence[Any]) -> tuple[Any, Array]:
    """The subgraph's results, and whether its checks passed: the caller carries that out of the branch or loop."""
    scope = Scope(ctx.target, ctx.scope.random, ctx.seal)
    return interpret(subgraph, operands, scope), scope.passed()


def refuse_subgraphs(node: fx.Node, *, repeats: bool = True) -> str | None:
    owner = node.graph.owning_module
    known = set().union(*map(symbols_of, (node, *node.all_input_nodes)))
    for source in node.all_input_nodes:
        subgraph = getattr(owner, str(source.target)) if source.op == "get_attr" else None
        for inner in all_nodes(subgraph) if isinstance(subgraph, fx.GraphModule) else ():
            if reason := _refuse_inner(inner, repeats) or (symbols_of(inner) - known and "depends on the data"):
                return f"inside it, {describe(inner)}: {reason}"
    return None


def _refuse_inner(node: fx.Node, repeats: bool) -> str | None:
    if node.op == "get_attr":
        is_graph = isinstance(getattr(node.graph.owning_module, str(node.target)), fx.GraphModule)
        return None if is_graph else "it is a tensor constant, which should be passed in as an operand"
    if node.op != "call_function" or node.target is operator.getitem or is_scalar(node):
        return None
    if is_mutation(node):
        return "it writes to an argument"
    return "it would draw the same numbers each time" if repeats and is_random(node) else refusal(node)
