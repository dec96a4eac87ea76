"""A whole program as pending work on placeholders."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_xla.runtime as xr
from torch import Tensor

from xla_backend.lazy import _torch_xla
from xla_backend.lazy.passes import count_readers
from xla_backend.lazy.rules.context import Scope
from xla_backend.lazy.tracing import interpret
from xla_backend.runtime import Program


class Variant(NamedTuple):
    """What shapes a graph besides the shapes of its inputs."""

    donors: tuple[int, ...] = ()
    """The positions of the inputs whose buffers the user has given up."""
    shardings: tuple[Any, ...] = ()
    """Under SPMD, one for each input on the device; None means replicated."""


def record(
    program: Program, scope: Scope, fold_flags: Callable[[Tensor], Tensor] = lambda flags: flags
) -> tuple[list[Tensor], list[int | Tensor | None]]:
    """The results, then the flags of any checks; and for each parameter its input, its value, or None for the seed."""
    inputs = _placeholders(program)
    sources: dict[int, int | None] = {_torch_xla.parameter_id(tensor): at for at, tensor in enumerate(inputs)}
    sources[_torch_xla.SEED_ID] = None
    # torch_xla leaves out of a graph any result that is an input or a repeat, unless it is a clone.
    results = [result.clone() for result in interpret(program.module, inputs, scope)]
    if scope.checks:
        results.append(fold_flags(torch.stack([check.flag for check in scope.checks])))
    return results, [sources.get(source, constant) for source, constant in _torch_xla.parameters_of(results)]


def _placeholders(program: Program) -> list[Tensor]:
    variant = program.variant if isinstance(program.variant, Variant) else Variant()
    shardings, tensors = iter(variant.shardings), []
    for position, node in enumerate(program.module.graph.find_nodes(op="placeholder")):
        value = node.meta["val"]
        if xr.is_spmd():
            sharding = next(shardings, None) if value.is_xla else None
            tensors.append(_torch_xla.sharded_placeholder(value.shape, value.dtype, sharding))
        else:
            tensors.append(_torch_xla.placeholder(value.shape, value.dtype))
        # A buffer that another partition or a fallback also reads has to outlive this one.
        if node.meta.get("donor", position in variant.donors) and node.meta.get("readers") == count_readers(node):
            _torch_xla.set_donor(tensors[-1], True)
    return tensors
