"""A rough cost of running a partition, as a function of its sizes. It is counted in elements moved."""

import math
from collections import Counter
from collections.abc import Sequence

from torch import fx

from xla_backend.graph.multiply_adds import multiply_add_factors
from xla_backend.graph.nodes import is_view, packet_of
from xla_backend.graph.symbols import Valuation, types_in
from xla_backend.graph.template import Template
from xla_backend.padding.axes import Size

_PER_OPERATOR = 8192
_PER_MULTIPLY_ADD = 1 / 16


class Work:
    def __init__(self, template: Template) -> None:
        self._symbols = template.symbols
        self._moved: Counter[tuple[Size, ...]] = Counter({(_PER_OPERATOR,): 1})
        self._multiplied: Counter[tuple[Size, ...]] = Counter()
        for node in template.module.graph.nodes:
            results = [kind.shape for kind in types_in(template.values[node])]
            if not packet_of(node) or not results or is_view(node):
                continue
            self._moved.update([*results, (_PER_OPERATOR,)])
            sources = [source for source in node.args if isinstance(source, fx.Node)]
            operands = [kind.shape for source in sources for kind in types_in(template.values[source])]
            if factors := multiply_add_factors(node, operands, results[0]):
                self._moved.update(operands)
                self._multiplied[factors] += 1

    def __call__(self, sizes: Sequence[float]) -> float:
        """At these values of the template's symbols."""
        number = Valuation(dict(zip(self._symbols, sizes, strict=True)))
        moved, multiplied = (
            sum(count * math.prod(map(number, shape)) for shape, count in terms.items())
            for terms in (self._moved, self._multiplied)
        )
        return float(moved + multiplied * _PER_MULTIPLY_ADD)
