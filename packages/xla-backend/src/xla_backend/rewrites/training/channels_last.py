"""What the forward pass saves for the backward one is private to the two, so it can stay channels-last."""

import operator
from typing import Any

import torch
from torch import fx

from xla_backend._compat._torch import fake_mode_of, recomputing_before_products, tree_leaves
from xla_backend.graph.editing import Replacement
from xla_backend.graph.geometry import channels_last, inverse
from xla_backend.graph.nodes import base_of, is_pointwise, is_view, packet_of
from xla_backend.graph.symbols import is_contiguous
from xla_backend.rewrites.training.cut import cut, mark_saved
from xla_backend.rewrites.training.norms import expose_normalisation

aten = torch.ops.aten

_WINDOWED = (
    aten.convolution,
    aten.avg_pool2d,
    aten.avg_pool3d,
    aten.max_pool2d_with_indices,
    aten.max_pool3d_with_indices,
)
_KEEP_ORDER = (
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._to_copy,
    aten.cat,
    aten.constant_pad_nd,
    aten.cudnn_batch_norm,
    aten.native_dropout,
    aten.native_group_norm,
)


def cut_saving_channels_last(
    joint: fx.GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """`cut`, and then transposes. The copies that this adds cost nothing on XLA, which drops two transposes."""
    expose_normalisation(joint)
    with recomputing_before_products():
        forward, backward = cut(joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs)
    output, mode = forward.graph.output_node(), fake_mode_of(forward.graph)
    results = tree_leaves(output.args)
    received = {(node.name, id(node.meta.get("val"))): node for node in backward.graph.find_nodes(op="placeholder")}
    # A tensor that the caller can reach keeps its version check.
    public = {base_of(node) for node in results[:num_fwd_outputs] if isinstance(node, fx.Node)}
    private = _held_channels_last(forward.graph) - public
    for saved in filter(private.__contains__, results):
        value = saved.meta["val"]
        if (operand := received.get((saved.name, id(value)))) and operand.users and is_contiguous(value):
            order, readers = channels_last(value.ndim), set(operand.users)
            sent = _permuted(Replacement(output, mode), saved, order)
            output.replace_input_with(saved, sent)
            operand.meta["val"] = sent.meta["val"]
            restored = _permuted(Replacement(min(readers), mode), operand, inverse(order))
            operand.replace_all_uses_with(restored, readers.__contains__)
    mark_saved(forward, backward, num_fwd_outputs)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _permuted(emit: Replacement, tensor: fx.Node, dims: tuple[int, ...]) -> fx.Node:
    view = emit(aten.permute.default, tensor, list(dims))
    return emit(aten.clone.default, view, memory_format=torch.contiguous_format)


def _held_channels_last(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that the lowering will most likely hold in that order. A wrong guess costs only time."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        source = node.args[0] if node.target is operator.getitem else node
        packet, value = packet_of(source), node.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.ndim < 3 or is_view(node):
            continue
        keeps_order = packet in _KEEP_ORDER or is_pointwise(source)
        operands = (operand for operand in source.all_input_nodes if operand in found)
        if packet in _WINDOWED or (keeps_order and any(operand.meta["val"].ndim == value.ndim for operand in operands)):
            found.add(node)
    return found
