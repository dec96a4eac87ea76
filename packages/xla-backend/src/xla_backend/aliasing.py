"""Inputs that share memory otherwise than they did when their graph was traced.

A functional graph reads every input as it was before the call, so it would miss an update made through another name.
Dynamo has no guard for that. Such a call is traced afresh, and AOTAutograd then sees which inputs are views of one.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from xla_backend._torch import generated_forward, storage_identity

_MAX_PATTERNS = 8


def retracing_for_aliases(
    compiled: Callable[..., Any],
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_again: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> Callable[..., Any]:
    positions = [at for at, value in enumerate(example_inputs) if _has_own_storage(value)]
    if len(positions) < 2:
        return compiled

    def pattern_of(inputs: Sequence[Any]) -> tuple[int, ...]:
        """For each tensor, the first one with the same storage. Empty if no two share one."""
        storages = list(map(storage_identity, map(inputs.__getitem__, positions)))
        if len(set(storages)) == len(storages):
            return ()
        first: dict[int, int] = {}
        return tuple(first.setdefault(storage, at) for at, storage in enumerate(storages))

    @functools.lru_cache(_MAX_PATTERNS)
    def retraced(_pattern: tuple[int, ...]) -> Callable[..., Any]:
        # Dynamo keeps its graphs by code object, so each pattern gets a new one.
        return compile_again(generated_forward(copy.copy(module)))

    traced = pattern_of(example_inputs)

    def run(*inputs: Any) -> Any:
        pattern = pattern_of(inputs)
        return compiled(*inputs) if pattern == traced else retraced(pattern)(*inputs)

    return run


def _has_own_storage(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and value.device.type in ("cpu", "cuda")
