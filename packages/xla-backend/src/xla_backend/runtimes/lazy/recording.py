"""A whole program as pending work on placeholders."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch_xla.runtime as xr
from jax import lax
from torch import Tensor, fx

from xla_backend._compat._torch import tree_leaves
from xla_backend.graph import marks
from xla_backend.lowering.checks import Check
from xla_backend.lowering.registry import rule_for
from xla_backend.lowering.target import Target
from xla_backend.runtime import Program
from xla_backend.runtimes.lazy import _torch_xla
from xla_backend.runtimes.lazy.embedding import Shared, embed
from xla_backend.runtimes.lazy.lazy_passes import count_readers
from xla_backend.runtimes.lazy.tracing import trace_kernel

# The sources of the parameters that hold the device's seed: as one int64, and as two int32.
SEED, SEED_WORDS = -1, -2


class Variant(NamedTuple):
    """What shapes a graph besides the shapes of its inputs."""

    precision: str
    """torch_xla's setting for matrix products."""
    donors: tuple[int, ...] = ()
    """The positions of the inputs whose buffers the user has given up."""
    shardings: tuple[Any, ...] = ()
    """Under SPMD, one for each input on the device; None means replicated."""


class Recording(NamedTuple):
    results: list[Tensor]
    """If there are checks, the last says whether each holds or, in an export, whether all do."""
    parameters: list[int | Tensor]
    """For each, the position of its input, a seed's source, or a constant's value."""
    checks: list[Check]


def record(program: Program, *, is_export: bool = False) -> Recording:
    variant = program.variant if isinstance(program.variant, Variant) else Variant(_torch_xla.matmul_precision())
    graph, target = program.module.graph, _target(variant, is_export)
    inputs = _placeholders(program, variant)
    takes_words = not target.has_64_bits and not is_export
    seed = _torch_xla.placeholder((2,), torch.int32) if takes_words else _torch_xla.placeholder((), torch.int64)
    # torch_xla's XLA removes barriers early, so only a parameter is hidden from it. An export has no room for one.
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    zero = zero.to(program.device) if is_export else _torch_xla.upload(zero, str(program.device))
    shared = Shared(program.module, target, zero, seed)

    values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    flags, checks = [], []
    for number, (is_lowered, run) in enumerate(itertools.groupby(_calls(graph), _is_lowered)):
        if not is_lowered:
            for node in run:
                values[node] = trace_kernel(node, values.__getitem__)
        elif (embedded := embed(shared, number, list(run), values))[0] is not None:
            flags.append(embedded[0])
            checks += embedded[1]

    # torch_xla leaves out of a graph any result that is an input or a repeat, unless it is a clone.
    results = [values[node].clone() for node in tree_leaves(graph.output_node().args)]
    if checks:
        results.append(torch.cat(flags).all() if is_export else torch.cat(flags))
    sources = {_torch_xla.parameter_id(tensor): at for at, tensor in enumerate(inputs)}
    sources |= {_torch_xla.SEED_ID: SEED, _torch_xla.parameter_id(seed): SEED_WORDS if takes_words else SEED}
    parameters = [sources.get(source, constant) for source, constant in _torch_xla.parameters_of(results)]
    return Recording(results, parameters, checks)


def _target(variant: Variant, is_export: bool) -> Target:
    precision = lax.Precision(variant.precision)
    platform = xr.device_type().lower()
    return Target(platform, precision, precision, is_tuned=not is_export, has_fast_bfloat16=False, in_torch_xla=True)


def _calls(graph: fx.Graph) -> Sequence[fx.Node]:
    """With each `getitem` right after the operator that it unpacks, so that only tensors pass between runs."""

    def with_items(node: fx.Node) -> list[fx.Node]:
        items = (with_items(user) for user in node.users if user.target is operator.getitem)
        return [node, *itertools.chain(*items)]

    operators = (node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem)
    return [call for node in operators for call in with_items(node)]


def _is_lowered(node: fx.Node) -> bool:
    return _is_lowered(node.all_input_nodes[0]) if node.target is operator.getitem else bool(rule_for(node.target))


def _placeholders(program: Program, variant: Variant) -> list[Tensor]:
    shardings, tensors = iter(variant.shardings), []
    for position, node in enumerate(program.module.graph.find_nodes(op="placeholder")):
        value = node.meta["val"]
        if xr.is_spmd():
            sharding = next(shardings, None) if value.is_xla else None
            tensors.append(_torch_xla.sharded_placeholder(value.shape, value.dtype, sharding))
        else:
            tensors.append(_torch_xla.placeholder(value.shape, value.dtype))
        # A buffer that another partition or a fallback also reads has to outlive this one.
        is_donor = position in variant.donors if (marked := marks.IS_DONOR.of(node)) is None else marked
        if is_donor and marks.READERS.of(node) == count_readers(node):
            _torch_xla.set_donor(tensors[-1], True)
    return tensors
