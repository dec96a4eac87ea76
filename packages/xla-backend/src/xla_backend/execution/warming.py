"""Compiling ahead of serving."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from xla_backend.execution.stage import Stage, being_warmed


def warm(compiled: Callable[..., Any], calls: Iterable[torch.Tensor | Sequence[Any] | Mapping[str, Any]]) -> None:
    """Compile all that these calls need, and the buckets that they fall in, so that no later call waits for it.

    Each of `calls` is a tensor, a sequence of arguments, or a mapping of keyword arguments. Each is really made, twice,
    so use the grad mode that serving will.
    """
    examples = [(call,) if isinstance(call, torch.Tensor) else call for call in calls]
    stages: dict[Stage, None] = {}
    token = being_warmed.set(stages)
    try:
        # Dynamo traces again when it sees a size change, and the graph that it ends with has not met the first calls.
        for example in examples * 2:
            compiled(**example) if isinstance(example, Mapping) else compiled(*example)
    finally:
        being_warmed.reset(token)
    for stage in stages:
        stage.compile_buckets()
