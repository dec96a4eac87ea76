"""The runtime for `xla` tensors: torch_xla's own lowering, reached by tracing its lazy tensors."""

import functools

import torch
import torch_xla

from xla_backend.lazy.capture import allow_symbolic_norms, trace_to_aten
from xla_backend.lazy.decompositions import decompositions
from xla_backend.lazy.passes import PASSES
from xla_backend.lazy.runtime import LazyRuntime
from xla_backend.pipeline import Pipeline

__all__ = ["pipeline"]


def pipeline(device: torch.device) -> Pipeline:
    _require_matching_versions(torch.__version__, torch_xla.__version__)
    allow_symbolic_norms()
    device = torch_xla.device() if device.index is None else device
    return Pipeline(LazyRuntime(device), device, decompositions(), PASSES, functools.partial(trace_to_aten, device))


def _require_matching_versions(torch_version: str, torch_xla_version: str) -> None:
    wanted = torch_xla_version.split(".")[:2]
    if torch_version.split(".")[:2] != wanted:
        raise RuntimeError(
            f"torch_xla {torch_xla_version} works only with torch {'.'.join(wanted)}, "
            f"but this is torch {torch_version}. Install a matching pair, such as torch 2.9 and torch_xla 2.9, "
            "or use cpu or cuda tensors, which need no torch_xla."
        )
