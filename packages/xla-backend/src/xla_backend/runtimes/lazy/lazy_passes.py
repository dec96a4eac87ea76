"""Graph passes for tensors whose views are computed, and whose buffers can be donated."""

from collections import Counter

import torch
from torch import fx

from xla_backend._compat._torch import fake_mode_of
from xla_backend.graph import marks
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments, base_of, is_view, tensors_in

aten = torch.ops.aten


def count_readers(node: fx.Node) -> int:
    """How many nodes need this value, directly or through views. Overwriting it is not reading it."""
    is_overwritten = any(_overwrites(user, node) for user in node.users)
    # To return an overwritten input is to return its new value.
    readers = (
        user for user in node.users if not _overwrites(user, node) and not (is_overwritten and user.op == "output")
    )
    return sum(count_readers(user) if is_view(user) else 1 for user in readers)


def _overwrites(user: fx.Node, node: fx.Node) -> bool:
    return user.target is aten.copy_.default and user.args[0] is node


def note_donors(module: fx.GraphModule) -> None:
    """Turn `dynamo_set_buffer_donor_` into a mark, and record what tells whether a partition may consume an input."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.xla.dynamo_set_buffer_donor_.default):
        (tensor,) = node.all_input_nodes
        marks.IS_DONOR.set(tensor, bool(node.args[1]))
        node.replace_all_uses_with(tensor)
        graph.erase_node(node)
    for node in graph.find_nodes(op="placeholder"):
        marks.READERS.set(node, count_readers(node))


def stride_from_bases(module: fx.GraphModule) -> None:
    """`as_strided` may reach memory that only the base of its operand holds."""
    for node in module.graph.find_nodes(op="call_function", target=aten.as_strided.default):
        source, size, stride, offset = arguments(node).values()
        offset = source.meta["val"].storage_offset() if offset is None else offset
        base = base_of(source)
        if not isinstance(offset, torch.SymInt) and base.meta["val"].dtype == source.meta["val"].dtype:
            node.args, node.kwargs = (base, size, stride, offset), {}


def move_cpu_indices(module: fx.GraphModule) -> None:
    """Eager lets CPU tensors index a tensor on any device."""
    mode = fake_mode_of(module.graph)
    for node in list(module.graph.nodes):
        if node.target in (aten.index.Tensor, aten.index_put.default) and node.meta["val"].is_xla:
            for index in {index for index in node.args[1] if index is not None and index.meta["val"].is_cpu}:
                moved = Replacement(node, mode)(aten._to_copy.default, index, device=node.meta["val"].device)
                node.replace_input_with(index, moved)


def skip_copies_of_constants(module: fx.GraphModule) -> None:
    """A constant that is moved to the device needs no copy on the CPU first."""
    for node in module.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        if all(user.target is aten._to_copy.default for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            module.graph.erase_node(node)


def compute_outgoing_views(module: fx.GraphModule) -> None:
    """Make a view that leaves the graph inside its partition, unless something else that leaves shares its memory.

    Made on the host, it would be pending work that costs torch_xla another compile and another execution.
    """
    graph, mode = module.graph, fake_mode_of(module.graph)
    exits = [*graph.find_nodes(op="call_function", target=aten.copy_.default), graph.output_node()]
    sharers = Counter(map(base_of, graph.output_node().all_input_nodes))
    for exit in exits:
        for view in filter(is_view, exit.all_input_nodes):
            base = base_of(view)
            is_alone = base.op != "placeholder" and sharers[base] == 1
            if not any(t.is_cpu for t in tensors_in(view)) and (
                is_alone if exit.op == "output" else view is exit.args[1]
            ):
                exit.replace_input_with(view, Replacement(exit, mode)(aten.clone.default, view))


PASSES = (
    stride_from_bases,
    move_cpu_indices,
    skip_copies_of_constants,
    compute_outgoing_views,
    note_donors,
)
