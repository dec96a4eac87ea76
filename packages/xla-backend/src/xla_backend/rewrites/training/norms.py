"""Lets the backward pass normalise again from a norm's input and statistics, which it saves in any case."""

import operator

import torch
from torch import fx

from xla_backend._compat._torch import fake_mode_of
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments
from xla_backend.graph.symbols import frozen_value

aten = torch.ops.aten

_BATCH_NORM = aten._native_batch_norm_legit_functional.default


def expose_normalisation(joint: fx.GraphModule) -> None:
    """Compute each norm's result by elementwise operators, since torch's cut recomputes those and never a norm."""
    graph, mode = joint.graph, fake_mode_of(joint.graph)
    for target in (aten.native_layer_norm.default, _BATCH_NORM):
        for norm in graph.find_nodes(op="call_function", target=target):
            items = {user.args[1]: user for user in norm.users if user.target is operator.getitem}
            if not items.keys() >= {0, 1, 2} or arguments(norm).get("training") is False:
                continue
            result, mean, scale = items[0], items[1], items[2]
            # Statistics in half precision are rounded, and would not give the same result.
            if mean.meta["val"].itemsize < 4:
                continue
            norm.append(mean)
            norm.append(scale)
            emit = Replacement(result, mode)
            normalised = _normalised(emit, norm, mean, scale)
            if frozen_value(normalised) != frozen_value(result):
                emit.abandon()
                continue
            for node in emit.emitted:
                node.meta = {**result.meta, "val": node.meta["val"]}
            emit.commit(normalised)


def _normalised(emit: Replacement, norm: fx.Node, mean: fx.Node, scale: fx.Node) -> fx.Node:
    given = arguments(norm)
    x = given["input"]
    y = emit.cast(x, mean.meta["val"].dtype)
    steps = (aten.sub, mean), (aten.mul, scale), (aten.mul, given["weight"]), (aten.add, given["bias"])
    for op, operand in steps:
        if operand is not None and norm.target is _BATCH_NORM:
            operand = emit(aten.view.default, operand, [-1, *[1] * (x.meta["val"].ndim - 2)])
        y = y if operand is None else emit(op.Tensor, y, operand)
    return emit.cast(y, x.meta["val"].dtype)
