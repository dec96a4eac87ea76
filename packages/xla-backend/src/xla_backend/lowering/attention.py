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
from xla_backend.lowering.products import contract
from xla_backend.lowering.shortcuts import if_finite
from xla_backend.lowering.tiling import largest_divisor, sum_over_tiles

_BLOCK = 256
_MAX_SPANS = 8
_FEW_QUERIES = 8
# How many scores exist at once: as many as the cache holds, unless XLA never stores them or runs on an accelerator.
_CACHED_SCORES = 2**19
_STREAMED_SCORES = 7 * 2**20
_ACCELERATOR_SCORES = 2**28
# From this release XLA's CPU compiler makes one kernel of product, softmax and product, if only the result is used.
_XLA_FUSES_SOFTMAX = jax.__version_info__ >= (0, 12)


@dataclass
class Attention:
    """Takes and returns arrays of batch, head, position and feature. `mask` is added to the scores.

    Inside, the query heads that share a key head lie along a dimension of their own, so keys are never repeated:
    what belongs to a query is [batch, key head, group, query, ...], and to a key [batch, key head, 1, 1, key, ...].
    """

    ctx: Context
    query: Array
    key: Array
    value: Array
    mask: Array | None
    causal: bool
    scale: float

    def forward(self, wants_log_total: bool) -> list[Any]:
        mask, dead = self.mask, None
        if mask is not None:
            # A query that may see nothing gives zeros. Finding those from the mask leaves the softmax plain.
            hidden = (mask == -np.inf) | ~self._visible(_positions(self.query)) if self.causal else mask == -np.inf
            dead = jnp.all(hidden, -1, keepdims=True)
        if not wants_log_total and (output := self._decode()) is not None:
            return [output if dead is None else jnp.where(dead, 0, output), None]
        widths = [self.value.shape[-1], *[1] * wants_log_total]

        def attend(fuses: bool) -> list[Array]:
            block = functools.partial(self._forward_block, wants_log_total, fuses)
            return self._over_blocks(block, [], widths, 0, _STREAMED_SCORES if fuses else _CACHED_SCORES)

        fuses = self.ctx.on_cpu and _XLA_FUSES_SOFTMAX and not wants_log_total and self.query.dtype.itemsize >= 4
        if fuses and self.causal and self.key.shape[2] >= 2 * _BLOCK:
            # The fused kernel hides later keys by a minimum, which lets a NaN in one of them through.
            (quick,) = attend(True)
            results = [if_finite(self.key, quick, lambda: attend(False)[0])]
        else:
            results = attend(fuses and not self.causal)
        results = [result if dead is None else jnp.where(dead, 0, result) for result in results]
        return [results[0], results[1] if wants_log_total else None]

    def _decode(self) -> Array | None:
        """One query against a cache that has just had one row written. The cache is read as it was, not rebuilt."""
        key, value = (self.ctx.scope.patches.get(id(array)) for array in (self.key, self.value))
        if (
            not (key and value and key.axis == value.axis == 2 and self.query.shape[2] == 1 and self.ctx.on_cpu)
            or self.causal
        ):
            return None
        query = self._grouped(self.query)
        mask = None if self.mask is None else self._grouped(self.mask)
        places = lax.iota(np.int64, self.key.shape[2])
        scores = self._product(query, key.base, -1)
        latest = jnp.sum(widen(query) * widen(key.row)[:, :, None], -1, keepdims=True)
        scores = jnp.where(places == key.position, latest, scores) * self.scale
        scores = scores if mask is None else scores + cast(mask, scores.dtype)
        weights = lax.exp(scores - jnp.max(scores, -1, keepdims=True))
        is_new = places == value.position
        quick = self._product(jnp.where(is_new, 0, weights), value.base, -2)
        quick += lax.dynamic_slice_in_dim(weights, value.position, 1, 4) * widen(value.row)[:, :, None]

        def exact() -> Array:
            # An update in place would have XLA copy the cache ahead of the branch, taken or not.
            return self._product(weights, jnp.where(is_new[:, None], value.row, value.base), -2)

        # A weight of zero does not silence a NaN in the row that was replaced.
        output = if_finite(quick, quick, exact) / jnp.sum(weights, -1, keepdims=True)
        return output.reshape(*self.query.shape[:3], -1)

    def _grouped(self, array: Array) -> Array:
        heads = (self.key.shape[1], -1) if array.shape[1] > 1 else (1, 1)
        return array.reshape(array.shape[0], *heads, *array.shape[2:])

    def backward(self, grad: Array, output: Array, log_total: Array) -> list[Array]:
        expected = jnp.sum(widen(grad) * widen(output), -1, keepdims=True)
        extras = [grad, expected, log_total[..., None]]
        return self._over_blocks(self._backward_block, extras, [self.query.shape[-1]], 2, _CACHED_SCORES)

    def _visible(self, positions: Array, keys: int | None = None) -> Array:
        return positions >= lax.iota(np.int32, keys or self.key.shape[2])

    def _scores(self, query: Array, key: Array, mask: Array | None, positions: Array, fuses: bool = False) -> Array:
        if query.dtype == opmath(query.dtype):
            scores = self._product(query * self.scale, key, -1)
        else:
            scores = self._product(query, key, -1) * self.scale
        if mask is not None:
            scores += cast(mask, scores.dtype)
        if not self.causal:
            return scores
        visible, infinity = self._visible(positions, key.shape[-2]), cast(np.inf, scores.dtype)
        if fuses:
            return jnp.minimum(scores, jnp.where(visible, infinity, -infinity))
        return jnp.where(visible, scores, -infinity)

    def _product(self, by_query: Array, by_key: Array, key_axis: int) -> Array:
        queries, keys = _rows(cast(by_query, by_key.dtype)), _rows(by_key)
        is_decoding = key_axis == -1 and queries.shape[2] <= _FEW_QUERIES and keys.shape[2] >= _BLOCK
        if is_decoding and self.ctx.on_cpu and keys.dtype == np.float32:
            # This streams through the cache once, where a matrix product would repack it.
            product = jnp.sum(keys[:, :, None] * queries[:, :, :, None], -1)
        else:
            product = contract(self.ctx, queries, keys, -1, key_axis, batch=2)
        return jnp.reshape(product, (*by_query.shape[:-1], -1))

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
        top = jnp.max(scores, -1, keepdims=True)
        weights = lax.exp(scores - top)
        total = jnp.sum(weights, -1, keepdims=True)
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
            product = contract(self.ctx, _rows(features), _rows(cast(scores, features.dtype)), 2, 2, batch=2)
            return product.swapaxes(2, 3)[:, :, None, None]

        return [self._product(grad_scores, key, -2), over_queries(grad_scores, query), over_queries(weights, grad)]

    def _spans(self) -> Iterator[tuple[int, int]]:
        """Runs of queries, each of whole blocks or less than one. A causal run skips the keys after it."""
        length = self.query.shape[2]
        whole = length // _BLOCK * _BLOCK if length >= 2 * _BLOCK else 0
        step = math.ceil(whole / _BLOCK / (_MAX_SPANS if self.causal else 1)) * _BLOCK
        yield from ((start, min(start + step, whole)) for start in range(0, whole, step or 1))
        if whole < length:
            yield whole, length

    def _over_blocks(
        self, block: Callable[..., list[Array]], extras: list[Array], widths: list[int], key_results: int, budget: int
    ) -> list[Array]:
        """Results of each of `widths` for every query, then `key_results` that are summed for every key."""
        batch, key_heads, keys, _ = self.key.shape
        group = self.query.shape[1] // key_heads
        dtype = opmath(self.query.dtype)
        budget = budget if self.ctx.on_cpu else _ACCELERATOR_SCORES

        def grouped(array: Array, start: int, stop: int) -> Array:
            return self._grouped(array[:, :, start:stop] if array.shape[2] > 1 else array)

        parts: list[Sequence[Array]] = []
        for start, stop in self._spans():
            seen = min(stop, keys) if self.causal else keys
            by_key = [array[:, :, None, None, :seen] for array in (self.key, self.value)]
            mask = None if self.mask is None else grouped(self.mask[..., :seen], start, stop)
            by_query = [grouped(array, start, stop) for array in (_positions(self.query), self.query, *extras)]
            extent = (batch, key_heads, group, stop - start)
            shapes = [(*extent, width) for width in widths] + [array.shape for array in by_key[:key_results]]
            results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
            parts.append(
                sum_over_tiles(block, [*by_key, mask, *by_query], results, extent, _tile(extent, seen, budget))
            )

        columns = list(zip(*parts, strict=True))
        joined = [jnp.concatenate(column, 3) for column in columns[: len(widths)]]
        summed = [sum(_pad_keys(_rows(part), keys) for part in column) for column in columns[len(widths) :]]
        return [*(array.reshape(*self.query.shape[:3], -1) for array in joined), *map(jnp.asarray, summed)]


def _tile(extent: tuple[int, int, int, int], keys: int, budget: int) -> tuple[int, int, int, int]:
    batch, heads, group, length = extent
    queries = (
        length if length % _BLOCK else _BLOCK * largest_divisor(length // _BLOCK, budget // (group * keys * _BLOCK))
    )
    room = budget // (group * queries * keys)
    return largest_divisor(batch, room // heads), largest_divisor(heads, room), group, queries


def _positions(query: Array) -> Array:
    return lax.broadcasted_iota(np.int32, (1, 1, query.shape[2], 1), 2)


def _rows(array: Array) -> Array:
    return array.reshape(*array.shape[:2], -1, array.shape[-1])


def _pad_keys(array: Array, keys: int) -> Array:
    return jnp.pad(array, ((0, 0), (0, 0), (0, keys - array.shape[2]), (0, 0)))
