"""Apply ATen nodes to placeholder tensors, which have a shape and no data."""

import functools
import gc
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch_xla.runtime as xr
from torch import Tensor, fx

from xla_backend._torch import OpOverload
from xla_backend.interpreting import interpret_graph
from xla_backend.lazy import _torch_xla
from xla_backend.lazy.rules import RULES
from xla_backend.lazy.rules.context import Context, Scope
from xla_backend.nodes import split_arguments

T = TypeVar("T")


class TraceError(RuntimeError):
    """torch_xla cannot express an operator, with these arguments, as XLA."""


def traced(device: torch.device, work: Callable[[Scope], T]) -> T:
    """Run `work`, which must return nothing that depends on a placeholder.

    `torch_xla.sync()` runs every live tensor's pending work, and crashes the process if it meets a placeholder.
    """
    with _torch_xla.tracing(str(device)):
        try:
            return work(Scope(device, on_cpu=xr.device_type() == "CPU"))
        except BaseException as error:
            _release_locals(error)
            raise


def _release_locals(error: BaseException | None) -> None:
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect(0)


def interpret(module: fx.GraphModule, inputs: Sequence[Tensor], scope: Scope) -> list[Tensor]:
    return list(interpret_graph(module, inputs, functools.partial(apply, scope=scope)))


def apply(node: fx.Node, value_of: Callable[[fx.Node], Any], scope: Scope) -> Any:
    """The node's result, by its rule or else by torch_xla's own kernel, with the shape and dtype that eager's has."""
    assert isinstance(node.target, OpOverload)
    ctx, expected = Context(node, scope), node.meta.get("val")
    if isinstance(expected, Tensor) and 0 in ctx.shape:
        return ctx.full(ctx.shape, 0)
    positional, given = split_arguments(node)
    keywords = {name: value for name, value in given.items() if name in node.kwargs}
    rule = RULES.get(node.target)
    args, kwargs = fx.node.map_arg((positional, keywords) if rule else (node.args, node.kwargs), value_of)
    try:
        with _torch_xla.no_host_reads():
            result = rule(ctx, *args, **kwargs) if rule else node.target(*args, **kwargs)
    except _torch_xla.HostRead:
        raise TraceError("torch_xla would run it on the CPU") from None
    if isinstance(expected, list | tuple):
        return [_conform(*pair) for pair in zip(result, expected, strict=True)]
    return _conform(result, expected)


def _conform(result: Any, expected: Any) -> Any:
    if not isinstance(expected, Tensor) or result is None:
        return result
    shape = Context.shape_of(expected)
    if not result.is_xla or [size for size in result.shape if size != 1] != [size for size in shape if size != 1]:
        raise TraceError(f"torch_xla gives it the shape {tuple(result.shape)} on {result.device}, and eager {shape}")
    result = _torch_xla.functional(result)
    return _torch_xla.stored_as(result if result.shape == shape else result.reshape(shape), expected.dtype)
