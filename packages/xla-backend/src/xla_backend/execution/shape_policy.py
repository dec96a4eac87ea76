"""What a stage remembers of the shapes that it has met, and so how it treats a new one."""

import functools
from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import sympy
import torch
from xla_shapecache import ShapeCache

from xla_backend.graph.nodes import is_scalar
from xla_backend.graph.symbols import free_symbols, types_in
from xla_backend.graph.template import Template
from xla_backend.options import Options
from xla_backend.padding import PaddedCall, Padder, Unpaddable
from xla_backend.runtime import Runtime

EXACT_SHAPES = 3
_REMEMBERED_PADDED_CALLS = 256
_REMEMBERED_MISSES = 4096


class FirstFew:
    """Admits the first few distinct keys, whenever they come again, and no other."""

    def __init__(self) -> None:
        self.admitted: dict[Hashable, Any] = {}
        self._limit = EXACT_SHAPES

    def close(self) -> None:
        self._limit = 0

    def admits(self, key: Hashable, value: Any = None) -> bool:
        if len(self.admitted) < self._limit:
            self.admitted[key] = value
        return key in self.admitted


class Recurrences:
    """Tells when a shape that runs in eager has come often enough to be compiled."""

    def __init__(self) -> None:
        self._misses: OrderedDict[Hashable, int] = OrderedDict()

    def is_due(self, key: Hashable) -> bool:
        """At the 2nd miss, the 4th, the 8th: more shapes than the cache holds must not compile for ever."""
        misses = self._misses[key] = self._misses.pop(key, 0) + 1
        if len(self._misses) > _REMEMBERED_MISSES:
            self._misses.popitem(last=False)
        return misses > 1 and misses.bit_count() == 1


class Bucketing:
    """Pads the sizes that have been seen to change. One that never does, such as a model's width, stays exact."""

    def __init__(self, template: Template, runtime: Runtime, device: torch.device, options: Options) -> None:
        self.refusal: Unpaddable | None = None
        """Why the latest shape that needed a bucket got none."""
        self.padded_calls: ShapeCache[Hashable, PaddedCall] = ShapeCache(_REMEMBERED_PADDED_CALLS)
        self._template = template
        self._enabled = bool(options.buckets)
        sizes = options.buckets if isinstance(options.buckets, Collection) else None
        self._new_padder = functools.partial(Padder, template, sizes=sizes, runtime=runtime, device=device)
        self._first: dict[sympy.Symbol, Any] | None = None
        self._changing: frozenset[sympy.Symbol] = frozenset()
        self._of_weights: set[sympy.Symbol] = set()
        self._padder: Padder | Unpaddable | None = None
        self._exact_parts = FirstFew()

    def observe(self, scalars: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        sizes = self._template.sizes(scalars)
        self._first = first = self._first or sizes
        changed = {symbol for symbol, size in sizes.items() if size != first[symbol]}
        if not (changed := changed - self._changing - self._of_weights):
            return
        inputs = zip((node for node in self._template.inputs if not is_scalar(node)), tensors, strict=True)
        weights = [self._template.values[node] for node, tensor in inputs if isinstance(tensor, torch.nn.Parameter)]
        self._of_weights |= free_symbols(*(size for weight in weights for size in weight.shape))
        if changed := changed & self._sizes - self._of_weights:
            self._changing |= changed
            self._padder, self._exact_parts = None, FirstFew()

    def fit(self, key: Hashable, scalars: Sequence[Any]) -> PaddedCall | None:
        """The way into this shape's bucket, if it has one."""
        if not self._enabled or not self._changing:
            return None
        padder = self._padder = self._padder or self._prove(self._changing)
        if isinstance(padder, Unpaddable):
            self.refusal = padder
            return None
        exact = [value for symbol, value in self._template.sizes(scalars).items() if symbol not in padder.padded]
        if not self._exact_parts.admits(repr(exact)):
            self.refusal = Unpaddable(None, "a number that cannot be padded keeps changing too")
            return None
        self.refusal = None
        try:
            return self.padded_calls.get_or_compile(key, lambda: padder.fit(scalars))
        except Exception as error:
            self.refusal = _as_refusal(error)
            return None

    def give_up(self, error: Exception) -> None:
        """A bucket failed to compile, and so the others would."""
        self.refusal = self._padder = _as_refusal(error)
        self.padded_calls.clear()

    def forecast(self) -> Unpaddable | None:
        """Why new shapes get no bucket, or None if they do. Until a size has changed, it supposes that all will."""
        if not self._enabled:
            return Unpaddable(None, "the buckets option turns them off") if self._sizes else None
        verdict = self.refusal or (self._sizes and (self._padder or self._prove(self._changing or self._sizes)))
        return verdict if isinstance(verdict, Unpaddable) else None

    @functools.cached_property
    def _sizes(self) -> frozenset[sympy.Symbol]:
        """The symbols that shape tensors, as against those that are only values."""
        kinds = {kind for value in self._template.values.values() for kind in types_in(value)}
        symbols = free_symbols(*(size for kind in kinds for size in (*kind.shape, *kind.strides)))
        return frozenset(symbol for symbol in self._template.symbols if symbol in symbols and symbol.is_integer)

    def _prove(self, padded: frozenset[sympy.Symbol]) -> Padder | Unpaddable:
        try:
            return self._new_padder(padded)
        except Exception as error:  # Whatever stops the proof, exact shapes still work.
            return _as_refusal(error)


def _as_refusal(error: Exception) -> Unpaddable:
    """Without the traceback, whose frames would keep a call's tensors alive."""
    if isinstance(error, Unpaddable):
        return Unpaddable(error.node, error.reason)
    return Unpaddable(None, f"padding failed with {type(error).__name__}: {error}")
