"""A program as a graph in torch_xla's cache, and the call that runs it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch_xla.runtime as xr
from torch import Tensor
from torch.nn import Parameter

from xla_backend.counters import count_copy, live
from xla_backend.lazy import _torch_xla
from xla_backend.lazy.checks import Checker
from xla_backend.lazy.passes import count_readers
from xla_backend.lazy.rules.context import Scope
from xla_backend.lazy.tracing import interpret, traced
from xla_backend.runtime import Program


class Variant(NamedTuple):
    """What shapes a graph besides the shapes of its inputs."""

    donors: tuple[int, ...] = ()
    """The positions of the inputs whose buffers the user has given up."""
    shardings: tuple[Any, ...] = ()
    """Under SPMD, one for each input on the device; None means replicated."""


class _Graph(NamedTuple):
    key: bytes
    sources: list[int]
    """For each parameter, its place among the inputs, then the constants, then the seed."""
    constants: list[Tensor]
    takes_seed: bool
    checker: Checker | None
    """If there is one, the last result holds its flags."""


class LazyExecutable:
    def __init__(self, program: Program) -> None:
        self._device = str(program.device)
        self._cpu_inputs = [position for position, value in enumerate(program.inputs) if value.is_cpu]
        self._computed: list[int] | None = None
        self._compile = functools.partial(traced, program.device, functools.partial(_compile, program))
        self._graph = self._compile()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        graph, device = self._graph, self._device
        values = [*tensors, *graph.constants]
        for position in self._cpu_inputs:
            count_copy("a CPU scalar goes to the device", values[position].nbytes)
            values[position] = _torch_xla.upload(values[position], device)
        if self._computed is None:
            self._computed = [position for position, tensor in enumerate(tensors) if not isinstance(tensor, Parameter)]
        for position in self._computed:
            values[position] = _torch_xla.truly_typed(values[position])
        _torch_xla.materialise(values)
        if graph.takes_seed:
            values.append(_next_seed(device))
        parameters = [values[source] for source in graph.sources]
        might_fail = graph.checker and graph.checker.might_fail(values)
        try:
            results = _torch_xla.run_graph(graph.key, parameters, device)
        except _torch_xla.Evicted:
            live.compiles += 1
            results = _torch_xla.run_graph(self._compile().key, parameters, device)
        if graph.checker:
            flags = results.pop()
            if might_fail:
                graph.checker.verify(flags)
        return results


def _next_seed(device: str) -> Tensor:
    """The device's random state as an operand. The state then moves on, by another step than the graph takes inside."""
    with _torch_xla.lock:
        seed = _torch_xla.get_seed(device)
        _torch_xla.set_seed((seed * 6364136223846793005 + 1442695040888963407) % 2**64, device)
    return _torch_xla.upload(torch.tensor(seed - 2**64 * (seed >> 63), device="cpu"), device)


def _compile(program: Program, scope: Scope) -> _Graph:
    inputs = _placeholders(program)
    positions = {_torch_xla.parameter_id(tensor): position for position, tensor in enumerate(inputs)}
    # torch_xla leaves out of a graph any result that is an input or a repeat, unless it is a clone.
    results = [result.clone() for result in interpret(program.module, inputs, scope)]
    if scope.checks:
        results.append(torch.stack([check.flag for check in scope.checks]))
    parameters = _torch_xla.parameters_of(results)
    sources, constants = [], []
    for source, tensor in parameters:
        if source in positions:
            sources.append(positions[source])
        elif source == _torch_xla.SEED_ID:
            sources.append(-1)
        else:
            sources.append(len(inputs) + len(constants))
            constants.append(tensor)
    nodes = {node: position for position, node in enumerate(program.module.graph.find_nodes(op="placeholder"))}
    checker = Checker(scope.checks, nodes) if scope.checks else None
    return _Graph(_torch_xla.compile_graph(results), sources, constants, -1 in sources, checker)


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
