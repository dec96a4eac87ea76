"""The branches and bodies that higher-order operators carry."""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from torch import fx

from xla_backend.graph.nodes import all_nodes, describe, is_mutation, is_random, is_scalar
from xla_backend.graph.symbols import symbols_of
from xla_backend.lowering.checks import Check
from xla_backend.lowering.context import Context, Scope
from xla_backend.lowering.interpreter import interpret, refusal


class Subgraphs:
    """Lowers the subgraphs of one node. Their checks leave a branch or a loop as one code: 0, or the failed one's."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._checks: list[Check] = []

    def call(self, subgraph: fx.GraphModule, operands: Sequence[Any]) -> tuple[Any, Array]:
        """Its results, and the code."""
        scope = Scope(self._ctx.target, self._ctx.seal, self._ctx.scope.random)
        results, failure = interpret(subgraph, operands, scope), jnp.zeros((), np.int32)
        for holds, check in scope.checks:
            self._checks.append(check._replace(depends_on=self._ctx.node.all_input_nodes, valid=None))
            failure = jnp.where(holds | (failure > 0), failure, np.int32(len(self._checks)))
        return results, failure

    def report(self, failures: Array) -> None:
        """Make their checks the node's own."""
        self._ctx.scope.checks += [(jnp.all(failures != code), check) for code, check in enumerate(self._checks, 1)]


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
