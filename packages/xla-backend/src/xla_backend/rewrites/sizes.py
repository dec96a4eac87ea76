"""Compute sizes from the graph's inputs, so that no partition has to return one."""

from typing import Any

import sympy
import torch
from torch import fx

from xla_backend._torch import evaluate
from xla_backend.nodes import value_of
from xla_backend.symbols import SymbolReaders, expression_of, free_symbols

aten = torch.ops.aten

_MEASURES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


def sizes_from_symbols(module: fx.GraphModule) -> None:
    graph = module.graph
    measures = [node for node in graph.nodes if node.target in _MEASURES]
    if not measures:
        return
    readers, tracer = SymbolReaders(graph), fx.proxy.GraphAppendingTracer(graph)
    known: dict[Any, Any] = {}
    for node in measures:
        size, symbols = expression_of(node.meta["val"]), free_symbols(node.meta["val"])
        if not all(symbol in readers for symbol in symbols):
            continue
        if not all(part.is_integer for part in sympy.preorder_traversal(sympy.sympify(size))):
            continue  # Rounding a float, as a scale factor needs, cannot be traced.
        if size not in known:
            proxies = {symbol: fx.Proxy(readers[symbol], tracer) for symbol in symbols}
            previous = node.prev
            with graph.inserting_before(node):
                computed = evaluate(size, proxies) if symbols else int(size)
            while (previous := previous.next) is not node:
                previous.meta["val"] = previous.target(*value_of(previous.args))
            known[size] = computed.node if isinstance(computed, fx.Proxy) else computed
        _replace(node, known[size])


def _replace(node: fx.Node, value: fx.Node | int) -> None:
    def swap(argument: fx.Node) -> fx.Node | int:
        return value if argument is node else argument

    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), swap)
    node.graph.erase_node(node)
