"""A program as a graph in torch_xla's cache, and the call that runs it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from xla_backend.runtime import Program
from xla_backend.runtimes.lazy import _torch_xla
from xla_backend.runtimes.lazy.recording import SEED, SEED_WORDS, record
from xla_backend.runtimes.lazy.tracing import traced
from xla_backend.runtimes.lazy.verifying import Checker
from xla_backend.telemetry.counters import count_copy, live


class _Graph(NamedTuple):
    key: bytes
    sources: list[int]
    """For each parameter, its place among the inputs, then the constants, then the forms of the seed."""
    constants: list[Tensor]
    takes_seed: bool
    takes_seed_words: bool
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
            values += _next_seed(device, as_words=graph.takes_seed_words)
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


def _next_seed(device: str, *, as_words: bool) -> list[Tensor]:
    """The device's random state, as the operands at `SEED_WORDS` and `SEED`.

    The state then advances by an LCG other than torch_xla's, so that lazy code does not repeat a graph's numbers.
    """
    with _torch_xla.lock:
        state = _torch_xla.get_seed(device)
        _torch_xla.set_seed((state * 6364136223846793005 + 1442695040888963407) % 2**64, device)
    seed = torch.tensor([state - 2**64 * (state >> 63)], device="cpu")
    forms = [seed.view(torch.int32), seed[0]] if as_words else [seed[0]]
    return [_torch_xla.upload(form, device) for form in forms]


def _compile(program: Program) -> _Graph:
    results, parameters, checks = record(program)
    sources: list[int] = []
    constants: list[Tensor] = []
    for parameter in parameters:
        if isinstance(parameter, Tensor):
            sources.append(len(program.module.graph.find_nodes(op="placeholder")) + len(constants))
            constants.append(parameter)
        else:
            sources.append(parameter)
    checker = Checker(checks, program.module.graph) if checks else None
    takes_seed = SEED in sources or SEED_WORDS in sources
    return _Graph(_torch_xla.compile_graph(results), sources, constants, takes_seed, SEED_WORDS in sources, checker)
