"""What the backend tells whoever is listening, as `explain` does."""

from typing import Protocol

import torch
from torch import fx

from xla_backend.options import Options
from xla_backend.runtime import Program


class Listener(Protocol):
    def planned(self, host: fx.GraphModule, device: torch.device, options: Options) -> None:
        """A graph was partitioned. Its partitions are still submodules, and its refused nodes are untouched."""

    def compiled(self, partition: fx.GraphModule, program: Program, seconds: float) -> None: ...

    def remarked(self, partition: fx.GraphModule, remark: str) -> None:
        """A partition ran in eager, or cannot use buckets."""

    def copied(self, reason: str, size: int, node: fx.Node | None) -> None: ...


listeners: list[Listener] = []
