"""What a runtime brings to the compiler besides itself."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import fx

from xla_backend._torch import trace_to_aten
from xla_backend.rewrites.cutting import cut
from xla_backend.runtime import Decompositions, Runtime

GraphPass: TypeAlias = Callable[[fx.GraphModule], None]


@dataclass(frozen=True)
class Pipeline:
    runtime: Runtime
    device: torch.device
    decompositions: Decompositions = field(default_factory=dict)
    passes: Sequence[GraphPass] = ()
    trace: Callable[..., Callable[..., Any]] = field(default=functools.partial(trace_to_aten, partition_fn=cut))
    """Takes Dynamo's graph, its inputs, a compiler of ATen graphs and the decompositions, and returns what to call."""
