"""Where torch's own tracing loses a check, fails on a valid program, or predicts strides that no tensor can have."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from xla_backend._compat._torch import OpOverload
from xla_backend.graph.nodes import all_nodes
from xla_backend.graph.symbols import expression_of
from xla_backend.runtime import Decompositions

aten = torch.ops.aten


def mend_dynamo_graph(module: fx.GraphModule) -> None:
    """For what is gone, or has gone wrong, before any decomposition could see it."""
    for node in all_nodes(module):
        owner = node.graph.owning_module
        assert owner
        if node.target is F.one_hot:
            node.target = _checked_one_hot
            owner.recompile()
        elif node.target is torch.ops.higher_order.scan and torch.is_grad_enabled():
            _copy_results(getattr(owner, str(node.all_input_nodes[0].target)))
            _differentiate_carry(node)


def _checked_one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Some versions trace it as a comparison, which gives zeros for a class that eager raises on."""
    encoded: Tensor = F.one_hot(input, num_classes)
    in_range = (input >= 0) & (input < encoded.shape[-1])
    aten._assert_async.msg(in_range.all(), "Class values must be non-negative and smaller than num_classes.")
    return encoded


def _copy_results(body: fx.GraphModule) -> None:
    """A scan's gradient may save one of the body's results as a further result, and then rejects the two as aliases."""
    output = body.graph.output_node()
    with body.graph.inserting_before(output):
        output.args = fx.node.map_arg(output.args, lambda result: body.graph.call_function(torch.clone, (result,)))
    body.recompile()


def _differentiate_carry(scan: fx.Node) -> None:
    """Some versions pass no gradient from step to step if the first carry needs none."""
    if not any(getattr(operand.meta.get("example_value"), "requires_grad", False) for operand in scan.all_input_nodes):
        return
    with scan.graph.inserting_before(scan):
        scan.update_arg(1, fx.node.map_arg(scan.args[1], lambda carry: scan.graph.call_function(_as_leaf, (carry,))))
    assert scan.graph.owning_module
    scan.graph.owning_module.recompile()


def _as_leaf(carry: Tensor) -> Tensor:
    is_inexact = carry.is_floating_point() or carry.is_complex()
    return carry.detach().requires_grad_() if is_inexact and not carry.requires_grad else carry


def _into_dense(op: OpOverload, otherwise: Callable[..., Any] | None, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch predicts that the result keeps an expanded operand's strides, so that its elements would overlap."""
    steps = zip(map(expression_of, x.shape), map(expression_of, x.stride()), strict=True)
    if any(stride == 0 and size != 1 for size, stride in steps) and expression_of(x.numel()) != 0:
        return op(x.contiguous(), *args, **kwargs)
    return otherwise(x, *args, **kwargs) if otherwise else NotImplemented


def _number_is_in(number: Any, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """torch 2.9's decomposition leaves an in-place operator in the graph."""
    found: Tensor = (candidates == number).any()
    return ~found if invert else found


def _with_fixed_channels(decompose: Callable[..., Any], *args: Any) -> Any:
    """torch 2.9's decomposition of group norm's gradient cannot divide a symbolic number of channels."""
    *earlier, channels, area, groups, wanted = args
    return decompose(*earlier, int(channels), area, groups, wanted)


_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)


def mended(table: Decompositions) -> Decompositions:
    """`table`, with these faults worked around."""
    scatters = {op: functools.partial(_into_dense, op, table.get(op)) for op in _SCATTERS}
    membership = {aten.isin.Scalar_Tensor: _number_is_in} if aten.isin.Scalar_Tensor in table else {}
    group_norm = aten.native_group_norm_backward.default
    norms = {group_norm: functools.partial(_with_fixed_channels, table[group_norm])} if group_norm in table else {}
    return {**table, **scatters, **membership, **norms}
