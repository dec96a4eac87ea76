"""Give attention its grouped keys and values as they are, where the model repeats them for each query head."""

import torch
from torch import fx

from xla_backend.graph.symbols import expression_of

aten = torch.ops.aten

_REPEAT = (
    (aten.view.default, aten._unsafe_view.default),
    (aten.clone.default,),
    (aten.expand.default,),
)


def share_grouped_heads(module: fx.GraphModule) -> None:
    attention = aten._scaled_dot_product_flash_attention_for_cpu.default
    for node in module.graph.find_nodes(op="call_function", target=attention):
        key, value = map(_before_repeating, node.args[1:3])
        if key and value and _shape(key)[1] == _shape(value)[1]:
            repeated, node.args = node.args[1:3], (node.args[0], key, value, *node.args[3:])
            for chain in dict.fromkeys(repeated):
                _erase_unused(chain)


def _before_repeating(node: fx.Node) -> fx.Node | None:
    """The `x` of `x[:, :, None].expand(batch, heads, copies, length, width).reshape(batch, -1, length, width)`."""
    source = node
    for targets in _REPEAT:
        if source.target not in targets:
            return None
        source = source.all_input_nodes[0]
    while source.target is aten.slice.Tensor and _shape(source) == _shape(source.all_input_nodes[0]):
        source = source.all_input_nodes[0]
    if source.target is not aten.unsqueeze.default or source.args[1] != 2:
        return None
    source = source.all_input_nodes[0]
    old, new = _shape(source), _shape(node)
    expanded = _shape(node.all_input_nodes[0])
    is_repeat = len(old) == 4 and [*expanded[:2], *expanded[3:]] == old and [new[0], *new[2:]] == [old[0], *old[2:]]
    return source if is_repeat else None


def _shape(node: fx.Node) -> list[object]:
    return list(map(expression_of, node.meta["val"].shape))


def _erase_unused(node: fx.Node) -> None:
    for _ in _REPEAT:
        if node.users:
            return
        unused, node = node, node.all_input_nodes[0]
        unused.graph.erase_node(unused)
