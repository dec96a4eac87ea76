"""Walk an ATen graph, applying each node's rule to JAX tracers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import fx

from xla_backend._torch import OpOverload
from xla_backend.interpreting import interpret_graph
from xla_backend.lowering.context import Context, Scope
from xla_backend.lowering.dtypes import JAX_DTYPES, cast
from xla_backend.lowering.fusion import settled
from xla_backend.lowering.registry import rule_for, user_rules
from xla_backend.nodes import all_nodes, split_arguments, tensors_at


def refusal(node: fx.Node) -> str | None:
    """Why the node cannot be lowered, or None."""
    rule = rule_for(node.target)
    if rule is None:
        return "it has no lowering"
    if foreign := {tensor.dtype for tensor in tensors_at(node)} - JAX_DTYPES.keys():
        return f"XLA has no {foreign.pop()}"
    return rule.refuse(node) if rule.refuse else None


def interpret(module: fx.GraphModule, inputs: Sequence[Any], scope: Scope) -> Any:
    def apply(node: fx.Node, operand: Callable[[fx.Node], Any]) -> Any:
        if scope.constants.issuperset(node.all_input_nodes):
            scope.constants.add(node)
        # Another compiler is told which line each operation came from; see `emit`.
        with contextlib.nullcontext() if scope.target.is_tuned else jax.named_scope(f"node:{node.name}"):
            return settled(scope, node, _lower(Context(node, scope), operand))

    return interpret_graph(module, inputs, apply)


def _lower(ctx: Context, operand: Callable[[fx.Node], Any]) -> Any:
    node, rule = ctx.node, rule_for(ctx.node.target)
    assert rule
    expected = node.meta.get("val")
    if isinstance(expected, torch.Tensor) and not expected.numel():
        return jnp.zeros(ctx.shape, ctx.dtype)
    if isinstance(expected, list | tuple) and all(isinstance(x, torch.Tensor) and not x.numel() for x in expected):
        return [_conform(ctx, 0, tensor) for tensor in expected]
    args, kwargs = list(node.args), dict(node.kwargs)
    if isinstance(node.target, OpOverload):
        args, given = split_arguments(node)
        kwargs = {name: value for name, value in given.items() if rule.keywords(name)}
    args, kwargs = fx.node.map_arg((args, kwargs), operand)
    result = rule.lower(ctx, *args, **kwargs)
    if isinstance(expected, list | tuple):
        return [_conform(ctx, *pair) for pair in zip(result, expected, strict=True)]
    return _conform(ctx, result, expected)


def _conform(ctx: Context, result: Any, expected: Any) -> Any:
    """Give a rule's result the dtype and shape that eager's has."""
    if result is None or not isinstance(expected, torch.Tensor):
        return result
    dtype, shape = JAX_DTYPES[expected.dtype], tuple(expected.shape)
    if not expected.numel():
        return jnp.zeros(shape, dtype)
    if not isinstance(result, Array):
        result = jnp.asarray(cast(result, dtype))
    elif result.dtype != dtype or result.weak_type:
        result = ctx.map(lambda array: cast(array, dtype), result)
    if result.shape == shape:
        return result
    if [size for size in result.shape if size != 1] == [size for size in shape if size != 1]:
        return ctx.layouts.reshape(result, shape)
    return jnp.broadcast_to(result, shape)


def uses_user_rules(module: fx.GraphModule) -> bool:
    return any(node.target in user_rules for node in all_nodes(module))
