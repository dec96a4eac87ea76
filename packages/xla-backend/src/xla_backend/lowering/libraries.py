"""Which of XLA's two libraries multiplies a program's matrices on the CPU. XLA takes one choice for a whole program.

YNNPACK is even across forms and types. With AVX2, Eigen is a tenth to a fifth faster where neither operand is
transposed, and up to twice as slow where one is.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import fx

from xla_backend.graph.multiply_adds import multiply_add_factors
from xla_backend.graph.nodes import arguments, packet_of, packets_named, tensors_in
from xla_backend.lowering import tuning
from xla_backend.lowering.miscompiles import LIBRARY_REDUCTIONS
from xla_backend.lowering.target import Target

aten = torch.ops.aten

_WITHOUT_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION,LIBRARY_FUSION_TYPE_REDUCE"
_LINEAR = packets_named("mm addmm")
_UNCOUNTED = packets_named("_grouped_mm mkldnn_rnn_layer mkldnn_rnn_layer_backward")
_PER_ELEMENT = 8


def with_best_library(target: Target, module: fx.GraphModule) -> Target:
    # Attention stays with YNNPACK only where that takes reductions, and with them the products around.
    if not (target.on_cpu and target.has_only_avx2) or LIBRARY_REDUCTIONS.affects(target):
        return target
    if any(map(_needs_ynnpack, module.graph.nodes)):
        return target
    costs = {node: cost for node in module.graph.nodes if (cost := _cost(node))}
    suited = sum(cost for node, cost in costs.items() if _suits_eigen(node))
    return dataclasses.replace(target, multiplies_by_eigen=suited > tuning.MIN_EIGEN_SHARE * sum(costs.values()))


def library_flags(target: Target) -> dict[str, Any]:
    return {"xla_cpu_experimental_ynn_fusion_type": _WITHOUT_PRODUCTS} if target.multiplies_by_eigen else {}


def _suits_eigen(node: fx.Node) -> bool:
    if tensors_in(node)[0].dtype != torch.float32:
        return False
    if packet_of(node) in _LINEAR:
        left, right = _operands(node)[-2:]
        is_plain = right.is_contiguous() and left.is_contiguous() and len(left) >= tuning.MIN_EIGEN_ROWS
        return is_plain or (right.T.is_contiguous() and len(left) in tuning.EIGEN_SWAPPED_ROWS)
    if packet_of(node) is aten.convolution:
        weight = _operands(node)[1]
        return math.prod(weight.shape[2:]) == 1 and weight.stride(0) == 1 and arguments(node)["groups"] == 1
    return False


def _needs_ynnpack(node: fx.Node) -> bool:
    """For its narrow types, or for products that `_cost` cannot see, as in a loop or a custom operator."""
    is_narrow = any(tensor.dtype.itemsize < 4 and tensor.dtype != torch.bool for tensor in tensors_in(node))
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return is_narrow or is_foreign or packet_of(node) in _UNCOUNTED


def _cost(node: fx.Node) -> float:
    """In multiply-adds, of which reading an operand's element takes as long as several."""
    operands, results = _operands(node), tensors_in(node)
    if packet_of(node) is aten.convolution and operands[1].shape[1] == 1:
        return 0  # A depthwise one is no product.
    factors = results and multiply_add_factors(node, [tensor.shape for tensor in operands], results[0].shape)
    return math.prod(factors) + _PER_ELEMENT * sum(tensor.numel() for tensor in operands) if factors else 0


def _operands(node: fx.Node) -> list[torch.Tensor]:
    """In the schema's order, whether they were given by position or by name."""
    return tensors_in(list(arguments(node).values())) if packet_of(node) else []
