"""The `Runtime` protocol on a PJRT client."""

import abc
import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jaxlib.version
import torch
from torch import fx
from xla_shapecache import DiskCache

from xla_backend._compat import _jax
from xla_backend._compat._openmp import on_all_cores
from xla_backend.lowering import interpreter
from xla_backend.lowering.methods import Tuner
from xla_backend.lowering.program import Convention
from xla_backend.lowering.slow_forms import slowness
from xla_backend.lowering.target import CudaTarget
from xla_backend.runtime import Executable, Program
from xla_backend.runtimes.pjrt.autotuning import Autotuner
from xla_backend.runtimes.pjrt.building import build, compiler_flags, lowered_module
from xla_backend.runtimes.pjrt.cpu import CpuDevice
from xla_backend.runtimes.pjrt.cpu_executable import CpuExecutable
from xla_backend.runtimes.pjrt.cuda import CudaDevice
from xla_backend.runtimes.pjrt.cuda_executable import CudaExecutable, gpu_convention
from xla_backend.runtimes.pjrt.device import Device
from xla_backend.runtimes.pjrt.heap import return_free_pages
from xla_backend.runtimes.pjrt.replay import replaying

# Below this, a copy back costs less than keeping track of a buffer.
_MIN_IN_PLACE_BYTES = 2**16
_MIN_BUNDLE = 8


class PjrtRuntime(abc.ABC):
    def __init__(self, device: Device, tuner: Tuner | None = None) -> None:
        self._device = device
        self._tuner = tuner

    def refusal(self, node: fx.Node) -> str | None:
        return interpreter.refusal(node)

    def compile(self, program: Program) -> Executable:
        with on_all_cores():  # The first compile starts the compiler's threads.
            loaded = build(self._device, program, self._convention(program), self._tuner)
        # The compiler has freed a hundred MiB or more, mostly in the heaps of threads that will not use them again.
        return_free_pages()
        return self._wrap(loaded, program)

    def replaying(self, module: fx.GraphModule, device: torch.device) -> Callable[..., Any] | None:
        return replaying(module, device)

    def fingerprint(self, program: Program) -> str:
        self._device.require_usable()
        convention = self._convention(program)
        # A user's rule can call anything, so only what it emits identifies it.
        has_user_rules = interpreter.uses_user_rules(program.module)
        emitted = lowered_module(self._device, program, convention) if has_user_rules else ""
        versions = f"{jax.__version__} {jaxlib.version.__version__} {self._device.description}"
        settings = f"{os.environ.get('XLA_FLAGS', '')} {bool(self._tuner)}"
        return f"{versions} {settings} {convention.in_place} {convention.bundles} {emitted}"

    def serialize(self, executable: Executable) -> bytes:
        assert isinstance(executable, CpuExecutable | CudaExecutable)
        return bytes(executable.loaded.serialize())

    def deserialize(self, program: Program, data: bytes) -> Executable:
        return self._wrap(self._device.load(data, compiler_flags(self._device, program)), program)

    @abc.abstractmethod
    def _convention(self, program: Program) -> Convention: ...

    @abc.abstractmethod
    def _wrap(self, loaded: Any, program: Program) -> Executable: ...


def _bundles(program: Program, convention: Convention) -> list[list[int]]:
    """Each result costs microseconds to hand over, and an optimizer's step has hundreds of small ones."""
    outputs, by_dtype = program.outputs, defaultdict(list)
    for at in program.transient:
        tensor = outputs[at]
        is_plain = tensor.is_contiguous() and not tensor.storage_offset() and tensor.dtype not in convention.as_bytes
        if is_plain and 0 < tensor.nbytes < _MIN_IN_PLACE_BYTES:
            by_dtype[tensor.dtype].append(at)
    return [bundle for bundle in by_dtype.values() if len(bundle) >= _MIN_BUNDLE]


class CpuRuntime(PjrtRuntime):
    _device: CpuDevice

    def __init__(self, device: CpuDevice, holds_state: bool, tuner: Tuner | None) -> None:
        super().__init__(device, tuner)
        self._holds_state = holds_state and _jax.CAN_HOLD_MEMORY

    def slowness(self, node: fx.Node) -> str | None:
        return slowness(node)

    def _convention(self, program: Program) -> Convention:
        convention, inputs = Convention.of(program), program.inputs
        offered = convention.able_to_take_over(program.updates) if self._holds_state else {}
        in_place = {result: at for result, at in offered.items() if inputs[at].nbytes >= _MIN_IN_PLACE_BYTES}
        return dataclasses.replace(convention, in_place=in_place, bundles=_bundles(program, convention))

    def _wrap(self, loaded: Any, program: Program) -> Executable:
        return CpuExecutable(loaded, self._device, program, self._convention(program))


class CudaRuntime(PjrtRuntime):
    _device: CudaDevice

    def variant(self, tensors: Sequence[torch.Tensor]) -> Hashable:
        return CudaTarget.current(self._device.has_fused_attention)

    def _convention(self, program: Program) -> Convention:
        return gpu_convention(program)

    def _wrap(self, loaded: Any, program: Program) -> Executable:
        return CudaExecutable(loaded, self._device, program)


def runtime_for(device: torch.device, holds_state: bool, autotunes: bool, disk: DiskCache | None) -> PjrtRuntime:
    if device.type != "cuda":
        cpu = CpuDevice.get()
        return CpuRuntime(cpu, holds_state, Autotuner(cpu, disk) if autotunes else None)
    return CudaRuntime(CudaDevice.get(torch.cuda.current_device() if device.index is None else device.index))
