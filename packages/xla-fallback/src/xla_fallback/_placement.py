"""Where an operator runs, decided from metadata alone."""

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from xla_fallback._operator import Op, is_view, name_of, spellings
from xla_fallback._torch import HigherOrderOperator, OpOverload, has_kernel

CPU = torch.device("cpu")

# Its result is a Python number, so the data has to reach the host anyway.
DEFAULT_CPU_OPS = frozenset({"aten._local_scalar_dense"})

_TORCH_ACCELERATORS = ("cuda", "mps", "xpu")
_VARIABLE = "XLA_FALLBACK_CPU"
_SETTINGS = {"": "auto", "0": "auto", "false": "auto", "1": "cpu", "true": "cpu"}


class Placement(NamedTuple):
    """The device that an operator runs on, and why."""

    device: torch.device
    reason: str


class Policy:
    """The user's choices, and the rules that apply them."""

    def __init__(self, device: Literal["auto", "cpu"] | None, cpu_ops: Iterable[str | Op]) -> None:
        if device not in ("auto", "cpu", None):
            raise ValueError(f'device must be "auto", "cpu" or None, not {device!r}.')
        if isinstance(cpu_ops, str):
            raise TypeError(f"cpu_ops must be a collection of operators or names. Write [{cpu_ops!r}].")
        self._always_cpu = (device or _device_from_environment()) == "cpu"
        self._cpu_ops = frozenset(op.replace("::", ".") if isinstance(op, str) else name_of(op) for op in cpu_ops)

    def place(self, op: Op, device: torch.device) -> Placement:
        if device.type in ("cpu", "meta"):
            return Placement(device, f"its tensors are on {device}")
        if reason := _reason_to_stay(op):
            return Placement(device, reason)
        if reason := self._reason_to_leave(op, device):
            return Placement(CPU, reason)
        return Placement(device, f"torch can run it on {device.type}")

    def _reason_to_leave(self, op: Op, device: torch.device) -> str | None:
        if self._always_cpu:
            return "the fallback device is set to the CPU"
        if not self._cpu_ops.isdisjoint(spellings(op)):
            return "it is on the list of operators forced to the CPU"
        if device.type not in _TORCH_ACCELERATORS:
            return f"torch has no kernels for {device.type}"
        if isinstance(op, OpOverload) and not has_kernel(op, device.type):
            return f"it has no {device.type} kernel"
        return None


def _reason_to_stay(op: Op) -> str | None:
    if is_view(op):
        return "a view has to stay with its base"
    if isinstance(op, HigherOrderOperator):
        return "its subgraphs may name the device"
    if isinstance(op, OpOverload) and not has_kernel(op, "cpu"):
        return "it has no cpu kernel"
    return None


def _device_from_environment() -> str:
    value = os.environ.get(_VARIABLE, "")
    if value.lower() not in _SETTINGS:
        raise ValueError(f"{_VARIABLE} must be 1 or 0, not {value!r}.")
    return _SETTINGS[value.lower()]
