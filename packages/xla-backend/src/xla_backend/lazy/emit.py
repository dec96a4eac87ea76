"""A program as torch_xla lowers it, for another compiler to take. Nothing is compiled or run."""

import functools

from xla_backend.lazy import _torch_xla
from xla_backend.lazy.recording import record
from xla_backend.lazy.rules.context import Scope
from xla_backend.lazy.tracing import traced
from xla_backend.runtime import Emitted, Program


def emit(program: Program) -> Emitted:
    return traced(program.device, functools.partial(_emit, program))


def _emit(program: Program, scope: Scope) -> Emitted:
    results, sources = record(program, scope, fold_flags=lambda flags: ~flags.any())
    text, proto, json = _torch_xla.hlo_of(results, program.name)
    stablehlo, bytecode = _torch_xla.stablehlo_of(results)
    return Emitted(stablehlo, bytecode, text, proto, json, sources, has_checks=bool(scope.checks))
