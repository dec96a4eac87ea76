"""Who is timed, and where."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import peers


@dataclass(frozen=True)
class Contender:
    backend: str | Callable[..., Any] | None
    """What `torch.compile` is given; None runs the model uncompiled."""
    environment: str = "latest"
    device: str = "cpu"
    rivals: tuple[str, ...] = ()
    """The contenders that the report compares this one with."""
    mode: str | None = None
    options: dict[str, Any] | None = None
    session: Callable[..., Any] | None = None
    """For another runtime: what opens the model once it is exported to ONNX."""

    @property
    def is_ours(self) -> bool:
        return self.backend == "xla"

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.session:
            return peers.through_onnx(self.session, function)
        if self.backend is None:
            return function
        if self.backend == "inductor" and self.options:
            # Dynamo reads `freezing` too, before the options apply.
            importlib.import_module("torch._inductor.config").freezing = self.options["freezing"]
        return torch.compile(function, backend=self.backend, mode=self.mode, options=self.options)


FROZEN = {"freezing": True}
CONTENDERS = {
    "eager": Contender(None),
    "inductor": Contender("inductor"),
    "openxla": Contender("openxla", "floor", "xla"),
    "xla": Contender("xla", rivals=("eager", "inductor", "openxla")),
    "xla-reduce-overhead": Contender("xla", rivals=("eager", "inductor", "openxla"), mode="reduce-overhead"),
    "xla-floor": Contender("xla", "floor", rivals=("openxla",)),
    "xla-on-torch_xla": Contender("xla", "floor", "xla", rivals=("openxla",)),
    "inductor-frozen": Contender("inductor", options=FROZEN),
    "onnxruntime": Contender(None, "peers", session=peers.onnx_runtime),
    "onnxruntime-int8": Contender(None, "peers", session=peers.onnx_runtime_in_int8),
    "openvino": Contender(None, "peers", session=peers.openvino),
    "xla-frozen": Contender("xla", rivals=("inductor-frozen", "onnxruntime", "openvino"), options=FROZEN),
}
DEFAULT_CONTENDERS = ["eager", "inductor", "openxla", "xla"]
