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

from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import barrier
from xla_backend.lowering.context import Context
from xla_backend.lowering.dtypes import cast, opmath, widen
from xla_backend.lowering.kernels.if_finite import if_finite
from xla_backend.lowering.kernels.products import contract, reduce_over
from xla_backend.lowering.kernels.tiling import largest_divisor, sum_over_tiles
from xla_backend.lowering.miscompiles import LIBRARY_REDUCTIONS

_EAGERS_KEY_BLOCK = 512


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
    wants_logsumexp: bool = False
    kept: Array | None = None
    """With dropout, whether each weight is kept, and then what it is multiplied by."""
    kept_scale: float = 1.0

    def in_blocks(self) -> list[Any]:
        """The output and, if it is wanted, the logsumexp. So for the other methods."""
        return [*self._attend(fuses=False), None][:2]

    def can_fuse(self) -> bool:
        """XLA's CPU library makes one kernel of product, softmax and product, if only the result is used."""
        has_kernel = self.ctx.on_cpu and not LIBRARY_REDUCTIONS.affects(self.ctx.target)
        return has_kernel and self.kept is None and not self.wants_logsumexp and self.query.dtype != np.float16

    def suits_fusing(self) -> bool:
        return self.can_fuse() and (not self.causal or self._is_long)

    def fused(self) -> list[Any]:
        (output,) = self._attend(fuses=True)
        if self.causal or self._streams:
            # A minimum hides later keys, and lets a NaN in one through. A bare softmax of only -inf is NaN too.
            output = if_finite(output, output, lambda: self._attend(fuses=False)[0])
        return [output, None]

    @property
    def _is_long(self) -> bool:
        return math.prod(self.query.shape[:3]) * self.key.shape[2] >= tuning.CACHED_SCORES

    @property
    def _streams(self) -> bool:
        """XLA takes one pass over the scores only for a bare softmax, which a mask could leave without a key."""
        return self._is_long and self.mask is None

    def _attend(self, *, fuses: bool) -> list[Array]:
        widths = [self.value.shape[-1], 1] if self.wants_logsumexp else [self.value.shape[-1]]
        budget = tuning.STREAMED_SCORES if fuses else tuning.CACHED_SCORES
        return self._over_blocks(functools.partial(self._forward_block, fuses), [self.kept], widths, 0, budget)

    def backward(self, grad: Array, output: Array, logsumexp: Array) -> list[Array]:
        expected = jnp.sum(widen(grad) * widen(output), -1, keepdims=True)
        extras = [grad, expected, logsumexp[..., None], self.kept]
        return self._over_blocks(self._backward_block, extras, [self.query.shape[-1]], 2, tuning.CACHED_SCORES)

    def suits_decoding(self) -> bool:
        patches = (self.ctx.scope.patches.get(id(array)) for array in (self.key, self.value))
        is_one_query = self.query.shape[2] == 1 and not self.causal and not self.wants_logsumexp and self.kept is None
        return self.ctx.on_cpu and is_one_query and all(patch and patch.axis == 2 for patch in patches)

    def decode(self) -> list[Any]:
        """One query against a cache that has just had one row written. The cache is read as it was, not rebuilt."""
        key, value = (self.ctx.scope.patches[id(array)] for array in (self.key, self.value))
        query, places = self._folded(self.query), lax.iota(np.int64, self.key.shape[2])
        latest = jnp.sum(widen(query) * widen(key.row), -1, keepdims=True)
        read_keys, read_values = self._cache_readers(query, key.base, value.base)
        products = jnp.where(places == key.position, latest, read_keys())
        scores = self.ctx.seal(products * self.scale)
        scores = scores if self.mask is None else scores + cast(self._folded(self.mask), scores.dtype)
        weights, _, total = self._unnormalised_softmax(scores)
        is_new = places == value.position
        quick = read_values(jnp.where(is_new, 0, weights))
        quick += lax.dynamic_slice_in_dim(weights, value.position, 1, 3) * widen(value.row)

        def exact() -> Array:
            # An update in place would have XLA copy the cache ahead of the branch, taken or not.
            return self._product(weights, jnp.where(is_new[:, None], value.row, value.base), -2)

        # A weight of zero does not silence a NaN in the row that was replaced.
        output = if_finite(quick, quick, exact) / total
        return [output.reshape(*self.query.shape[:3], -1), None]

    def _cache_readers(
        self, query: Array, keys: Array, values: Array
    ) -> tuple[Callable[[], Array], Callable[[Array], Array]]:
        """The two products with a cache. Blocks after the last key that the mask shows are not read."""
        length = keys.shape[2]
        size = max(tuning.CACHE_BLOCK, 2 ** (length // tuning.MAX_CACHE_BLOCKS).bit_length())
        if self.mask is None or length < 3 * size:
            return lambda: self._product(query, keys, -1), lambda weights: self._product(weights, values, -2)
        is_shown = jnp.broadcast_to(jnp.any(self.mask != -np.inf, (0, 1, 2)), (length,))
        count = jnp.max(jnp.where(is_shown, lax.iota(np.int32, length), 0)) // size + 1

        def block(array: Array, index: Array, axis: int) -> Array:
            # The last block is moved back to fit.
            return lax.dynamic_slice_in_dim(array, index * size, size, axis, allow_negative_indices=False)

        def score(index: Array, scores: Array) -> Array:
            part = contract(self.ctx, query, block(keys, index, 2), -1, -1, batch=2)
            return lax.dynamic_update_slice_in_dim(scores, part, index * size, 3, allow_negative_indices=False)

        def read_values(weights: Array) -> Array:
            def add(index: Array, total: Array) -> Array:
                is_new = block(lax.iota(np.int32, length), index, 0) >= index * size
                return total + self._product(
                    jnp.where(is_new, block(weights, index, 3), 0), block(values, index, 2), -2
                )

            return lax.fori_loop(0, count, add, blank(values.shape[3]))  # type: ignore[no-any-return]

        def blank(width: int) -> Array:
            return jnp.zeros((*query.shape[:3], width), opmath(query.dtype))

        return lambda: lax.fori_loop(0, count, score, blank(length)), read_values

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
            query, mask, ceiling = barrier((query, mask, ceiling))
        scores = self._product(query, key, -1) if is_wide else self.ctx.seal(self._product(query, key, -1) * self.scale)
        scores = scores if mask is None else scores + mask
        if ceiling is not None:
            return jnp.minimum(scores, ceiling)
        return scores if visible is None else jnp.where(visible, scores, -infinity)

    def _product(self, by_query: Array, by_key: Array, key_axis: int) -> Array:
        is_decoding = by_query.shape[2] <= tuning.MAX_DECODING_QUERIES and by_key.shape[2] >= tuning.QUERY_BLOCK
        if is_decoding and self.ctx.target.is_tuned and self.ctx.target.platform == "cuda":
            # A sum reads the cache where it lies, through the selection of its new row. A product would have it stored.
            spread = jnp.expand_dims(widen(by_query), -2 if key_axis == -1 else -1)
            return jnp.sum(widen(by_key)[:, :, None] * spread, key_axis)
        if is_decoding and key_axis == -1 and self.ctx.on_cpu and by_key.dtype == np.float32:
            # This streams through the cache once, where a matrix product would repack it.
            return jnp.sum(by_key[:, :, None] * by_query[:, :, :, None], -1)
        return contract(self.ctx, cast(by_query, by_key.dtype), by_key, -1, key_axis, batch=2)

    def _forward_block(
        self,
        fuses: bool,
        key: Array,
        value: Array,
        mask: Array | None,
        positions: Array,
        query: Array,
        kept: Array | None,
    ) -> list[Array]:
        scores = self._scores(query, key, mask, positions, fuses)
        if fuses and self._streams:
            weights = lax.exp(scores - jnp.max(scores, 3, keepdims=True))
            return [self._product(weights, value, -2) / jnp.sum(weights, 3, keepdims=True)]
        weights, top, total = self._unnormalised_softmax(scores)
        output = self._product(self._dropped(weights, kept), value, -2) / total
        return [output, jnp.where(top == -np.inf, 0, top) + lax.log(total)] if self.wants_logsumexp else [output]

    def _dropped(self, by_key: Array, kept: Array | None) -> Array:
        return by_key if kept is None else by_key * cast(kept[..., : by_key.shape[3]], by_key.dtype) * self.kept_scale

    def _unnormalised_softmax(self, scores: Array) -> tuple[Array, Array, Array]:
        """The weights, the largest score and the weights' sum. A query that sees nothing gets zeros, not NaN."""
        top = reduce_over(self.ctx, jnp.max, scores, [3])
        weights = lax.exp(scores - jnp.maximum(top, np.finfo(top.dtype).min))
        total = reduce_over(self.ctx, jnp.sum, weights, [3])
        return weights, top, jnp.where(total == 0, 1, total) if self.wants_logsumexp else jnp.maximum(total, 0.5)

    def _backward_block(
        self, key: Array, value: Array, mask: Array | None, positions: Array, query: Array, *extras: Array
    ) -> list[Array]:
        grad, expected, logsumexp, kept = extras
        weights = lax.exp(self._scores(query, key, mask, positions) - logsumexp)
        grad_scores = weights * (self._dropped(self._product(grad, value, -1), kept) - expected) * self.scale

        def over_queries(scores: Array, features: Array) -> Array:
            # With the scores on the right, only the narrow operand and the result need transposing.
            return contract(self.ctx, features, cast(scores, features.dtype), 2, 2, batch=2).swapaxes(2, 3)

        grad_value = over_queries(self._dropped(weights, kept), grad)
        return [self._product(grad_scores, key, -2), over_queries(grad_scores, query), grad_value]

    def _over_blocks(
        self, block: Callable[..., list[Array]], extras: list[Any], widths: list[int], key_results: int, budget: int
    ) -> list[Array]:
        """Call `block(key, value, mask, positions, query, *extras)` on tiles of at most `budget` scores.

        Its first results have a row for each query, and are as wide as `widths`. Its last `key_results` have a row for
        each key, and are summed over the tiles.
        """
        (batch, heads, length, _), (_, key_heads, keys, _) = self.query.shape, self.key.shape
        by_key, by_query = [self.key, self.value], [self.mask, _positions(self.query), self.query, *extras]
        if length < tuning.MIN_QUERIES_FOR_REPEATED_KEYS:
            by_query = [None if array is None else self._folded(array) for array in by_query]
            heads, length = key_heads, length * heads // key_heads
        elif heads != key_heads:
            # XLA keeps scores in cache only if each head has keys of its own, and many queries repay the copies.
            by_key = [jnp.repeat(array, heads // key_heads, 1) for array in by_key]
        spans = tuning.MAX_CAUSAL_SPANS
        if self.ctx.target.platform == "cuda":
            budget, spans = tuning.CUDA_SCORES, tuning.MAX_CUDA_CAUSAL_SPANS
        elif not self.ctx.on_cpu:
            budget = tuning.ACCELERATOR_SCORES
        skips = self.causal and length == self.query.shape[2]

        parts = []
        for span in _spans(length, spans if skips else 1):
            seen = min(span.stop, keys) if skips else keys
            operands = _within(span, seen, by_key, by_query)
            first, *others = _over_tiles(block, operands, (batch, heads, len(span)), widths, key_results, budget)
            is_forward_on_cpu = not key_results and self.ctx.target.platform == "cpu"
            parts.append([_tainted(first, by_key[1], seen) if is_forward_on_cpu else first, *others])

        results = list(zip(*parts, strict=True))
        joined = [jnp.concatenate(spans, 2).reshape(*self.query.shape[:3], -1) for spans in results[: len(widths)]]
        summed = [sum(_pad_keys(part[:, :, 0], keys) for part in spans) for spans in results[len(widths) :]]
        by_copy = (batch, key_heads, heads // key_heads, keys, -1)
        return [*joined, *(jnp.reshape(total, by_copy).sum(2) for total in summed)]


def _within(span: range, seen: int, by_key: list[Array], by_query: list[Array | None]) -> list[Any]:
    """The operands for these queries and the first `seen` keys. Keys gain a dimension of size 1, that tiles share."""
    mask, *rest = (x if x is None or x.shape[2] == 1 else x[:, :, span.start : span.stop] for x in by_query)
    return [*(array[:, :, None, :seen] for array in by_key), None if mask is None else mask[..., :seen], *rest]


def _tainted(output: Array, value: Array, seen: int) -> Array:
    """Eager gives the rest of its block of values a weight of zero, which makes NaN of any that is not finite."""
    skipped = value[:, :, seen : seen + -seen % _EAGERS_KEY_BLOCK]
    return jnp.where(jnp.isfinite(skipped).all(2, keepdims=True), output, np.nan) if skipped.size else output


def _over_tiles(
    block: Callable[..., list[Array]],
    operands: list[Any],
    extent: tuple[int, int, int],
    widths: list[int],
    key_results: int,
    budget: int,
) -> Sequence[Array]:
    def on_tile(key: Array, value: Array, *others: Array | None) -> list[Array]:
        results = block(key[:, :, 0], value[:, :, 0], *others)
        return [*results[: len(widths)], *(result[:, :, None] for result in results[len(widths) :])]

    key = operands[0]
    shapes = [(*extent, width) for width in widths] + [array.shape for array in operands[:key_results]]
    kinds = [jax.ShapeDtypeStruct(shape, opmath(key.dtype)) for shape in shapes]
    return sum_over_tiles(on_tile, operands, kinds, extent, _tile(extent, key.shape[3], budget))


def _spans(length: int, count: int) -> Iterator[range]:
    """About `count` runs of queries, each of whole blocks or less than one. A causal run skips the keys after it."""
    whole = length // tuning.QUERY_BLOCK * tuning.QUERY_BLOCK if length >= 2 * tuning.QUERY_BLOCK else 0
    step = math.ceil(whole / tuning.QUERY_BLOCK / count) * tuning.QUERY_BLOCK
    yield from (range(start, min(start + step, whole)) for start in range(0, whole, step or 1))
    if whole < length:
        yield range(whole, length)


def _tile(extent: tuple[int, int, int], keys: int, budget: int) -> tuple[int, int, int]:
    batch, heads, length = extent
    queries = (
        length
        if length % tuning.QUERY_BLOCK
        else tuning.QUERY_BLOCK * largest_divisor(length // tuning.QUERY_BLOCK, budget // (keys * tuning.QUERY_BLOCK))
    )
    room = budget // (queries * keys)
    return largest_divisor(batch, room // heads), largest_divisor(heads, room), queries


def _positions(query: Array) -> Array:
    return lax.broadcasted_iota(np.int32, (1, 1, query.shape[2], 1), 2)


def _visible(positions: Array, key: Array) -> Array:
    return positions >= lax.iota(np.int32, key.shape[2])


def _pad_keys(array: Array, keys: int) -> Array:
    return jnp.pad(array, ((0, 0), (0, 0), (0, keys - array.shape[2]), (0, 0)))
