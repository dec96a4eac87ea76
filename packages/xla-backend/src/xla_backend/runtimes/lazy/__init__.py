"""The runtime for `xla` tensors: our lowering, embedded in torch_xla's graph."""

import functools

import torch
import torch_xla

from xla_backend.lowering.decomposing import decompositions
from xla_backend.rewrites.passes.grouped_heads import share_grouped_heads
from xla_backend.rewrites.passes.linalg_checks import unwrap_linalg_checks
from xla_backend.runtime import Pipeline
from xla_backend.runtimes.lazy.capture import allow_symbolic_norms, trace_to_aten
from xla_backend.runtimes.lazy.lazy_emit import emit
from xla_backend.runtimes.lazy.lazy_passes import PASSES
from xla_backend.runtimes.lazy.lazy_runtime import LazyRuntime

__all__ = ["pipeline"]


def pipeline(device: torch.device) -> Pipeline:
    _require_matching_versions(torch.__version__, torch_xla.__version__)
    allow_symbolic_norms()
    device = torch_xla.device() if device.index is None else device
    passes = (unwrap_linalg_checks, share_grouped_heads, *PASSES)
    trace = functools.partial(trace_to_aten, device)
    return Pipeline(LazyRuntime(device), device, decompositions(), passes, trace, emit)


def _require_matching_versions(torch_version: str, torch_xla_version: str) -> None:
    wanted = torch_xla_version.split(".")[:2]
    if torch_version.split(".")[:2] != wanted:
        raise RuntimeError(
            f"torch_xla {torch_xla_version} works only with torch {'.'.join(wanted)}, "
            f"but this is torch {torch_version}. Install a matching pair, such as torch 2.9 and torch_xla 2.9, "
            "or use cpu or cuda tensors, which need no torch_xla."
        )
