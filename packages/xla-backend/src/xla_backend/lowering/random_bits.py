"""Random bits from a seed and a counter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p


class RandomStream:
    """The seed is a 64-bit scalar or, where 64-bit arithmetic is to be avoided, two 32-bit words."""

    def __init__(self, seed: Array, number: int = 0) -> None:
        """Streams of one seed and different `number`s are independent."""
        self._seed = seed.astype(np.uint32 if seed.ndim else np.uint64)
        self._drawn = number << (20 if seed.ndim else 40)

    def bits(self, shape: Sequence[int], width: int) -> Array:
        """Fresh uniform integers of this many bits, as uint32 if they fit, and else as uint64."""
        dtype: Any = np.uint32 if width <= 32 else np.uint64
        if not self._seed.ndim:
            return (self._split_mix(shape) >> np.uint64(64 - width)).astype(dtype)
        high, low = self._threefry(shape)
        if width <= 32:
            return high >> np.uint32(32 - width)
        return (high.astype(dtype) << np.uint64(32) | low.astype(dtype)) >> np.uint64(64 - width)

    def _split_mix(self, shape: Sequence[int]) -> Array:
        """SplitMix64: a few multiplications an element, which fuse into whatever uses them."""
        count = math.prod(shape)
        counter = lax.iota(np.uint64, count).reshape(shape) + np.uint64(self._drawn)
        self._drawn += count
        state = self._seed + counter * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return state ^ (state >> np.uint64(31))

    def _threefry(self, shape: Sequence[int]) -> Sequence[Array]:
        counter = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
        self._drawn += 1
        words = (lax.broadcast(word, shape) for word in (self._seed[0], self._seed[1], np.uint32(self._drawn)))
        return threefry2x32_p.bind(*words, counter)  # type: ignore[no-any-return]
