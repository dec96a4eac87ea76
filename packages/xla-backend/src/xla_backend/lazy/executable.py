"""A program as a graph in torch_xla's cache, and the call that runs it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from xla_backend.counters import count_copy, live
from xla_backend.lazy import _torch_xla
from xla_backend.lazy.checks import Checker
from xla_backend.lazy.recording import record
from xla_backend.lazy.rules.context import Scope
from xla_backend.lazy.tracing import traced
from xla_backend.runtime import Program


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
        self._dtypes = [value.dtype for value in program.inputs]
        self._computed: list[int] | None = None
        self._compile = functools.partial(traced, program.device, functools.partial(_compile, program))
        self._graph = self._compile()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        graph, device = self._graph, self._device
        values = [*tensors, *graph.constants]
        for position in self._cpu_inputs:
            count_copy("a CPU scalar goes to the device", values[position].nbytes)
            values[position] = _torch_xla.upload(values[position], device)
        if self._computed is None:  # Parameters are stored as they say, and too many to ask on every call.
            self._computed = [position for position, tensor in enumerate(tensors) if not isinstance(tensor, Parameter)]
        for position in self._computed:
            values[position] = _torch_xla.stored_as(values[position], self._dtypes[position])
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
    results, parameters = record(program, scope)
    positions = {node: position for position, node in enumerate(program.module.graph.find_nodes(op="placeholder"))}
    sources: list[int] = []
    constants: list[Tensor] = []
    for parameter in parameters:
        if isinstance(parameter, Tensor):
            sources.append(len(positions) + len(constants))
            constants.append(parameter)
        else:
            sources.append(-1 if parameter is None else parameter)
    checker = Checker(scope.checks, positions) if scope.checks else None
    return _Graph(_torch_xla.compile_graph(results), sources, constants, -1 in sources, checker)
