"""The fused recurrent cells and dropout that torch has on CUDA only.

Each workspace is laid out as torch's kernel has it, since the other pass may run in eager.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.graph.nodes import arguments
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import widen
from xla_backend.lowering.helpers import aten, unit_uniform
from xla_backend.lowering.registry import lowers


def _biased(gates: Array, bias: Array | None) -> Array:
    return widen(gates) if bias is None else widen(gates) + widen(bias)


@lowers(aten._thnn_fused_lstm_cell.default)
def _lstm_cell(
    ctx: Context, from_input: Array, from_hidden: Array, cell: Array, input_bias: Any, hidden_bias: Any
) -> list[Array]:
    input_gate, forget_gate, cell_gate, output_gate = jnp.split(
        _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias), 4, 1
    )
    input_gate, forget_gate, output_gate = map(lax.logistic, (input_gate, forget_gate, output_gate))
    cell_gate = lax.tanh(cell_gate)
    cell = forget_gate * widen(cell) + input_gate * cell_gate
    return [output_gate * lax.tanh(cell), cell, jnp.concatenate([input_gate, forget_gate, cell_gate, output_gate], 1)]


@lowers(aten._thnn_fused_lstm_cell_backward_impl.default)
def _lstm_cell_backward(
    ctx: Context, grad_hidden: Any, grad_cell: Any, old: Array, new: Array, workspace: Array, has_bias: bool
) -> list[Any]:
    input_gate, forget_gate, cell_gate, output_gate = jnp.split(widen(workspace), 4, 1)
    grad_hidden, grad_cell = (0 if grad is None else widen(grad) for grad in (grad_hidden, grad_cell))
    squashed = lax.tanh(widen(new))
    grad_cell = grad_cell + grad_hidden * output_gate * (1 - squashed**2)
    by_gate = [
        grad_cell * cell_gate * input_gate * (1 - input_gate),
        grad_cell * widen(old) * forget_gate * (1 - forget_gate),
        grad_cell * input_gate * (1 - cell_gate**2),
        grad_hidden * squashed * output_gate * (1 - output_gate),
    ]
    gates = jnp.concatenate(by_gate, 1)
    return [gates, grad_cell * forget_gate, gates.sum(0) if has_bias else None]


@lowers(aten._thnn_fused_gru_cell.default)
def _gru_cell(
    ctx: Context, from_input: Array, from_hidden: Array, hidden: Array, input_bias: Any, hidden_bias: Any
) -> list[Array]:
    driven, recalled = (
        jnp.split(_biased(from_input, input_bias), 3, 1),
        jnp.split(_biased(from_hidden, hidden_bias), 3, 1),
    )
    reset, update = lax.logistic(driven[0] + recalled[0]), lax.logistic(driven[1] + recalled[1])
    candidate, hidden = lax.tanh(driven[2] + reset * recalled[2]), widen(hidden)
    return [
        candidate + update * (hidden - candidate),
        jnp.concatenate([reset, update, candidate, hidden, recalled[2]], 1),
    ]


@lowers(aten._thnn_fused_gru_cell_backward.default)
def _gru_cell_backward(ctx: Context, grad: Array, workspace: Array, has_bias: bool) -> list[Any]:
    grad, (reset, update, candidate, hidden, recalled) = widen(grad), jnp.split(widen(workspace), 5, 1)
    grad_candidate = grad * (1 - update) * (1 - candidate**2)
    shared = [grad_candidate * recalled * reset * (1 - reset), grad * (hidden - candidate) * update * (1 - update)]
    gates = [jnp.concatenate([*shared, last], 1) for last in (grad_candidate, grad_candidate * reset)]
    return [*gates, grad * update, *(side.sum(0) if has_bias else None for side in gates)]


@lowers(
    aten._fused_dropout.default,
    refuse=lambda node: None if arguments(node)["generator"] is None else "it draws from a generator of its own",
)
def _fused_dropout(ctx: Context, x: Array, chance_kept: float, _generator: None) -> list[Array]:
    kept = unit_uniform(ctx, x.shape, np.dtype(np.float32)) < chance_kept
    return [_masked_scale(ctx, x, kept, 1 / chance_kept), kept]


@lowers(aten._masked_scale.default)
def _masked_scale(ctx: Context, x: Array, mask: Array, scale: float) -> Array:
    return widen(x) * (mask != 0) * scale
