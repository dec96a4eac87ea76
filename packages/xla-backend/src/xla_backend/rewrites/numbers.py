"""Turn a changing Python number into a tensor operand, so that a new value needs no new executable."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from xla_backend._torch import OpOverload, fake_mode_of, schema
from xla_backend.nodes import arguments, is_scalar, tensors_in
from xla_backend.rewrites.editing import Replacement
from xla_backend.symbols import free_symbols

aten = torch.ops.aten

_IsValue = Callable[[Any], bool]


def numbers_to_operands(module: fx.GraphModule) -> None:
    graph = module.graph
    if not any(map(is_scalar, graph.nodes)):
        return
    sizes = free_symbols(*(size for tensor in tensors_in(list(graph.nodes)) for size in tensor.shape))
    mode = fake_mode_of(graph)

    def is_value(argument: Any) -> bool:
        return (
            isinstance(argument, fx.Node) and is_scalar(argument) and bool(free_symbols(argument.meta["val"]) - sizes)
        )

    for node in list(graph.nodes):
        if not isinstance(node.target, OpOverload) or not any(map(is_value, node.all_input_nodes)):
            continue
        rewrite = _REWRITES.get(node.target, _pointwise if torch.Tag.pointwise in node.target.tags else None)
        emit = Replacement(node, mode)
        result = rewrite(emit, arguments(node), is_value) if rewrite else None
        # A 0-d tensor does not always promote as a Python number does. Then the number stays part of the key.
        if result and result.meta["val"].dtype == node.meta["val"].dtype:
            emit.commit(result)
        else:
            emit.abandon()


def _operand(emit: Replacement, number: fx.Node) -> fx.Node:
    """A 0-d CPU tensor that holds the number as precisely as the operator would use it."""
    dtypes = [tensor.dtype for tensor in tensors_in([emit.node, *emit.node.all_input_nodes])]
    if isinstance(number.meta["val"], torch.SymFloat):
        dtype = torch.float64 if {torch.float64, torch.complex128} & set(dtypes) else torch.float32
    else:
        dtype = torch.bool if isinstance(number.meta["val"], torch.SymBool) else torch.int64
    return emit(aten.scalar_tensor.default, number, dtype=dtype, device=torch.device("cpu"))


def _pointwise(emit: Replacement, given: dict[str, Any], is_value: _IsValue) -> fx.Node | None:
    if is_value(given.get("alpha")) and isinstance(given.get("other"), fx.Node) and not is_scalar(given["other"]):
        given.update(other=emit(aten.mul.Tensor, given["other"], _operand(emit, given["alpha"])), alpha=1)
    given = {name: _operand(emit, value) if is_value(value) else value for name, value in given.items()}
    tensors = {name for name, value in given.items() if isinstance(value, fx.Node) and not is_scalar(value)}
    packet = emit.node.target.overloadpacket  # type: ignore[union-attr]
    for overload in (getattr(packet, name) for name in packet.overloads()):
        formals = schema(overload).arguments
        wanted = {
            formal.name for formal in formals if "Tensor" in str(formal.type) and given.get(formal.name) is not None
        }
        if [formal.name for formal in formals] == list(given) and wanted == tensors:
            positional = [given.pop(formal.name) for formal in formals if not formal.kwarg_only]
            return emit(overload, *positional, **given)
    return None


def _full(emit: Replacement, given: dict[str, Any], is_value: _IsValue) -> fx.Node | None:
    if not is_value(given["fill_value"]):
        return None
    result = emit.node.meta["val"]
    blank = emit(emit.node.target, *emit.node.args[:-1], 0, **{**emit.node.kwargs, "dtype": result.dtype})
    number = emit(aten.scalar_tensor.default, given["fill_value"], dtype=result.dtype, device=torch.device("cpu"))
    return emit(aten.add.Tensor, blank, number)


def _arange(emit: Replacement, given: dict[str, Any], is_value: _IsValue) -> fx.Node | None:
    """`arange(position, position + n)` is `arange(n) + position`."""
    if not is_value(given["start"]) or emit.node.meta["val"].dtype != torch.int64:
        return None
    length = emit(operator.sub, given["end"], given["start"])
    end = length if free_symbols(length.meta["val"]) else int(length.meta["val"])
    if is_value(end):
        return None
    counted = emit(aten.arange.start_step, 0, end, given.get("step", 1), **emit.node.kwargs)
    return emit(aten.add.Tensor, counted, _operand(emit, given["start"]))


_REWRITES: dict[Any, Callable[[Replacement, dict[str, Any], _IsValue], fx.Node | None]] = {
    aten.arange.start: _arange,
    aten.arange.start_step: _arange,
    aten.full.default: _full,
    aten.full_like.default: _full,
}
