"""What a runtime brings to the compiler besides itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import fx

from xla_backend._torch import OpOverload, trace_to_aten
from xla_backend.runtime import Runtime

Decompositions: TypeAlias = Mapping[OpOverload, Callable[..., Any]]
GraphPass: TypeAlias = Callable[[fx.GraphModule], None]


@dataclass(frozen=True)
class Pipeline:
    runtime: Runtime
    device: torch.device
    decompositions: Decompositions = field(default_factory=dict)
    passes: Sequence[GraphPass] = ()
    trace: Callable[..., Callable[..., Any]] = trace_to_aten
    """Takes Dynamo's graph, its inputs, a compiler of ATen graphs and the decompositions, and returns what to call."""
