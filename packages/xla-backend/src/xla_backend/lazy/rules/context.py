"""The table of rules, and what a rule is told about its node."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from xla_backend._torch import OpOverload, OpOverloadPacket, functional_overloads
from xla_backend.lazy import _torch_xla
from xla_backend.lazy.checks import Check
from xla_backend.nodes import SYMBOLIC, describe, tensors_in

aten = torch.ops.aten

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[OpOverload, Callable[..., Any]] = {}
"""A rule takes a `Context`, then every positional argument of the schema, then the keyword-only ones given."""

# Stands in for a size that only the data decides, while support is probed.
_UNKNOWN_SIZE = 8


def rule(*ops: OpOverload | OpOverloadPacket) -> Callable[[Rule], Rule]:
    """Declare a rule. A packet stands for all of its functional overloads on tensors."""

    def register(function: Rule) -> Rule:
        for overload in itertools.chain(*map(functional_overloads, ops)):
            assert overload not in RULES, f"{overload} has two rules"
            RULES[overload] = function
        return function

    return register


def ops_named(names: str) -> list[OpOverloadPacket]:
    return [getattr(aten, name) for name in names.split()]


def number_of(value: Any) -> Any:
    return _torch_xla.hint(value, _UNKNOWN_SIZE) if isinstance(value, SYMBOLIC) else value


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type that eager computes and accumulates in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(opmath(tensor.dtype))


@dataclass
class Scope:
    """What the nodes of one graph share."""

    device: torch.device
    on_cpu: bool
    checks: list[Check] = field(default_factory=list)


@dataclass(frozen=True)
class Context:
    node: fx.Node
    scope: Scope

    @staticmethod
    def shape_of(fake: Tensor) -> tuple[int, ...]:
        return tuple(map(number_of, fake.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first result."""
        return self.shape_of(tensors_in(self.node)[0])

    @property
    def dtype(self) -> torch.dtype:
        """Of the first result."""
        return tensors_in(self.node)[0].dtype

    @property
    def on_cpu(self) -> bool:
        """Whether the device is a CPU. What is measured to be faster there may well be slower on a TPU."""
        return self.scope.on_cpu

    def native(self, *args: Any, **kwargs: Any) -> Any:
        """Call torch_xla's own kernel for this operator."""
        return self.node.target(*args, **kwargs)  # type: ignore[operator]

    def full(self, shape: Sequence[int], value: Any, dtype: torch.dtype | None = None) -> Tensor:
        return _torch_xla.functional(torch.full(shape, value, dtype=dtype or self.dtype, device=self.scope.device))

    def iota(self, length: int) -> Tensor:
        return _torch_xla.functional(torch.arange(length, device=self.scope.device))

    def forbid(self, wrong: Tensor, kind: type[Exception], problem: str, **shortcut: Any) -> None:
        """Have the call raise if any element of `wrong` is true. XLA itself would carry on with some number."""
        self.scope.checks.append(Check(wrong.any(), kind, f"{problem} in {describe(self.node)}", **shortcut))
