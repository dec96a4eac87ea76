"""The `Runtime` protocol on a PJRT client."""

import os
from typing import Any

import jax
import jaxlib
from torch import fx

from xla_backend import _jax
from xla_backend.lowering import interpreter
from xla_backend.lowering.context import Target
from xla_backend.lowering.stablehlo import lower_program
from xla_backend.pjrt.cpu import CpuDevice
from xla_backend.pjrt.executable import PjrtExecutable
from xla_backend.runtime import Executable, Program

# With excess precision XLA would skip the rounding in `x.half().float()`.
_FLAGS = {"xla_allow_excess_precision": False}


class PjrtRuntime:
    def refusal(self, node: fx.Node) -> str | None:
        return interpreter.refusal(node)

    def compile(self, program: Program) -> Executable:
        device = CpuDevice.get()
        module = _lower(program, device).compiler_ir()
        return PjrtExecutable(_jax.compile_module(device.handle, module, _flags(program, device)), device, program)

    def fingerprint(self, program: Program) -> str:
        device = CpuDevice.get()
        # A user's rule can call anything, so only what it emits identifies it.
        emitted = _lower(program, device).as_text() if interpreter.uses_user_rules(program.module) else ""
        versions = f"{jax.__version__} {jaxlib.__version__}"
        return f"{versions} {device.description} {os.environ.get('XLA_FLAGS', '')} {emitted}"

    def serialize(self, executable: Executable) -> bytes:
        assert isinstance(executable, PjrtExecutable)
        return bytes(executable.loaded.serialize())

    def deserialize(self, program: Program, data: bytes) -> Executable:
        device = CpuDevice.get()
        return PjrtExecutable(_jax.load_executable(device.handle, data, _flags(program, device)), device, program)


def _lower(program: Program, device: CpuDevice) -> jax.stages.Lowered:
    with jax.default_device(device.handle):
        return lower_program(program, Target())


def _flags(program: Program, device: CpuDevice) -> dict[str, Any]:
    return {**device.flags, **_FLAGS, **program.compiler_options}
