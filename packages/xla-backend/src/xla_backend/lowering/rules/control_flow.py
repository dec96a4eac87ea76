"""Branches and loops, as XLA's own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import fx

from xla_backend.lowering.context import Context
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.subgraphs import call, refuse_subgraphs

higher_order = torch.ops.higher_order


def _truth(value: Any) -> Array:
    return jnp.reshape(value, ()) != 0


@lowers(higher_order.cond, refuse=functools.partial(refuse_subgraphs, repeats=False))
def _cond(ctx: Context, test: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Any]) -> Any:
    def branch(subgraph: fx.GraphModule) -> tuple[list[Array], Array]:
        results, passed = call(ctx, subgraph, operands)
        return list(results), passed

    results, passed = lax.cond(_truth(test), lambda: branch(then), lambda: branch(otherwise))
    ctx.check(passed)
    return results


@lowers(higher_order.while_loop, refuse=refuse_subgraphs)
def _while_loop(
    ctx: Context, test: fx.GraphModule, body: fx.GraphModule, carried: Sequence[Array], constants: Sequence[Any]
) -> list[Array]:
    State = tuple[list[Array], Array, Array]

    def tested(values: Sequence[Array], passed: Array) -> State:
        goes_on, test_passed = call(ctx, test, [*values, *constants])
        return list(values), _truth(goes_on[0] if isinstance(goes_on, Sequence) else goes_on), passed & test_passed

    # A failed check ends the loop, which might otherwise never stop.
    results, _, passed = lax.while_loop(
        lambda state: state[1] & state[2],
        lambda state: tested(*call(ctx, body, [*state[0], *constants])),
        tested(carried, jnp.asarray(True)),
    )
    ctx.check(passed)
    return results


@lowers(higher_order.scan, refuse=refuse_subgraphs)
def _scan(
    ctx: Context, body: fx.GraphModule, carried: Sequence[Array], inputs: Sequence[Array], constants: Sequence[Any]
) -> list[Array]:
    def step(values: list[Array], slices: list[Array]) -> tuple[list[Array], tuple[list[Array], Array]]:
        results, passed = call(ctx, body, [*values, *slices, *constants])
        return list(results[: len(carried)]), (list(results[len(carried) :]), passed)

    scan: Any = lax.scan
    last, (stacked, passed) = scan(step, list(carried), list(inputs))
    ctx.check(passed)
    return [*last, *stacked]


@lowers(higher_order.map_impl, refuse=refuse_subgraphs)
def _map(ctx: Context, body: fx.GraphModule, inputs: Sequence[Array], constants: Sequence[Any]) -> list[Array]:
    return _scan(ctx, body, [], inputs, constants)
