"""Who is timed, and where."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Contender:
    backend: str | Callable[..., Any] | None
    """What `torch.compile` is given; None runs the model uncompiled."""
    environment: str = "latest"
    device: str = "cpu"
    rivals: tuple[str, ...] = ()
    """The contenders that the report compares this one with."""
    mode: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.backend == "xla"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.backend is None else torch.compile(function, backend=self.backend, mode=self.mode)


CONTENDERS = {
    "eager": Contender(None),
    "inductor": Contender("inductor"),
    "openxla": Contender("openxla", "floor", "xla"),
    "xla": Contender("xla", rivals=("eager", "inductor", "openxla")),
    "xla-reduce-overhead": Contender("xla", rivals=("eager", "inductor", "openxla"), mode="reduce-overhead"),
    "xla-floor": Contender("xla", "floor", rivals=("openxla",)),
    "xla-on-torch_xla": Contender("xla", "floor", "xla", rivals=("openxla",)),
}
DEFAULT_CONTENDERS = ["eager", "inductor", "openxla", "xla"]
