"""Which bucket a shape goes to."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx
from xla_shapecache import Buckets

from xla_backend.graph.nodes import is_view
from xla_backend.graph.symbols import Valuation, types_in
from xla_backend.graph.template import Template
from xla_backend.padding.axes import Size, Symbols

aten = torch.ops.aten

_Values: TypeAlias = tuple[Any, ...]

# A batch of 3 is not worth the work of 16, where the usual buckets start.
_SMALL, _USUAL = Buckets([1, 2, 3, 4, 6, 8, 12]), Buckets()
# Coarser buckets mean fewer compiles. They serve where the padded sizes carry little of the work, as in decoding.
_COARSE = [Buckets(2**power for power in range(4, 63, step)) for step in (2, 1)]
_COARSE_ALLOWANCE = 1 / 8

# Work is counted in elements moved.
_WORK_PER_OPERATOR = 8192
_WORK_PER_MULTIPLY_ADD = 1 / 16


class BucketSizes:
    """Rounds up the `padded` symbols of a template: to `sizes`, or else as far as wastes little work."""

    def __init__(self, template: Template, padded: Symbols, sizes: Collection[int] | None) -> None:
        self._symbols = template.symbols
        self._padded = [symbol in padded for symbol in template.symbols]
        self._chosen = None if sizes is None else Buckets(sizes)
        self._work = Work(template)
        self._coarsened: dict[_Values, _Values] = {}

    def round_up(self, true: Valuation) -> Valuation | None:
        """None if a size has no bucket."""
        values = self._rounded(self._chosen.round_up if self._chosen else _fine, tuple(map(true, self._symbols)))
        if values is None:
            return None
        if not self._chosen:
            if values not in self._coarsened:
                self._coarsened[values] = self._coarsen(values)
            values = self._coarsened[values]
        return self._valuation(values)

    def _coarsen(self, fine: _Values) -> _Values:
        limit = self._work(self._valuation(fine)) * (1 + _COARSE_ALLOWANCE)
        candidates = filter(None, (self._rounded(buckets.round_up, fine) for buckets in _COARSE))
        return next((coarse for coarse in candidates if self._work(self._valuation(coarse)) <= limit), fine)

    def _rounded(self, round_up: Callable[[int], int | None], values: _Values) -> _Values | None:
        pairs = zip(values, self._padded, strict=True)
        rounded = tuple((round_up(value) if value > 0 else None) if padded else value for value, padded in pairs)
        return None if None in rounded else rounded

    def _valuation(self, values: _Values) -> Valuation:
        return Valuation(dict(zip(self._symbols, values, strict=True)))


def _fine(size: int) -> int | None:
    return _SMALL.round_up(size) or _USUAL.round_up(size)


class Work:
    """A rough cost of running a partition, as a function of its sizes."""

    def __init__(self, template: Template) -> None:
        self._moved: Counter[tuple[Size, ...]] = Counter()
        self._multiplied: Counter[tuple[Size, ...]] = Counter()
        for node in template.module.graph.nodes:
            results = [kind.shape for kind in types_in(template.values[node])]
            if node.op != "call_function" or not results or is_view(node):
                continue
            self._moved.update([*results, (_WORK_PER_OPERATOR,)])
            if depth_of := _DEPTHS.get(node.target):
                sources = [source for source in node.args if isinstance(source, fx.Node)]
                operands = [kind.shape for source in sources for kind in types_in(template.values[source])]
                self._moved.update(operands)
                self._multiplied[*results[0], *depth_of(operands)] += 1

    def __call__(self, number: Valuation) -> float:
        moved, multiplied = (
            sum(count * math.prod(map(number, shape)) for shape, count in terms.items())
            for terms in (self._moved, self._multiplied)
        )
        return float(moved + multiplied * _WORK_PER_MULTIPLY_ADD)


# From the operands' shapes, the factors of how many multiply-adds one element of the result takes.
_DEPTHS: dict[object, Callable[[list[tuple[Size, ...]]], Sequence[Size]]] = {
    **dict.fromkeys(
        (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default), lambda shapes: shapes[-1][-2:-1]
    ),
    aten.convolution.default: lambda shapes: shapes[1][1:],
    aten._scaled_dot_product_flash_attention_for_cpu.default: lambda shapes: (2, shapes[1][2]),
}
