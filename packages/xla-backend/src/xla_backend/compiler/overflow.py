"""Python numbers that a tensor's dtype cannot hold. Eager raises on some of them, and XLA would wrap them all."""

import math
from typing import Any

import torch
from torch import fx

from xla_backend._compat._torch import outside_tracing
from xla_backend.graph.nodes import arguments, packet_of, packets_named, split_arguments, tensors_in

# The operators that convert a number to their result's dtype, and that take operands of one element.
_CONVERTING = packets_named(
    "add clamp clamp_max clamp_min constant_pad_nd fill full full_like hardtanh index_fill masked_fill new_full pow "
    "scalar_tensor scatter sub"
)
_NUMBERS = ("alpha", "exponent", "fill_value", "max", "max_val", "min", "min_val", "s", "value")


def overflow_refusal(node: fx.Node) -> str | None:
    """Which of them eager refuses depends on the operator and on torch's version, so it is asked, on blank operands."""
    if packet_of(node) not in _CONVERTING or not (results := tensors_in(node)):
        return None
    given = arguments(node)
    if all(_fits(given.get(name), results[0].dtype) for name in _NUMBERS):
        return None
    args, kwargs = split_arguments(node)
    kwargs = {name: "cpu" if name == "device" else value for name, value in kwargs.items() if name in node.kwargs}
    with outside_tracing():
        try:
            node.target(*map(_blank, args), **kwargs)  # type: ignore[operator]
        except RuntimeError as error:
            return f"eager refuses its number: {error}"
    return None


def _fits(number: Any, dtype: torch.dtype) -> bool:
    if not isinstance(number, int | float) or dtype == torch.bool:
        return True
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _blank(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [1] * len(argument)
    if not isinstance(argument, fx.Node):
        return argument
    tensors = tensors_in(argument)
    return torch.zeros([1] * tensors[0].ndim, dtype=tensors[0].dtype, device="cpu") if tensors else 0
