"""The fused LSTM layer that `nn.LSTM` becomes on the CPU, as a loop."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import widen
from xla_backend.lowering.helpers import aten, pull_back
from xla_backend.lowering.kernels.products import contract
from xla_backend.lowering.registry import lowers

_State = tuple[Array, Array]


def _layer(ctx: Context, reverse: bool, *operands: Array) -> tuple[Array, Array, Array]:
    """Time is the first dimension, whatever the operator's `batch_first` says."""
    x, input_weight, hidden_weight, bias, hidden, cell = map(widen, operands)

    def step(state: _State, drive: Array) -> tuple[_State, Array]:
        input_gate, forget_gate, cell_gate, output_gate = jnp.split(
            drive + contract(ctx, state[0], hidden_weight, -1, 1), 4, -1
        )
        cell = lax.logistic(forget_gate) * state[1] + lax.logistic(input_gate) * lax.tanh(cell_gate)
        hidden = lax.logistic(output_gate) * lax.tanh(cell)
        return (hidden, cell), hidden

    start = (hidden.reshape(hidden.shape[-2:]), cell.reshape(cell.shape[-2:]))
    last, outputs = lax.scan(step, start, contract(ctx, x, input_weight, -1, 1) + bias, reverse=reverse)
    return outputs, last[0].reshape(hidden.shape), last[1].reshape(cell.shape)


def _with_one_bias(operands: tuple[Array, ...], has_biases: bool) -> tuple[Array, ...]:
    x, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = map(widen, operands)
    bias = input_bias + hidden_bias if has_biases else jnp.zeros(len(input_weight), x.dtype)
    return x, input_weight, hidden_weight, bias, hidden, cell


@lowers(aten.mkldnn_rnn_layer.default)
def _lstm(ctx: Context, *args: Any) -> list[Any]:
    reverse, _batch_sizes, _mode, _width, _layers, has_biases, *_ = args[7:]
    return [*_layer(ctx, reverse, *_with_one_bias(args[:7], has_biases)), 0]


@lowers(aten.mkldnn_rnn_layer_backward.default)
def _lstm_backward(ctx: Context, *args: Any) -> list[Any]:
    results, grads, (reverse, _mode, _width, _layers, has_biases, *_) = args[7:10], args[10:13], args[13:]
    grads = tuple(jnp.zeros_like(y) if grad is None else grad for y, grad in zip(results, grads, strict=True))
    operands = _with_one_bias(args[:7], has_biases)
    *products, bias, hidden, cell = pull_back(lambda *operands: _layer(ctx, reverse, *operands), grads, *operands)
    return [*products, *[bias if has_biases else 0] * 2, hidden, cell]
