"""Cut a training graph into its forward and backward passes, so that recomputing changes no gradient.

torch's minimum cut saves fewer values than eager does, and computes the rest again in the backward pass. That is exact
only if what it starts from has not changed, and if no decision depends on the last bit of the result.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from xla_backend._compat._torch import fake_mode_of, merge_common_subexpressions, minimum_cut, tree_leaves
from xla_backend.graph import marks
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments, base_of, is_view, packet_of, packets_named, tensors_in

aten = torch.ops.aten


# These give the same bits in any kernel, on XLA or in eager. An exponential or a sum may not.
_REPRODUCIBLE = packets_named(
    "_to_copy abs add cat clamp clone constant_pad_nd div flip hardtanh masked_fill maximum minimum mul neg relu roll "
    "sub where"
)
# These jump at some value of an operand, as does every operator that makes booleans or integers of floats.
_DISCONTINUOUS = packets_named(
    "ceil floor floor_divide fmod heaviside remainder round sgn sign trunc _cdist_backward _pdist_backward "
    "_prelu_kernel_backward elu_backward grid_sampler_2d_backward grid_sampler_3d_backward hardshrink_backward "
    "hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward logit_backward "
    "multi_margin_loss_backward multilabel_margin_loss_backward rrelu_with_noise_backward softshrink_backward "
    "threshold_backward"
)
_CHECKPOINTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def cut(
    joint: fx.GraphModule,
    inputs: Any,
    *,
    num_fwd_outputs: int,
    static_lifetime_input_indices: Sequence[int] | None = None,
    **settings: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """A `partition_fn` for AOTAutograd."""
    volatile = _volatile_names(joint.graph, num_fwd_outputs)
    # Before any node is marked, since merging would drop the mark of all but the first.
    joint.graph = merge_common_subexpressions(joint.graph)
    _save_what_decisions_read(joint.graph)
    # torch takes a weight to be free to save, which a copy of one is not.
    placeholders = joint.graph.find_nodes(op="placeholder")
    free = [at for at in static_lifetime_input_indices or () if placeholders[at].name not in volatile]
    forward, backward = minimum_cut(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, static_lifetime_input_indices=free, **settings
    )
    _save_copies(forward, backward, num_fwd_outputs, volatile)
    mark_saved(forward, backward, num_fwd_outputs)
    return forward, backward


def mark_saved(forward: fx.GraphModule, backward: fx.GraphModule, num_fwd_outputs: int) -> None:
    """Tell the host which tensors pass only from one pass to the other. See `ownership`."""
    results = tree_leaves(forward.graph.output_node().args)
    saved = set(_tensor_nodes(results[num_fwd_outputs:])) - set(_tensor_nodes(results[:num_fwd_outputs]))
    for node in saved:
        marks.IS_SAVED.set(node, True)
    for node in backward.graph.find_nodes(op="placeholder"):
        marks.IS_RECEIVED.set(node, not node.name.startswith("tangents"))


def _tensor_nodes(values: Iterable[Any]) -> list[fx.Node]:
    return [value for value in values if isinstance(value, fx.Node) and tensors_in(value)]


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _volatile_names(graph: fx.Graph, num_fwd_outputs: int) -> set[str]:
    """The inputs and results that a valid program may overwrite before the backward pass: those that eager's skips."""
    results = _tensor_nodes(tree_leaves(graph.output_node().args)[:num_fwd_outputs])
    reachable = {*graph.find_nodes(op="placeholder"), *map(base_of, results)}
    read = {base_of(source) for node in graph.nodes if _is_backward(node) for source in node.all_input_nodes}
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated = {base_of(update.args[0]) for update in updates if not _is_backward(update)}
    return {node.name for node in (reachable - read) | updated}


def _save_copies(forward: fx.GraphModule, backward: fx.GraphModule, num_fwd_outputs: int, volatile: set[str]) -> None:
    graph, output = forward.graph, forward.graph.output_node()
    results = tree_leaves(output.args)
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    for at, saved in list(enumerate(results))[num_fwd_outputs:]:
        if _tensor_nodes([saved]) and base_of(saved).name in volatile and saved.name in received:
            following = first_operation if saved.op == "placeholder" else saved.next
            results[at] = Replacement(following, fake_mode_of(graph))(aten.clone.default, saved)
            received[saved.name].meta = {**saved.meta, "val": results[at].meta["val"]}
    output.args = (tuple(results),)
    forward.recompile()


def _save_what_decisions_read(graph: fx.Graph) -> None:
    """Forbid recomputing, on the way to a comparison or a threshold, any operator that might round differently."""
    pending = [source for node in graph.nodes if _is_decision(node) for source in _decisive_operands(node)]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.op != "call_function":
            continue
        if _is_backward(node) or _is_reproducible(node):
            sources = set(_tensor_nodes(node.all_input_nodes)) - seen
            pending += sources
            seen |= sources
        else:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _is_decision(node: fx.Node) -> bool:
    if packet_of(node) in _DISCONTINUOUS:
        return True
    reads_floats = any(tensor.is_floating_point() for tensor in tensors_in(node.all_input_nodes))
    results = tensors_in(node)
    return reads_floats and not all(tensor.is_floating_point() or tensor.is_complex() for tensor in results)


def _decisive_operands(decision: fx.Node) -> list[fx.Node]:
    operands = _tensor_nodes(decision.all_input_nodes)
    if packet_of(decision) in _DISCONTINUOUS and packet_of(decision).__name__.endswith("_backward"):
        operands = operands[1:]  # The first is the gradient, which it only passes on.
    # A checkpoint asks to recompute a threshold along with all else. An equality cannot bear even that.
    is_inside_checkpoint = any(_is_inside_checkpoint(base_of(operand)) for operand in operands)
    return [] if is_inside_checkpoint and (len(operands) == 1 or not _is_backward(decision)) else operands


def _is_inside_checkpoint(node: fx.Node) -> bool:
    def is_recomputed(node: fx.Node) -> bool:
        return node.meta.get("recompute") in _CHECKPOINTED

    return is_recomputed(node) and all(is_recomputed(user) or _is_backward(user) for user in node.users)


def _is_reproducible(node: fx.Node) -> bool:
    if packet_of(node) not in _REPRODUCIBLE:
        return is_view(node)
    return arguments(node).get("alpha", 1) == 1 and not any(tensor.is_complex() for tensor in tensors_in(node))
