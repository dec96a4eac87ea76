"""From a program to what XLA's compiler makes of it."""

import dataclasses
import logging
from typing import Any

import jax
import torch

from xla_backend.lowering import miscompiles
from xla_backend.lowering.kernels.cudnn import has_attention
from xla_backend.lowering.libraries import library_flags, with_best_library
from xla_backend.lowering.methods import Tuner
from xla_backend.lowering.program import Convention, emit_stablehlo, trace_program
from xla_backend.lowering.target import CudaTarget, Target
from xla_backend.runtime import Program, RunEagerly
from xla_backend.runtimes.pjrt.device import Compiler

log = logging.getLogger(__name__)

# With excess precision XLA would skip the rounding in `x.half().float()`.
_FLAGS = {"xla_allow_excess_precision": False}


def build(compiler: Compiler, program: Program, convention: Convention, tuner: Tuner | None = None) -> Any:
    """XLA's executable. If cuDNN refuses the program's attention, that is lowered to plain operators."""
    target = _target(program)
    try:
        module = lowered_module(compiler, program, convention, tuner)
        return compile_guarded(compiler, module, target, compiler_flags(compiler, program))
    except (RunEagerly, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not (isinstance(target, CudaTarget) and target.fuses_attention and has_attention(program.module)):
            raise
        log.warning("%s did not compile with cuDNN's attention, so it is tried without: %s", program.name, error)
    unfused = dataclasses.replace(target, fuses_attention=False)
    return build(compiler, dataclasses.replace(program, variant=unfused), convention)


def compile_guarded(compiler: Compiler, module: Any, target: Target, flags: dict[str, Any]) -> Any:
    return compiler.compile(
        module, _with_guards(library_flags(target) | flags, miscompiles.guarding_flags(target, module))
    )


def lowered_module(compiler: Compiler, program: Program, convention: Convention, tuner: Tuner | None = None) -> Any:
    compiler.require_usable()
    target = _target(program)
    with jax.default_device(compiler.handle):
        return emit_stablehlo(trace_program(program, convention, target, tuner), convention, target)


def compiler_flags(compiler: Compiler, program: Program) -> dict[str, Any]:
    is_deterministic = isinstance(program.variant, CudaTarget) and program.variant.is_deterministic
    determinism = {"xla_gpu_deterministic_ops": True} if is_deterministic else {}
    return {**compiler.flags, **_FLAGS, **determinism, **program.compiler_options}


def _target(program: Program) -> Target:
    if isinstance(program.variant, Target):
        return program.variant
    return with_best_library(Target.for_cpu(), program.module)


def _with_guards(flags: dict[str, Any], guards: dict[str, Any]) -> dict[str, Any]:
    """A guard overrides the user's flag, except that both lists of disabled passes apply."""
    passes = "xla_disable_hlo_passes"
    if flags.get(passes) and passes in guards:
        guards = {**guards, passes: f"{flags[passes]},{guards[passes]}"}
    return flags | guards
