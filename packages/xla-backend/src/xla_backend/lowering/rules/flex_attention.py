"""`flex_attention`: attention whose scores and mask are the user's own functions of the indices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from xla_backend.lowering import tuning
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, opmath
from xla_backend.lowering.kernels.products import contract
from xla_backend.lowering.kernels.tiling import largest_divisor, sum_over_tiles
from xla_backend.lowering.registry import lowers
from xla_backend.lowering.subgraphs import Subgraphs, refuse_subgraphs


def _for_each_score(
    subgraphs: Subgraphs, function: fx.GraphModule, scalars: Sequence[Array], captured: Sequence[Any]
) -> Any:
    """Apply a function of scalars to four-dimensional arrays that broadcast against each other."""

    def one(*values: Array) -> tuple[Array, Array]:
        result, failure = subgraphs.call(function, [*values, *captured])
        return jnp.asarray(result[0] if isinstance(result, Sequence) else result), failure

    mapped = one
    for dim in reversed(range(4)):
        if any(array.shape[dim] > 1 for array in scalars):
            mapped = jax.vmap(mapped, [0 if array.shape[dim] > 1 else None for array in scalars])
    shape = jnp.broadcast_shapes(*(array.shape for array in scalars))
    return [result.reshape(shape) for result in mapped(*map(jnp.squeeze, scalars))]


@lowers(torch.ops.higher_order.flex_attention, refuse=refuse_subgraphs)
def _flex_attention(
    ctx: Context,
    query: Array,
    key: Array,
    value: Array,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> list[Array]:
    """As in eager, the mask's own function decides what is seen, and its table of blocks is not read."""
    batch, heads, length, _ = query.shape
    key, value = (jnp.repeat(array, heads // array.shape[1], 1)[:, :, None] for array in (key, value))
    keys, dtype = key.shape[3], opmath(query.dtype)
    subgraphs = Subgraphs(ctx)

    def block(query: Array, key: Array, value: Array, *indices: Array) -> list[Array]:
        key, value = (jnp.broadcast_to(x[:, :, 0], (*query.shape[:2], *x.shape[3:])) for x in (key, value))
        indices = (*indices, lax.broadcasted_iota(np.int32, (1, 1, 1, keys), 3))
        scores = ctx.seal(contract(ctx, query, key, -1, -1, batch=2) * scale)
        scores, score_failures = _for_each_score(subgraphs, score_mod, [scores, *indices], score_captures)
        seen, mask_failures = _for_each_score(subgraphs, block_mask[-1], indices, mask_captures)
        scores = jnp.where(seen, cast(scores, dtype), -np.inf)
        top = jnp.max(scores, -1, keepdims=True)
        weights = lax.exp(scores - jnp.where(top == -np.inf, 0, top))
        total = jnp.sum(weights, -1, keepdims=True)
        output = contract(ctx, cast(weights, value.dtype), value, -1, -2, batch=2) / jnp.where(total == 0, 1, total)
        failures = cast(jnp.max(jnp.maximum(score_failures, mask_failures), -1, keepdims=True), dtype)
        # The operator reports these two as powers of 2.
        return [output, (top + lax.log(total)) / math.log(2), top / math.log(2), failures]

    extent = (batch, heads, length)
    indices = [
        lax.iota(np.int32, size).reshape([-1 if d == dim else 1 for d in range(4)]) for dim, size in enumerate(extent)
    ]
    queries = largest_divisor(length, max(tuning.FLEX_ATTENTION_SCORES // keys, 1))
    tile = (
        (1, largest_divisor(heads, tuning.FLEX_ATTENTION_SCORES // (keys * queries)), queries)
        if ctx.on_cpu
        else (batch, heads, queries)
    )
    kinds = [jax.ShapeDtypeStruct((*extent, width), dtype) for width in (value.shape[-1], 1, 1, 1)]
    *results, failures = sum_over_tiles(block, [query, key, value, *indices], kinds, extent, tile)
    subgraphs.report(failures)
    return results[: len(ctx.shapes)]
