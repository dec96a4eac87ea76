"""The runtime for `cpu` and `cuda` tensors: our own lowering, on XLA as jaxlib ships it."""

import torch

from xla_backend.lowering.decompositions import decompositions
from xla_backend.pipeline import Pipeline
from xla_backend.pjrt.runtime import PjrtRuntime

__all__ = ["pipeline"]


def pipeline(device: torch.device) -> Pipeline:
    return Pipeline(PjrtRuntime(), device, decompositions())
