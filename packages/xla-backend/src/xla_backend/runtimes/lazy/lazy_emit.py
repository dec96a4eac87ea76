"""A program as torch_xla's graph holds it, for another compiler to take. Nothing is compiled or run."""

import functools

from xla_backend.runtime import Emitted, Program
from xla_backend.runtimes.lazy import _torch_xla
from xla_backend.runtimes.lazy.recording import SEED, record
from xla_backend.runtimes.lazy.tracing import traced


def emit(program: Program) -> Emitted:
    return traced(program.device, functools.partial(_emit, program))


def _emit(program: Program) -> Emitted:
    results, parameters, checks = record(program, is_export=True)
    text, proto, json = _torch_xla.hlo_of(results, program.name)
    stablehlo, bytecode = _torch_xla.stablehlo_of(results)
    sources = [None if isinstance(source, int) and source == SEED else source for source in parameters]
    return Emitted(stablehlo, bytecode, text, proto, json, sources, has_checks=bool(checks))
