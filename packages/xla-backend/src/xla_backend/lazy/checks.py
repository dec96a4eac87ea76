"""Faults that XLA passes over, such as an index out of range. A graph flags them, and the call raises."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from xla_backend.lazy import _torch_xla
from xla_backend.nodes import base_of

# Past this many indices, reading them costs more than waiting for the flags.
_MAX_READ = 2**14


class Check(NamedTuple):
    flag: Tensor
    kind: type[Exception]
    message: str
    indices: fx.Node | None = None
    valid: range = range(0)
    """The flag stays down if every element of `indices` is in here."""


class Checker:
    """Reading the flags means waiting for the whole graph, so it is done only if one of them might be up."""

    def __init__(self, checks: Sequence[Check], positions: Mapping[fx.Node, int]) -> None:
        self._errors = [(check.kind, check.message) for check in checks]
        self._ranges: set[tuple[int, range]] = set()
        self._always_reads = False
        self._has_passed = False
        # A flag that depends on no input needs reading only once.
        for check in (check for check in checks if _torch_xla.parameters_of([check.flag])):
            source = base_of(check.indices) if check.indices else None
            if source and source in positions and _is_readable(source.meta["val"]):
                self._ranges.add((positions[source], check.valid))
            else:
                self._always_reads = True

    def might_fail(self, inputs: Sequence[Tensor]) -> bool:
        if self._always_reads or not self._has_passed:
            return True
        for position, valid in self._ranges:
            indices = inputs[position].cpu().numpy()
            if indices.min() < valid.start or indices.max() >= valid.stop:
                return True
        return False

    def verify(self, flags: Tensor) -> None:
        for is_up, (kind, message) in zip(flags.cpu().tolist(), self._errors, strict=True):
            if is_up:
                raise kind(message)
        self._has_passed = True


def _is_readable(fake: Tensor) -> bool:
    return fake.dtype in (torch.int32, torch.int64) and fake.numel() <= _MAX_READ
