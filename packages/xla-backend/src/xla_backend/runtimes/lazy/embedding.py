"""A run of nodes that have lowering rules, as one computation in torch_xla's graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor, fx

from xla_backend._compat import _jax
from xla_backend.graph.nodes import all_nodes, is_random
from xla_backend.lowering.barriers import Seal
from xla_backend.lowering.checks import Check
from xla_backend.lowering.context import Scope
from xla_backend.lowering.dtypes import JAX_DTYPES
from xla_backend.lowering.interpreter import interpret_nodes
from xla_backend.lowering.random_bits import RandomStream
from xla_backend.lowering.target import Target
from xla_backend.runtimes.lazy import _torch_xla

# A platform that JAX does not know, and so lowers for without calls into jaxlib's own kernels.
_PORTABLE = "portable"


class Shared(NamedTuple):
    """What every run of one program is given."""

    module: fx.GraphModule
    target: Target
    zero: Tensor
    """For the `Seal`. It also tells torch_xla the device of a computation that has no other operand."""
    seed: Tensor


def embed(
    shared: Shared, number: int, run: Sequence[fx.Node], values: dict[fx.Node, Any]
) -> tuple[Tensor | None, list[Check]]:
    """Add to `values` what other nodes need of this run. Returns whether each of its checks holds, and the checks."""
    inside = set(run)
    sources = list(dict.fromkeys(source for node in run for source in node.all_input_nodes if source not in inside))
    subgraphs = [source for source in sources if source.op == "get_attr"]
    sources = [source for source in sources if source.op != "get_attr"]
    results = [node for node in run if isinstance(node.meta.get("val"), Tensor) and not inside.issuperset(node.users)]
    seeds = [shared.seed] if _draws(shared.module, [*subgraphs, *run]) else []
    checks: list[Check] = []

    def partition(zero: Array, *operands: Array) -> tuple[Array, ...]:
        random = RandomStream(operands[-1], number) if seeds else None
        scope = Scope(shared.target, Seal(shared.target, zero), random)
        arrays: dict[fx.Node, Any] = dict(zip(sources, operands, strict=False))
        interpret_nodes(shared.module, [*subgraphs, *run], arrays, scope)
        checks.extend(check for _, check in scope.checks)
        flags = [jnp.stack([holds for holds, _ in scope.checks])] if checks else []
        return *(arrays[node] for node in results), *flags

    operands = [shared.zero, *(values[source] for source in sources), *seeds]
    with _jax.own_jax_settings(), _jax.only_lowering():
        kinds = [jax.ShapeDtypeStruct(tuple(tensor.shape), JAX_DTYPES[tensor.dtype]) for tensor in operands]
        traced = jax.jit(partition, keep_unused=True).trace(*kinds)
        module = traced.lower(lowering_platforms=(_PORTABLE,)).compiler_ir()
    if not results and not checks:
        return None, []
    tensors = _torch_xla.call_hlo(_jax.to_hlo(module).as_serialized_hlo_module_proto(), operands)
    values.update(zip(results, tensors, strict=False))
    return tensors[-1] if checks else None, checks


def _draws(module: fx.GraphModule, nodes: Sequence[fx.Node]) -> bool:
    inner = (all_nodes(getattr(module, str(node.target))) if node.op == "get_attr" else [node] for node in nodes)
    return any(is_random(node) for group in inner for node in group)
