"""Write back only the part of a large input that changed, as for one row of a key-value cache."""

from typing import Any

import torch
from torch import fx

from xla_backend._compat._torch import fake_mode_of
from xla_backend.graph import marks
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments, base_of

aten = torch.ops.aten

_VIEW_OF: dict[Any, Any] = {aten.select_scatter.default: aten.select.int, aten.slice_scatter.default: aten.slice.Tensor}
# Each one's in-place form, and the position of the values that it writes.
_IN_PLACE = {
    aten.index_put.default: (aten.index_put_.default, 2),
    aten.index_copy.default: (aten.index_copy_.default, 3),
    aten.index_add.default: (aten.index_add_.default, 3),
    aten.scatter.src: (aten.scatter_.src, 3),
    aten.scatter_add.default: (aten.scatter_add_.default, 3),
}
# Below this, copying the whole tensor costs less than calling one more operator.
_MIN_BYTES = 2**15


def write_back_parts(module: fx.GraphModule) -> None:
    """The scatters stay in the graph, where they serve their other readers and check their indices."""
    graph, mode = module.graph, fake_mode_of(module.graph)
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated = {copy.args[0] for copy in copies}
    for copy in copies:
        state, value = copy.args[:2]
        size = state.meta["val"].numel() * state.meta["val"].itemsize
        steps = _scatters_between(state, value)
        if steps and not copy.users and not (isinstance(size, int) and size < _MIN_BYTES):
            _Writer(Replacement(copy, mode), updated).apply(steps, state)
            graph.erase_node(copy)


def _scatters_between(old: fx.Node, new: Any) -> list[fx.Node] | None:
    """The scatters that make `new` of `old`, first to last, or None if it comes about in another way."""
    steps = []
    while not _is_same(new, old):
        if new.target not in _VIEW_OF and new.target not in _IN_PLACE:
            return None
        steps.append(new)
        new = new.args[0]
    return steps[::-1]


def _is_same(node: fx.Node, other: fx.Node) -> bool:
    if node is other:
        return True
    if node.target is not other.target or node.target not in _VIEW_OF.values():
        return False
    (base, *where), (other_base, *other_where) = arguments(node).values(), arguments(other).values()
    return where == other_where and _is_same(base, other_base)


class _Writer:
    def __init__(self, emit: Replacement, updated: set[Any]) -> None:
        self._emit = emit
        self._updated = updated

    def apply(self, steps: list[fx.Node], destination: fx.Node) -> None:
        for step in steps:
            if step.target in _IN_PLACE:
                op, source = _IN_PLACE[step.target]
                self._write(op, source, destination, *step.args[1:], **step.kwargs)
                continue
            base, part, *where = arguments(step).values()
            view = self._emit(_VIEW_OF[step.target], destination, *where)
            inner_steps = _scatters_between(self._emit(_VIEW_OF[step.target], base, *where), part)
            if inner_steps is not None:
                self.apply(inner_steps, view)
            else:
                self._write(aten.copy_.default, 1, view, part)

    def _write(self, op: Any, source: int, destination: fx.Node, *args: Any, **kwargs: Any) -> None:
        write = self._emit(op, destination, *fx.node.map_arg(args, self._as_it_was), **kwargs)
        marks.WRITTEN_ARGUMENT.set(write, source)

    def _as_it_was(self, operand: fx.Node) -> fx.Node:
        """An operand that an earlier write cannot have changed."""
        root = base_of(operand)
        if root not in self._updated:
            return operand
        with operand.graph.inserting_after(operand if operand is not root else _last_input(operand.graph)):
            snapshot = operand.graph.call_function(aten.clone.default, (operand,))
        snapshot.meta["val"] = operand.meta["val"].clone()
        return snapshot


def _last_input(graph: fx.Graph) -> fx.Node:
    return graph.find_nodes(op="placeholder")[-1]  # type: ignore[no-any-return]
