"""Turn a changing Python number into a tensor operand, so that a new value needs no new executable.

Wherever that could change a result, the number stays, and is part of the executable's key. So it is with an exponent:
eager computes `x ** 2` and `x ** 0.5` otherwise than it does a tensor's power.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from xla_backend._compat._torch import FakeTensorMode, OpOverload, fake_mode_of, schema
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments, is_scalar, is_view, packet_of, value_of
from xla_backend.graph.symbols import expression_of, free_symbols, is_contiguous

aten = torch.ops.aten

_CPU = torch.device("cpu")


def numbers_to_operands(module: fx.GraphModule) -> None:
    graph = module.graph
    if not any(map(is_scalar, graph.nodes)):
        return
    mode = fake_mode_of(graph)
    for node in list(graph.nodes):
        if not isinstance(node.target, OpOverload) or not any(map(_changes, node.all_input_nodes)):
            continue
        rewrite = _REWRITES.get(node.target) or _REWRITES.get(node.target.overloadpacket)
        if rewrite is None or node.meta.get("unbacked_bindings"):
            continue
        emit = _Emitter(node, mode)
        result = rewrite(emit, arguments(node))
        if result and result.meta["val"].dtype == emit.result.dtype:
            emit.commit(result)
        else:
            emit.abandon()
    _share_operands(graph)


def _changes(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and is_scalar(argument) and bool(free_symbols(argument.meta["val"]))


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and not is_scalar(argument)


def _share_operands(graph: fx.Graph) -> None:
    """One tensor for a learning rate, however many parameters it steps."""
    first: dict[Any, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.scalar_tensor.default):
        if _changes(node.args[0]) and node.users and not _is_seen_by_caller(node):
            key = (node.args[0], node.meta["val"].dtype, node.meta["val"].device)
            if first.setdefault(key, node) is not node:
                Replacement(node, None).commit(first[key])


def _is_seen_by_caller(node: fx.Node) -> bool:
    """Whether the node's own memory is returned, or addressed, and so a copy would not do."""
    return any(
        user.op == "output" or "as_strided" in str(user.target) or (is_view(user) and _is_seen_by_caller(user))
        for user in node.users
    )


class _Emitter(Replacement):
    def __init__(self, node: fx.Node, mode: FakeTensorMode) -> None:
        super().__init__(node, mode)
        self.result: torch.Tensor = node.meta["val"]

    def operand(self, number: Any, dtype: torch.dtype) -> fx.Node:
        return self(aten.scalar_tensor.default, number, dtype=dtype, device=_CPU)

    def size(self, tensor: fx.Node, dim: int) -> Any:
        size = tensor.meta["val"].shape[dim]
        return self(aten.sym_size.int, tensor, dim) if free_symbols(size) else int(size)

    def with_tensors(self, given: dict[str, Any]) -> fx.Node | None:
        """Call whichever overload of the node's operator takes these arguments."""
        tensors = {name for name, value in given.items() if _is_tensor(value)}
        packet = packet_of(self.node)
        for overload in (getattr(packet, name) for name in packet.overloads()):
            formals = schema(overload).arguments
            wanted = {each.name for each in formals if "Tensor" in str(each.type) and given.get(each.name) is not None}
            if [formal.name for formal in formals] == list(given) and wanted == tensors:
                keywords = {formal.name: given[formal.name] for formal in formals if formal.kwarg_only}
                return self(overload, *(value for name, value in given.items() if name not in keywords), **keywords)
        return None


def _beside(emit: _Emitter, number: fx.Node, tensor: fx.Node) -> fx.Node | None:
    """The number as a 0-d tensor that promotes and rounds as the number does beside `tensor`, if there is one."""
    value = number.meta["val"]
    example = 1.0 if isinstance(value, torch.SymFloat) else True if isinstance(value, torch.SymBool) else 1
    other = torch.empty([1] * tensor.meta["val"].ndim, dtype=tensor.meta["val"].dtype, device="meta")
    common = torch.result_type(other, example)
    exact = narrowed = {float: torch.float64, bool: torch.bool, int: torch.int64}[type(example)]
    if exact == torch.float64 and common not in (torch.float64, torch.complex128):
        narrowed = torch.float32
    if torch.result_type(other, torch.empty((), dtype=narrowed, device="meta")) != common:
        return None
    # Narrowed afterwards, since `scalar_tensor` raises where the operator would overflow to infinity.
    return emit.cast(emit.operand(number, exact), narrowed)


def _arithmetic(emit: _Emitter, given: dict[str, Any]) -> fx.Node | None:
    first, second = list(given)[:2]
    if _changes(alpha := given.get("alpha", 1)):
        # The product is rounded to its own dtype, which must be the one that eager computes in.
        other = given[second]
        is_exact = _is_tensor(other) and other.meta["val"].dtype == emit.result.dtype and emit.result.itemsize >= 4
        if not is_exact or not (factor := _beside(emit, alpha, other)):
            return None
        given.update({second: emit(aten.mul.Tensor, other, factor), "alpha": 1})
    for name, partner in ((first, second), (second, first)):
        if _changes(given[name]):
            if not _is_tensor(given[partner]) or not (operand := _beside(emit, given[name], given[partner])):
                return None
            given[name] = operand
    return emit.with_tensors(given)


