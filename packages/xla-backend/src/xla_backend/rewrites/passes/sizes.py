"""Compute sizes from the graph's inputs, so that no partition has to return one."""

import operator
from typing import Any

import sympy
import torch
from torch import fx

from xla_backend._compat._torch import evaluate
from xla_backend.graph.nodes import describe, value_of
from xla_backend.graph.symbols import SymbolReaders, expression_of, free_symbols

aten = torch.ops.aten

_MEASURES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


def sizes_from_symbols(module: fx.GraphModule) -> None:
    graph = module.graph
    measures = [node for node in graph.nodes if node.target in _MEASURES]
    found = [node for node in graph.nodes if _is_sized_by_data(node)]
    if not measures and not found:
        return
    readers = SymbolReaders(graph)
    for tensor in found:
        _check_predicted_sizes(tensor, readers)
    known: dict[Any, fx.Node | int | None] = {}
    for node in measures:
        size = expression_of(node.meta["val"])
        if size not in known:
            known[size] = _computed_before(node, node.meta["val"], readers)
        if (computed := known[size]) is not None:
            _replace(node, computed)


def _is_sized_by_data(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return "unbacked_bindings" in source.meta and isinstance(node.meta.get("val"), torch.Tensor)


def _check_predicted_sizes(tensor: fx.Node, readers: SymbolReaders) -> None:
    """After `torch._check(found.size(0) == n)`, tracing takes the size to be `n`, and may drop the check as true."""
    graph, following = tensor.graph, tensor.next
    for dim, size in enumerate(tensor.meta["val"].shape):
        if (
            readers.is_read_from(expression_of(size), tensor)
            or (expected := _computed_before(following, size, readers)) is None
        ):
            continue
        with graph.inserting_before(following):
            actual = graph.call_function(aten.sym_size.int, (tensor, dim))
            holds = graph.call_function(operator.eq, (actual, expected))
            message = f"A torch._check has failed: dimension {dim} of {describe(tensor)} must have size {size}."
            graph.call_function(aten._assert_scalar.default, (holds, message))
        actual.meta["val"], holds.meta["val"] = size, True


def _computed_before(node: fx.Node, number: Any, readers: SymbolReaders) -> fx.Node | int | None:
    """The number as host arithmetic on the symbols, or None if it cannot be had that way."""
    size, symbols = expression_of(number), free_symbols(number)
    if not all(symbol in readers for symbol in symbols):
        return None
    if not all(part.is_integer for part in sympy.preorder_traversal(sympy.sympify(size))):
        return None  # Rounding a float, as a scale factor needs, cannot be traced.
    tracer = fx.proxy.GraphAppendingTracer(node.graph)
    proxies = {symbol: fx.Proxy(readers[symbol], tracer) for symbol in symbols}
    previous = node.prev
    with node.graph.inserting_before(node):
        computed = evaluate(size, proxies) if symbols else int(size)
    while (previous := previous.next) is not node:
        previous.meta["val"] = previous.target(*value_of(previous.args))  # type: ignore[operator]
    return computed.node if isinstance(computed, fx.Proxy) else int(computed)


def _replace(node: fx.Node, value: fx.Node | int) -> None:
    def swap(argument: fx.Node) -> fx.Node | int:
        return value if argument is node else argument

    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), swap)
    node.graph.erase_node(node)
