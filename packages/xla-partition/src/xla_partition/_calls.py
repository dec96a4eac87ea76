"""What a node's target and metadata say about the call, without running it."""

import inspect
import operator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
from torch.fx import Node

from ._torch import OpOverload, OpOverloadPacket, schema, tensor_overloads

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_FUNCTIONAL_MODULES = ("torch.nn.functional", "torch.functional")


def value(node: Node) -> Any:
    """The example value that the tracer left, or None."""
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")


def is_number(node: Node) -> bool:
    return isinstance(value(node), (*_NUMBERS, torch.Size))


def attribute(node: Node) -> Any:
    """The object that a `get_attr` or `call_module` node names."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def short_name(target: object) -> str:
    """The name without namespace or overload, which `x.sin()`, `torch.sin` and `aten.sin.default` share."""
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def module_name(target: object) -> str:
    return getattr(target, "__module__", None) or ""


def is_torch_functional(target: object) -> bool:
    return module_name(target) in _FUNCTIONAL_MODULES


def overloads(target: object) -> tuple[OpOverload, ...]:
    """The operators that a function or a method name may dispatch to; empty if it is not one of torch's."""
    if isinstance(target, OpOverload):
        return (target,)
    is_binding = isinstance(target, BuiltinFunctionType) and module_name(target).partition(".")[0] == "torch"
    if isinstance(target, str | MethodDescriptorType) or is_binding or is_torch_functional(target):
        target = getattr(torch.ops.aten, short_name(target), None)
    return tensor_overloads(target) if isinstance(target, OpOverloadPacket) else ()


def named_arguments(node: Node) -> dict[str, Any]:
    """A call's arguments by name, defaults included, as far as the target's signature is known."""
    defaults: dict[str, Any] = {}
    names: list[str] = []
    if isinstance(node.target, FunctionType):
        parameters = inspect.signature(node.target).parameters
        names = list(parameters)
        defaults = {name: parameter.default for name, parameter in parameters.items()}
    elif len(candidates := overloads(node.target)) == 1:
        arguments = schema(candidates[0]).arguments
        names = [argument.name for argument in arguments]
        defaults = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    return defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def returns_sequence(node: Node) -> bool | None:
    """Whether a node gives a tuple or list rather than a tensor; None if there is no telling."""
    if (example := value(node)) is not None:
        return isinstance(example, tuple | list)
    if node.op not in ("call_function", "call_method"):
        return None
    returns = [schema(op).returns for op in overloads(node.target)]
    answers = {len(types) > 1 or any(isinstance(each.type, torch.ListType) for each in types) for types in returns}
    return answers.pop() if len(answers) == 1 else None


def unpacked(node: Node) -> Node | None:
    """For a `getitem` that picks one of several results, the node that produced them."""
    if node.target is not operator.getitem:
        return None
    producer, index = node.args
    if not isinstance(producer, Node) or len(node.all_input_nodes) > 1:
        return None
    answer = returns_sequence(producer)
    if answer is None:
        answer = (
            isinstance(index, int) and producer.op.startswith("call_") and module_name(producer.target) != "_operator"
        )
    return producer if answer else None
