"""Keeps a CPU program's workspace in blocks that the allocator reuses.

XLA takes its workspace from `malloc` on every call. glibc maps a block of 32 MiB or more afresh each time, and
faulting its pages in again can take a quarter of the call.
"""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

_MAX_BLOCK_BYTES = 31 * 2**20
_SELDOM_STORED = ("broadcast_in_dim", "reshape", "transpose")


def workspace_flags(traced: jax.stages.Traced) -> dict[str, int]:
    # XLA logs a warning for each buffer that is over the limit.
    limit = max([_MAX_BLOCK_BYTES, *_buffer_sizes(traced.jaxpr.jaxpr)])
    return {"xla_multiheap_size_constraint_per_heap": limit} if limit < 2**31 else {}


def _buffer_sizes(jaxpr: Any) -> Iterator[int]:
    """XLA computes narrow floats in float32, so it may store them that way too."""
    for equation in jaxpr.eqns:
        if equation.primitive.name not in _SELDOM_STORED:
            avals = (result.aval for result in equation.outvars if hasattr(result.aval, "size"))
            yield from (aval.size * max(aval.dtype.itemsize, 4) for aval in avals)
        for inner in jaxprs_in_params(equation.params):
            yield from _buffer_sizes(inner)
