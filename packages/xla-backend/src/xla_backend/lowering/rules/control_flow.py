"""Branches and loops, as XLA's own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from xla_backend.lowering.context import Context
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.subgraphs import Subgraphs, refuse_subgraphs

higher_order = torch.ops.higher_order


def _truth(value: Any) -> Array:
    return jnp.reshape(value, ()) != 0


@lowers(higher_order.cond, refuse=functools.partial(refuse_subgraphs, repeats=False))
def _cond(ctx: Context, test: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Any]) -> Any:
    subgraphs = Subgraphs(ctx)

    def branch(subgraph: fx.GraphModule) -> tuple[list[Array], Array]:
        results, failure = subgraphs.call(subgraph, operands)
        return list(results), failure

    results, failure = lax.cond(_truth(test), lambda: branch(then), lambda: branch(otherwise))
    subgraphs.report(failure)
    return results


@lowers(higher_order.while_loop, refuse=refuse_subgraphs)
def _while_loop(
    ctx: Context, test: fx.GraphModule, body: fx.GraphModule, carried: Sequence[Array], constants: Sequence[Any]
) -> list[Array]:
    subgraphs = Subgraphs(ctx)

    def tested(values: Sequence[Array], failure: Array) -> tuple[list[Array], Array, Array]:
        goes_on, test_failure = subgraphs.call(test, [*values, *constants])
        goes_on = _truth(goes_on[0] if isinstance(goes_on, Sequence) else goes_on)
        failure = jnp.where(failure > 0, failure, test_failure)
        # A failed check ends the loop, which might otherwise never stop.
        return list(values), goes_on & (failure == 0), failure

    results, _, failure = lax.while_loop(
        lambda state: state[1],
        lambda state: tested(*subgraphs.call(body, [*state[0], *constants])),
        tested(carried, jnp.zeros((), np.int32)),
    )
    subgraphs.report(failure)
    return results


@lowers(higher_order.scan, refuse=refuse_subgraphs)
def _scan(
    ctx: Context, body: fx.GraphModule, carried: Sequence[Array], inputs: Sequence[Array], constants: Sequence[Any]
) -> list[Array]:
    subgraphs = Subgraphs(ctx)

    def step(values: list[Array], slices: list[Array]) -> tuple[list[Array], tuple[list[Array], Array]]:
        results, failure = subgraphs.call(body, [*values, *slices, *constants])
        return list(results[: len(carried)]), (list(results[len(carried) :]), failure)

    scan: Any = lax.scan
    last, (stacked, failures) = scan(step, list(carried), list(inputs))
    subgraphs.report(failures)
    return [*last, *stacked]


@lowers(higher_order.map_impl, refuse=refuse_subgraphs)
def _map(ctx: Context, body: fx.GraphModule, inputs: Sequence[Array], constants: Sequence[Any]) -> list[Array]:
    return _scan(ctx, body, [], inputs, constants)
