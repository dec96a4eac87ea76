"""Merge frozen weights: a batch norm into the layer before it, and projections of one input into one product.

Both change only rounding. Float16 is left alone, since a scaled weight could leave its narrow range.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx

from xla_backend._compat._torch import fake_mode_of
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments
from xla_backend.graph.symbols import frozen_value

aten = torch.ops.aten

IsFrozen = Callable[[Any], bool]

_VIEWS = (aten.view.default, aten._unsafe_view.default)
_FOLDED_DTYPES = (torch.float32, torch.float64, torch.bfloat16)


def _linear_parts(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """The input, the weight as depth by outputs, and the bias, if the node is a plain linear layer."""
    if node.target not in (aten.mm.default, aten.addmm.default):
        return None
    given = arguments(node)
    if node.target is aten.mm.default:
        return given["self"], given["mat2"], None
    is_plain = given["alpha"] == given["beta"] == 1 and given["self"].meta["val"].shape == node.meta["val"].shape[1:]
    return (given["mat1"], given["mat2"], given["self"]) if is_plain else None


def fold_batch_norms(module: fx.GraphModule, is_frozen: IsFrozen) -> None:
    graph, mode = module.graph, fake_mode_of(module.graph)
    for norm in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        layer, *statistics, _, eps = arguments(norm).values()
        linear = _linear_parts(layer)
        if not (linear or (layer.target is aten.convolution.default and not layer.args[6])):
            continue
        x, weight, bias = linear or layer.args[:3]
        results = [user for user in norm.users if user.users]
        is_alone = len(layer.users) == 1 and all(user.args[1] == 0 for user in results)
        keeps_layout = all(frozen_value(result) == frozen_value(layer) for result in results)
        is_wide = layer.meta["val"].dtype in _FOLDED_DTYPES
        if not (is_alone and keeps_layout and is_wide and all(map(is_frozen, (weight, bias, eps, *statistics)))):
            continue
        emit = Replacement(norm, mode)
        folded = emit.once(_folded, weight, bias, *statistics, eps, 1 if linear else 0)
        weight, bias = (emit.once(operator.getitem, folded, index) for index in (0, 1))
        replaced = (
            emit(aten.addmm.default, bias, x, weight)
            if linear
            else emit(layer.target, x, weight, bias, *layer.args[3:])
        )
        replaced.meta = layer.meta
        for result in list(norm.users):
            Replacement(result, None).commit(replaced)
        graph.erase_node(norm)
        graph.erase_node(layer)


def _folded(
    weight: Tensor, bias: Any, gain: Any, shift: Any, mean: Tensor, variance: Tensor, eps: float, dim: int
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(weight.dtype, torch.float32)
    scale = (variance.to(wide) + eps).rsqrt() * (1 if gain is None else gain)
    folded_bias = ((0 if bias is None else bias) - mean.to(wide)) * scale + (0 if shift is None else shift)
    scaled = weight * scale.view(-1, *[1] * (weight.ndim - dim - 1))
    return scaled.to(weight.dtype), folded_bias.to(weight.dtype)


def join_projections(module: fx.GraphModule, is_frozen: IsFrozen) -> None:
    """Such as those of queries, keys and values."""
    siblings: dict[Hashable, list[fx.Node]] = {}
    for node in module.graph.nodes:
        if (parts := _linear_parts(node)) and all(map(is_frozen, parts[1:])) and not is_frozen(parts[0]):
            source = parts[0]
            while source.target in _VIEWS:
                source = source.all_input_nodes[0]
            siblings.setdefault((source, frozen_value(parts[0]), parts[2] is None), []).append(node)
    for group in siblings.values():
        if len(group) > 1:
            _join(group, Replacement(group[0], fake_mode_of(module.graph)))


def _join(group: list[fx.Node], emit: Replacement) -> None:
    inputs, weights, biases = zip(*filter(None, map(_linear_parts, group)), strict=True)
    for operand in filter(None, (*weights, *biases)):
        _move_before(operand, group[0])
    weight = emit(aten.t.default, emit.once(_stacked, list(weights)))
    if biases[0] is None:
        product = emit(aten.mm.default, inputs[0], weight)
    else:
        product = emit(aten.addmm.default, emit.once(aten.cat.default, list(biases)), inputs[0], weight)
    start = 0
    for node in group:
        part, end = Replacement(node, fake_mode_of(node.graph)), start + node.meta["val"].shape[1]
        columns = part(aten.slice.Tensor, product, 1, start, end)
        part.commit(part(aten.clone.default, columns, memory_format=torch.contiguous_format))
        start = end


def _stacked(weights: list[Tensor]) -> Tensor:
    return torch.cat([weight.T for weight in weights])


def _move_before(constant: fx.Node, reader: fx.Node) -> None:
    if constant > reader:
        for source in constant.all_input_nodes:
            _move_before(source, reader)
        reader.prepend(constant)
