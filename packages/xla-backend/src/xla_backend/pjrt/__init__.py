"""The runtime for `cpu` and `cuda` tensors: our own lowering, on XLA as jaxlib ships it."""

import functools

import torch

from xla_backend._torch import trace_to_aten
from xla_backend.lowering.decompositions import decompositions, unwrap_linalg_checks
from xla_backend.pipeline import Pipeline
from xla_backend.pjrt.runtime import runtime_for
from xla_backend.rewrites.attention import share_grouped_heads
from xla_backend.rewrites.attention_dropout import ATTENTION_DECOMPOSITIONS
from xla_backend.rewrites.saved import cut_saving_channels_last
from xla_backend.rewrites.updates import write_back_parts

__all__ = ["pipeline"]


def pipeline(device: torch.device, *, holds_state: bool = False) -> Pipeline:
    """With `holds_state`, a tensor that is updated in place may move to XLA's memory."""
    passes = (unwrap_linalg_checks, share_grouped_heads, write_back_parts)
    trace = functools.partial(trace_to_aten, partition_fn=cut_saving_channels_last)
    table = {**decompositions(), **ATTENTION_DECOMPOSITIONS}
    return Pipeline(runtime_for(device, holds_state), device, table, passes, trace)
