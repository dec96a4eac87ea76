"""Keeps XLA's algebraic simplifier from changing results."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import fx

from xla_backend.lowering.dtypes import is_float
from xla_backend.nodes import is_view, packet_of

aten = torch.ops.aten

# XLA's simplifier merges each of these operators with those that feed it, by identities such as log(exp(x)) = x
# and (x / y) / z = x / (y * z). They do not hold once a value overflows, underflows or is rounded.
_MERGED_WITH = {
    aten.log: (aten.exp, aten.pow, aten.sqrt, aten.rsqrt),
    aten.sqrt: (aten.mul, aten.pow),
    aten.rsqrt: (aten.pow, aten.reciprocal, aten.div),
    aten.pow: (aten.exp, aten.pow, aten.mul),
    aten.mul: (aten.exp, aten.rsqrt, aten.abs),
    aten.div: (aten.div, aten.reciprocal, aten.exp, aten.pow, aten.rsqrt, aten.sigmoid),
    aten.reciprocal: (aten.div, aten.reciprocal, aten.exp, aten.pow, aten.rsqrt),
}
# And it folds the numbers in (x + a) + b and (x * a) * b.
_FOLDED_TOGETHER = ({aten.add, aten.sub}, {aten.mul, aten.div})


def would_merge(node: fx.Node) -> bool:
    sources = [_producer(source) for source in node.all_input_nodes]
    packet = packet_of(node)
    if packet is aten.mul and len(sources) == 2 and packet_of(sources[0]) is not packet_of(sources[1]):
        return False
    if any(packet_of(source) in _MERGED_WITH.get(packet, ()) for source in sources):
        return True
    return len(sources) == 1 and any(
        {packet, packet_of(sources[0])} <= group and len(sources[0].all_input_nodes) == 1 for group in _FOLDED_TOGETHER
    )


def _producer(node: fx.Node) -> fx.Node:
    while node.all_input_nodes and (is_view(node) or node.target is aten.clone.default):
        node = node.all_input_nodes[0]
    return node


def sealed(value: Any) -> Any:
    """The same value, in a form that the simplifier cannot see through and, unlike a barrier, fusion can."""
    return jnp.where(value != value, np.nan, value) if isinstance(value, Array) and is_float(value.dtype) else value


def divide(x: Array, y: Array) -> Array:
    """XLA multiplies by the rounded reciprocal of a divisor that is constant or broadcast, so make it neither."""
    if not isinstance(x, Array) or (isinstance(y, Array) and y.size >= x.size):
        return jnp.divide(x, y)
    is_power_of_two = not isinstance(y, Array) and is_float(y.dtype) and abs(math.frexp(y)[0]) == 0.5
    return x / (y if is_power_of_two else jnp.where(x != x, x, y))