def _replacing(emit: _Emitter, given: dict[str, Any]) -> fx.Node | None:
    """An operator whose numbers end up in its result, and so are cast to its dtype."""
    numbers = {name: value for name, value in given.items() if value is not None and not _is_tensor(value)}
    return emit.with_tensors(given | {name: emit.operand(value, emit.result.dtype) for name, value in numbers.items()})


def _clamp(emit: _Emitter, given: dict[str, Any]) -> fx.Node | None:
    # A bound may lie outside the range of a narrow type.
    return _replacing(emit, given) if emit.result.dtype in (torch.float32, torch.float64, torch.int64) else None


def _full(emit: _Emitter, given: dict[str, Any]) -> fx.Node | None:
    if not _changes(given["fill_value"]):
        return None
    blank = emit(emit.node.target, *emit.node.args[:-1], 0, **{**emit.node.kwargs, "dtype": emit.result.dtype})
    return emit(aten.fill.Tensor, blank, emit.operand(given["fill_value"], emit.result.dtype))


def _arange(emit: _Emitter, given: dict[str, Any]) -> fx.Node | None:
    """`arange(position, position + n)` is `arange(n) + position`."""
    bounds = value_of([given["start"], given["end"], given.get("step", 1)])
    is_whole = emit.result.dtype == torch.int64 and all(isinstance(bound, int | torch.SymInt) for bound in bounds)
    if not _changes(given["start"]) or not is_whole:
        return None
    counted = emit(aten.arange.start_step, 0, _span(emit, given), given.get("step", 1), **emit.node.kwargs)
    return emit(aten.add.Tensor, counted, emit.operand(given["start"], torch.int64))


def _span(emit: _Emitter, given: dict[str, Any]) -> fx.Node | int:
    span = emit(operator.sub, given["end"], given["start"])
    if _changes(span):
        return span
    span.graph.erase_node(emit.emitted.pop())
    return int(span.meta["val"])


def _positions(emit: _Emitter, given: dict[str, Any], picked: torch.Tensor) -> fx.Node | None:
    """What a select or a slice of `picked`'s shape addresses, as an index."""
    tensor, dim, start = given["self"], given["dim"], given["index" if "index" in given else "start"]
    whole, step = tensor.meta["val"], given.get("step", 1)
    length = 1 if "index" in given else picked.shape[dim]
    # Every view that eager can take of a contiguous tensor's part, it can take of a copy.
    if not _changes(start) or free_symbols(length) or not isinstance(step, int) or not is_contiguous(whole):
        return None
    # A start that follows a size adds nothing to the key, and is cheaper as a constant.
    if free_symbols(start.meta["val"]) <= free_symbols(*whole.shape):
        return None
    size = whole.shape[dim]
    if free_symbols(size) and tensor.op != "placeholder":
        return None  # Measuring it would cut the partition.
    first, size = emit.operand(start, torch.int64), emit.operand(emit.size(tensor, dim), torch.int64)
    if "index" in given:  # Unlike a slice's start, it is not clamped: out of range, it must fail the index check.
        return emit(aten.add.Tensor, emit.arange(1, whole.device), emit.from_start(first, size))
    return emit.window(first, size, int(length), step, whole.device)


def _read(emit: _Emitter, given: dict[str, Any]) -> fx.Node | None:
    if _is_seen_by_caller(emit.node) or not (index := _positions(emit, given, emit.result)):
        return None
    picked = emit(aten.index_select.default, given["self"], given["dim"], index)
    return emit(aten.squeeze.dim, picked, given["dim"]) if "index" in given else picked


def _write(emit: _Emitter, given: dict[str, Any]) -> fx.Node | None:
    source = given["src"]
    if expression_of(emit.result.storage_offset()) != 0 or not (index := _positions(emit, given, source.meta["val"])):
        return None
    if "index" in given:
        source = emit(aten.unsqueeze.default, source, given["dim"])
    return emit(aten.index_copy.default, given["self"], given["dim"], index, emit.cast(source, emit.result.dtype))


_ARITHMETIC = "add sub mul div floor_divide remainder fmod eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor"

_REWRITES: dict[Any, Callable[[_Emitter, dict[str, Any]], fx.Node | None]] = {
    **{getattr(aten, name): _arithmetic for name in _ARITHMETIC.split()},
    aten.pow.Scalar: _arithmetic,
    aten.fill.Scalar: _replacing,
    aten.masked_fill.Scalar: _replacing,
    aten.clamp.default: _clamp,
    **dict.fromkeys((aten.full.default, aten.full_like.default, aten.new_full.default), _full),
    **dict.fromkeys((aten.arange.start, aten.arange.start_step), _arange),
    **dict.fromkeys((aten.select.int, aten.slice.Tensor), _read),
    **dict.fromkeys((aten.select_scatter.default, aten.slice_scatter.default), _write),
}
