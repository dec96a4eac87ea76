"""Replacing a node with a few others that carry fake values too."""

from typing import Any

from torch import fx

from xla_backend._torch import FakeTensorMode
from xla_backend.nodes import value_of


class Replacement:
    """Emits nodes just before `node`, under its source line."""

    def __init__(self, node: fx.Node, mode: FakeTensorMode) -> None:
        self.node = node
        self._mode = mode
        self._emitted: list[fx.Node] = []

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self._mode:
            value = op(*value_of(args), **value_of(kwargs))
        with self.node.graph.inserting_before(self.node):
            emitted = self.node.graph.call_function(op, args, kwargs)
        emitted.meta.update(val=value, stack_trace=self.node.meta.get("stack_trace"))
        self._emitted.append(emitted)
        return emitted

    def commit(self, result: fx.Node) -> None:
        self.node.replace_all_uses_with(result)
        self.node.graph.erase_node(self.node)

    def abandon(self) -> None:
        for emitted in reversed(self._emitted):
            emitted.graph.erase_node(emitted)
