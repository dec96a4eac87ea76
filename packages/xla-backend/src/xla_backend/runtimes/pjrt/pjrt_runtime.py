"""The `Runtime` protocol on a PJRT client."""

import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jaxlib.version
import torch
from torch import fx

from xla_backend._compat import _jax
from xla_backend.lowering import interpreter, miscompiles
from xla_backend.lowering.kernels.cudnn import has_attention
from xla_backend.lowering.program import Convention, emit_stablehlo, trace_program
from xla_backend.lowering.target import CudaTarget, Target
from xla_backend.runtime import Executable, Program, RunEagerly
from xla_backend.runtimes.pjrt.cpu import CpuDevice
from xla_backend.runtimes.pjrt.cuda import CudaDevice
from xla_backend.runtimes.pjrt.device import Device
from xla_backend.runtimes.pjrt.heap import return_free_pages
from xla_backend.runtimes.pjrt.pjrt_executable import PjrtExecutable
from xla_backend.runtimes.pjrt.threads import on_all_cores

log = logging.getLogger(__name__)

# With excess precision XLA would skip the rounding in `x.half().float()`.
_FLAGS = {"xla_allow_excess_precision": False}
# Below this, a copy back costs less than keeping track of a buffer.
_MIN_IN_PLACE_BYTES = 2**16
_MIN_BUNDLE = 8


class PjrtRuntime:
    def __init__(self, device: Device, holds_state: bool = False) -> None:
        self._device = device
        self._holds_state = holds_state and _jax.CAN_HOLD_MEMORY

    def refusal(self, node: fx.Node) -> str | None:
        return interpreter.refusal(node)

    def compile(self, program: Program) -> Executable:
        module = self._lower(program)
        guards = miscompiles.guarding_flags(_target(program), module)
        with on_all_cores():  # The first compile starts the compiler's threads.
            loaded = _jax.compile_module(self._device.handle, module, _with_guards(self._flags(program), guards))
        # The compiler has freed a hundred MiB or more, mostly in the heaps of threads that will not use them again.
        return_free_pages()
        return self._wrap(loaded, program)

    def fingerprint(self, program: Program) -> str:
        self._device.require_usable()
        # A user's rule can call anything, so only what it emits identifies it.
        emitted = self._lower(program) if interpreter.uses_user_rules(program.module) else ""
        versions = f"{jax.__version__} {jaxlib.version.__version__} {self._device.description}"
        convention = self._convention(program)
        return f"{versions} {os.environ.get('XLA_FLAGS', '')} {convention.in_place} {convention.bundles} {emitted}"

    def serialize(self, executable: Executable) -> bytes:
        assert isinstance(executable, PjrtExecutable)
        return bytes(executable.loaded.serialize())

    def deserialize(self, program: Program, data: bytes) -> Executable:
        return self._wrap(_jax.load_executable(self._device.handle, data, self._flags(program)), program)

    def _lower(self, program: Program) -> Any:
        self._device.require_usable()
        target, convention = _target(program), self._convention(program)
        with jax.default_device(self._device.handle):
            return emit_stablehlo(trace_program(program, convention, target), convention, target)

    def _convention(self, program: Program) -> Convention:
        convention = Convention.of(program)
        convention = dataclasses.replace(convention, bundles=_bundles(program, convention))
        if self._device.is_asynchronous:
            return dataclasses.replace(convention, is_fenced=True)
        inputs = program.inputs
        in_place = {
            result: operand
            for result, operand in program.updates.items()
            if self._holds_state
            and convention.outputs[result] == convention.inputs[operand]
            and inputs[operand].nbytes >= _MIN_IN_PLACE_BYTES
            and inputs[operand].dtype not in convention.as_bytes
        }
        return dataclasses.replace(convention, in_place=in_place)

    def _flags(self, program: Program) -> dict[str, Any]:
        return {**self._device.flags, **_FLAGS, **program.compiler_options}

    def _wrap(self, loaded: Any, program: Program) -> Executable:
        return PjrtExecutable(loaded, self._device, program, self._convention(program))


def _target(program: Program) -> Target:
    return program.variant if isinstance(program.variant, Target) else Target.for_cpu()


def _with_guards(flags: dict[str, Any], guards: dict[str, Any]) -> dict[str, Any]:
    """A guard overrides the user's flag, except that both lists of disabled passes apply."""
    passes = "xla_disable_hlo_passes"
    if flags.get(passes) and passes in guards:
        guards = {**guards, passes: f"{flags[passes]},{guards[passes]}"}
    return flags | guards


def _bundles(program: Program, convention: Convention) -> list[list[int]]:
    """Each result costs microseconds to hand over, and an optimizer's step has hundreds of small ones."""
    outputs, by_dtype = program.outputs, defaultdict(list)
    for at in program.transient:
        tensor = outputs[at]
        is_plain = tensor.is_contiguous() and not tensor.storage_offset() and tensor.dtype not in convention.as_bytes
        if is_plain and 0 < tensor.nbytes < _MIN_IN_PLACE_BYTES:
            by_dtype[tensor.dtype].append(at)
    return [bundle for bundle in by_dtype.values() if len(bundle) >= _MIN_BUNDLE]


class CudaRuntime(PjrtRuntime):
    _device: CudaDevice

    def variant(self, tensors: Sequence[torch.Tensor]) -> Hashable:
        return CudaTarget.current(self._device.has_fused_attention)

    def compile(self, program: Program) -> Executable:
        try:
            with self._device.compiling():
                return super().compile(program)
        except (RunEagerly, torch.OutOfMemoryError):
            raise
        except Exception as error:
            target = program.variant
            if not (isinstance(target, CudaTarget) and target.fuses_attention and has_attention(program.module)):
                raise
            log.warning("%s did not compile with cuDNN's attention, so it is tried without: %s", program.name, error)
            return self.compile(
                dataclasses.replace(program, variant=dataclasses.replace(target, fuses_attention=False))
            )

    def deserialize(self, program: Program, data: bytes) -> Executable:
        with self._device.compiling():
            return super().deserialize(program, data)

    def _flags(self, program: Program) -> dict[str, Any]:
        is_deterministic = isinstance(program.variant, CudaTarget) and program.variant.is_deterministic
        return {**({"xla_gpu_deterministic_ops": True} if is_deterministic else {}), **super()._flags(program)}


def runtime_for(device: torch.device, holds_state: bool) -> PjrtRuntime:
    if device.type != "cuda":
        return PjrtRuntime(CpuDevice.get(), holds_state)
    return CudaRuntime(CudaDevice.get(torch.cuda.current_device() if device.index is None else device.index))
