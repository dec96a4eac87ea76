"""How many multiply-adds a product, a convolution or attention takes."""

from collections.abc import Sequence

import torch
from torch import fx

from xla_backend.graph.nodes import arguments, packet_of

aten = torch.ops.aten


def multiply_add_factors[Size](
    node: fx.Node, operands: Sequence[Sequence[Size]], result: Sequence[Size]
) -> tuple[Size | int, ...] | None:
    """From the shapes of its tensor operands and of its first result. None for any other operator."""
    packet = packet_of(node)
    if packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        return (*result, operands[-1][-2])
    if packet is aten.convolution:
        return (*result, *operands[1][1:])
    if packet is aten.convolution_backward:
        return (2, *operands[0], *operands[2][1:])
    if packet and "query" in arguments(node):
        is_backward = "out" in arguments(node)
        query, key = operands[is_backward : is_backward + 2]
        return (5 if is_backward else 2, *query, key[2])
    return None
