"""Attention and its gradients, in blocks of queries so that memory stays linear in the sequence length."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, opmath, widen
from xla_backend.lowering.products import contract, reduce_over
from xla_backend.lowering.shortcuts import if_finite
from xla_backend.lowering.tiling import largest_divisor, sum_over_tiles

_BLOCK = 256
_MAX_SPANS = 8
_FEW_QUERIES = 8
_MANY_QUERIES = 64
# How many scores exist at once: as many as the cache holds, unless XLA never stores them or runs on an accelerator.
_CACHED_SCORES = 2**19
_STREAMED_SCORES = 7 * 2**20
_ACCELERATOR_SCORES = 2**28
# From this release XLA's CPU compiler makes one kernel of product, softmax and product, if only the result is used.
_XLA_FUSES_SOFTMAX = jax.__version_info__ >= (0, 12)


@dataclass(frozen=True)
class Attention:
    """Takes and returns arrays of batch, head, position and feature. `mask` is added to the scores."""

    ctx: Context
    query: Array
    key: Array
    value: Array
    mask: Array | None
    causal: bool
    scale: float

    def forward(self, wants_log_total: bool) -> list[Any]:
        if not wants_log_total and (output := self._decode()) is not None:
            return [self._zeroing_blind_queries(output), None]
        widths = [self.value.shape[-1], *[1] * wants_log_total]

        def attend(fuses: bool) -> list[Array]:
            block = functools.partial(self._forward_block, wants_log_total, fuses)
            return self._over_blocks(block, [], widths, 0, _STREAMED_SCORES if fuses else _CACHED_SCORES)

        fuses = self.ctx.on_cpu and _XLA_FUSES_SOFTMAX and not wants_log_total and self.query.dtype != np.float16
        if fuses and self.causal and math.prod(self.query.shape[:3]) * self.key.shape[2] >= _CACHED_SCORES:
            # The fused kernel hides later keys by a minimum, which lets a NaN in one of them through.
            (quick,) = attend(True)
            results = [if_finite(self.key, quick, lambda: attend(False)[0])]
        else:
            results = attend(fuses and not self.causal)
        return [*map(self._zeroing_blind_queries, results), None][:2]

    def backward(self, grad: Array, output: Array, log_total: Array) -> list[Array]:
        expected = jnp.sum(widen(grad) * widen(output), -1, keepdims=True)
        extras = [grad, expected, log_total[..., None]]
        return self._over_blocks(self._backward_block, extras, [self.query.shape[-1]], 2, _CACHED_SCORES)

    def _zeroing_blind_queries(self, result: Array) -> Array:
        """A query that may see nothing gives zeros. Finding those from the mask leaves the softmax plain."""
        if self.mask is None:
            return result
        hidden = self.mask == -np.inf
        hidden = hidden | ~_visible(_positions(self.query), self.key) if self.causal else hidden
        return jnp.where(jnp.all(hidden, -1, keepdims=True), 0, result)

    def _decode(self) -> Array | None:
        """One query against a cache that has just had one row written. The cache is read as it was, not rebuilt."""
        key, value = (self.ctx.scope.patches.get(id(array)) for array in (self.key, self.value))
        is_one_query = self.query.shape[2] == 1 and self.ctx.on_cpu and not self.causal
        if not (is_one_query and key and value and key.axis == value.axis == 2):
            return None
        query, places = self._folded(self.query), lax.iota(np.int64, self.key.shape[2])
        latest = jnp.sum(widen(query) * widen(key.row), -1, keepdims=True)
        products = jnp.where(places == key.position, latest, self._product(query, key.base, -1))
        scores = self.ctx.seal(products * self.scale)
        scores = scores if self.mask is None else scores + cast(self._folded(self.mask), scores.dtype)
        weights = lax.exp(scores - jnp.max(scores, -1, keepdims=True))
        is_new = places == value.position
        quick = self._product(jnp.where(is_new, 0, weights), value.base, -2)
        quick += lax.dynamic_slice_in_dim(weights, value.position, 1, 3) * widen(value.row)

        def exact() -> Array:
            # An update in place would have XLA copy the cache ahead of the branch, taken or not.
            return self._product(weights, jnp.where(is_new[:, None], value.row, value.base), -2)

        # A weight of zero does not silence a NaN in the row that was replaced.
        output = if_finite(quick, quick, exact) / jnp.sum(weights, -1, keepdims=True)
        return output.reshape(*self.query.shape[:3], -1)

    def _folded(self, by_query: Array) -> Array:
        """With the query heads that share a key head as further rows of it."""
        (_, heads, length, _), key_heads = self.query.shape, self.key.shape[1]
        if heads == key_heads or by_query.shape[1:3] == (1, 1):
            return by_query
        kept = key_heads if by_query.shape[1] > 1 else 1
        whole = jnp.broadcast_to(by_query, (len(by_query), kept * heads // key_heads, length, by_query.shape[3]))
        return whole.reshape(len(whole), kept, -1, whole.shape[3])

    def _scores(self, query: Array, key: Array, mask: Array | None, positions: Array, fuses: bool = False) -> Array:
        is_wide, dtype = query.dtype == opmath(query.dtype), opmath(query.dtype)
        visible, infinity = _visible(positions, key) if self.causal else None, cast(np.inf, dtype)
        ceiling = jnp.where(visible, infinity, -infinity) if fuses and visible is not None else None
        query, mask = query * self.scale if is_wide else query, None if mask is None else cast(mask, dtype)
        if self.ctx.on_cpu:
            # Together, or XLA would write out the masks' broadcasts, to share them between layers.
            query, mask, ceiling = lax.optimization_barrier((query, mask, ceiling))
        scores = self._product(query, key, -1) if is_wide else self.ctx.seal(self._product(query, key, -1) * self.scale)
        scores = scores if mask is None else scores + mask
        if ceiling is not None:
            return jnp.minimum(scores, ceiling)
        return scores if visible is None else jnp.where(visible, scores, -infinity)

    def _product(self, by_query: Array, by_key: Array, key_axis: int) -> Array:
        is_decoding = key_axis == -1 and by_query.shape[2] <= _FEW_QUERIES and by_key.shape[2] >= _BLOCK
        if is_decoding and self.ctx.on_cpu and by_key.dtype == np.float32:
            # This streams through the cache once, where a matrix product would repack it.
            return jnp.sum(by_key[:, :, None] * by_query[:, :, :, None], -1)
        return contract(self.ctx, cast(by_query, by_key.dtype), by_key, -1, key_axis, batch=2)

    def _forward_block(
        self,
        wants_log_total: bool,
        fuses: bool,
        key: Array,
        value: Array,
        mask: Array | None,
        positions: Array,
        query: Array,
    ) -> list[Array]:
        scores = self._scores(query, key, mask, positions, fuses)
        top = reduce_over(self.ctx, jnp.max, scores, [3])
        weights = lax.exp(scores - top)
        total = reduce_over(self.ctx, jnp.sum, weights, [3])
        output = self._product(weights, value, -2) / total
        return [output, top + lax.log(total)] if wants_log_total else [output]

    def _backward_block(
        self, key: Array, value: Array, mask: Array | None, positions: Array, query: Array, *extras: Array
    ) -> list[Array]:
        grad, expected, log_total = extras
        weights = lax.exp(self._scores(query, key, mask, positions) - log_total)
        grad_scores = weights * (self._product(grad, value, -1) - expected) * self.scale

        def over_queries(scores: Array, features: Array) -> Array:
            # With the scores on the right, only the narrow operand and the result need transposing.
            return contract(self.ctx, features, cast(scores, features.dtype), 2, 2, batch=2).swapaxes(2, 3)

        return [self._product(grad_scores, key, -2), over_queries(grad_scores, query), over_queries(weights, grad)]

    def _over_blocks(
        self, block: Callable[..., list[Array]], extras: list[Array], widths: list[int], key_results: int, budget: int
    ) -> list[Array]:
        """Results of each of `widths` for every query, then `key_results` that are summed for every key."""
        (batch, heads, length, _), (_, key_heads, keys, _) = self.query.shape, self.key.shape
        by_key, by_query = [self.key, self.value], [self.mask, _positions(self.query), self.query, *extras]
        if length < _MANY_QUERIES:
            by_query = [None if array is None else self._folded(array) for array in by_query]
            heads, length = key_heads, length * heads // key_heads
        elif heads != key_heads:
            # XLA keeps scores in cache only if each head has keys of its own, and many queries repay the copies.
            by_key = [jnp.repeat(array, heads // key_heads, 1) for array in by_key]
        dtype, budget = opmath(self.query.dtype), budget if self.ctx.on_cpu else _ACCELERATOR_SCORES
        skips = self.causal and length == self.query.shape[2]

        parts: list[Sequence[Array]] = []
        for start, stop in _spans(length, _MAX_SPANS if skips else 1):
            seen, extent = min(stop, keys) if skips else keys, (batch, heads, stop - start)
            # Along the queries these have size 1, so that every tile shares them.
            shared = [array[:, :, None, :seen] for array in by_key]
            mask, *rest = (x if x is None or x.shape[2] == 1 else x[:, :, start:stop] for x in by_query)
            operands = [*shared, None if mask is None else mask[..., :seen], *rest]
            shapes = [(*extent, width) for width in widths] + [array.shape for array in shared[:key_results]]

            def on_tile(key: Array, value: Array, *others: Array | None) -> list[Array]:
                results = block(key[:, :, 0], value[:, :, 0], *others)
                return [*results[: len(widths)], *(result[:, :, None] for result in results[len(widths) :])]

            kinds = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
            parts.append(sum_over_tiles(on_tile, operands, kinds, extent, _tile(extent, seen, budget)))

        columns = list(zip(*parts, strict=True))
        joined = [jnp.concatenate(column, 2).reshape(*self.query.shape[:3], -1) for column in columns[: len(widths)]]
        summed = (sum(_pad_keys(part[:, :, 0], keys) for part in column) for column in columns[len(widths) :])
        by_copy = (batch, key_heads, heads // key_heads, keys, -1)
        return [*joined, *(jnp.reshape(total, by_copy).sum(2) for total in summed)]


def _spans(length: int, count: int) -> Iterator[tuple[int, int]]:
    """About `count` runs of queries, each of whole blocks or less than one. A causal run skips the keys after it."""
    whole = length // _BLOCK * _BLOCK if length >= 2 * _BLOCK else 0
    step = math.ceil(whole / _BLOCK / count) * _BLOCK
    yield from ((start, min(start + step, whole)) for start in range(0, whole, step or 1))
    if whole < length:
        yield whole, length


def _tile(extent: tuple[int, int, int], keys: int, budget: int) -> tuple[int, int, int]:
    batch, heads, length = extent
    queries = length if length % _BLOCK else _BLOCK * largest_divisor(length // _BLOCK, budget // (keys * _BLOCK))
    room = budget // (queries * keys)
    return largest_divisor(batch, room // heads), largest_divisor(heads, room), queries


def _positions(query: Array) -> Array:
    return lax.broadcasted_iota(np.int32, (1, 1, query.shape[2], 1), 2)


def _visible(positions: Array, key: Array) -> Array:
    return positions >= lax.iota(np.int32, key.shape[2])


def _pad_keys(array: Array, keys: int) -> Array:
    return jnp.pad(array, ((0, 0), (0, 0), (0, keys - array.shape[2]), (0, 0)))
