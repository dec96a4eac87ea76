"""Every private torch name that this package uses."""

import copy
import functools
from collections.abc import Callable, Collection

import torch
from torch import fx
from torch._higher_order_ops import effects
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import _side_effectful_functions

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

SCALAR_ASSERTIONS = frozenset(
    {
        torch._assert,
        torch._check,
        torch._check_is_size,
        torch.ops.aten._assert_scalar.default,
        torch.ops.aten.sym_constrain_range.default,
        torch.ops.aten.sym_constrain_range_for_size.default,
    }
)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@functools.cache
def tensor_overloads(packet: OpOverloadPacket) -> tuple[OpOverload, ...]:
    """A packet's overloads, without the `out=` forms and TorchScript's builtins for lists and numbers."""
    overloads = (getattr(packet, name) for name in packet.overloads())
    return tuple(
        op
        for op in overloads
        if torch._C._dispatch_has_kernel(op.name()) and not any(argument.is_out for argument in op._schema.arguments)
    )


def is_composite(op: OpOverload) -> bool:
    """Whether an op is made of other ops, in which case its schema does not bind what it aliases."""
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    )


def has_declared_effect(op: OpOverload | HigherOrderOperator) -> bool:
    if op in _side_effectful_functions:
        return True
    lookup: Callable[[object], object] = getattr(effects, "_get_effect", None) or vars(effects)["SIDE_EFFECTS"].get
    return lookup(op) is not None


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def traced_together(tensors: Collection[object]) -> bool:
    """Whether these are fake tensors of one trace, so that they share storage just where the real ones did."""
    modes = {id(tensor.fake_mode) for tensor in tensors if isinstance(tensor, FakeTensor)}
    return len(modes) == 1 and all(type(tensor) is FakeTensor and tensor.layout == torch.strided for tensor in tensors)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def copy_codegen(source: fx.Graph, destination: fx.Graph) -> None:
    destination.set_codegen(copy.copy(source._codegen))


def lazy_graph_module(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """A graph module that generates its Python code when first called; one that is only compiled never does."""
    return _LazyGraphModule(root, graph)
