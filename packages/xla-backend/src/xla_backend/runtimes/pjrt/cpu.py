"""Our own XLA client for the CPU. JAX's global one is left to the user."""

import functools
import os
import platform
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from xla_transfer import Target

from xla_backend._compat import _jax
from xla_backend._compat._openmp import on_all_cores, release_idle_threads
from xla_backend._compat._torch import from_dlpack, to_dlpack
from xla_backend.lowering.program import NARROW_FLOATS
from xla_backend.runtime import RunEagerly
from xla_backend.runtimes.pjrt.crossing import FAILED_CHECK
from xla_backend.runtimes.pjrt.heap import Reserve

_ALIGNMENT = 64
# Starting one of torch's threads again takes about 50 µs, which only a much longer execution earns back.
_LONG_SECONDS_PER_THREAD = 500e-6
# The default order keeps far more buffers alive.
_FLAGS: dict[str, Any] = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    **({"xla_cpu_ftz": False} if _jax.CAN_KEEP_DENORMALS else {}),
    # XLA stops at 256 bits by default, half of what AVX-512 can do.
    "xla_cpu_prefer_vector_width": 512,
}


class CpuDevice:
    """The process's one CPU client, with as many threads as torch had when it was made."""

    flags: Mapping[str, Any] = _FLAGS

    _instance: ClassVar["CpuDevice | None"] = None
    _creating: ClassVar = threading.Lock()

    @classmethod
    def get(cls) -> "CpuDevice":
        with cls._creating:
            cls._instance = cls._instance or cls()
        return cls._instance

    def __init__(self) -> None:
        self.threads = int(os.environ.get(_jax.THREADS_VARIABLE, torch.get_num_threads()))
        with on_all_cores():
            self.handle = _jax.make_cpu_client(self.threads).local_devices()[0]
        self.importer: Target[Any] = Target(
            from_dlpack=self.borrow,
            alignment=_ALIGNMENT,
            as_integers=NARROW_FLOATS,
        )
        self._forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        self._forked = True
        _jax.abandon_after_fork(self.handle.client)

    def require_usable(self) -> None:
        if self._forked:
            raise RunEagerly("XLA's threads do not survive a fork; start workers with 'spawn' to use XLA in them")

    def compile(self, module: Any, flags: Mapping[str, Any]) -> Any:
        return _jax.compile_module(self.handle, module, flags)

    def load(self, data: bytes, flags: Mapping[str, Any]) -> Any:
        return _jax.load_executable(self.handle, data, flags)

    def launcher(self, loaded: Any) -> Callable[[list[Any]], list[Any]]:
        return _Launcher(self, loaded).launch

    def borrow(self, tensor: torch.Tensor) -> Any:
        return _jax.import_capsule(to_dlpack(tensor), self.handle, None)

    def export(self, result: Any) -> torch.Tensor:
        return from_dlpack(_jax.export_capsule(result))

    def verify(self, passed: Any) -> None:
        if not self.export(passed):
            raise RunEagerly(FAILED_CHECK)

    @functools.cached_property
    def description(self) -> str:
        info = Path("/proc/cpuinfo")
        first_core = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else [platform.node()]
        stable = [line for line in first_core if not line.lower().startswith(("cpu mhz", "bogomips"))]
        return f"{platform.machine()} {self.threads} {torch.backends.cpu.get_cpu_capability()} {stable}"


class _Launcher:
    """Clears the way for a large program: in the heap, and on the cores."""

    def __init__(self, device: CpuDevice, loaded: Any) -> None:
        self._device = device
        self._loaded = loaded
        self._long_seconds = _LONG_SECONDS_PER_THREAD * device.threads
        self._is_long = False
        self._reserve: Reserve | None = None

    def launch(self, operands: list[Any]) -> list[Any]:
        self._device.require_usable()
        _jax.collect_garbage()  # Or results that torch has dropped would still hold their memory.
        if self._is_long:
            self._make_room()
        start = time.perf_counter()
        results = _jax.execute(self._loaded, operands)
        self._is_long = time.perf_counter() - start > self._long_seconds
        return results

    def _make_room(self) -> None:
        release_idle_threads()
        self._reserve = Reserve.covering(self._need) or self._reserve

    @functools.cached_property
    def _need(self) -> int:
        workspace, results = _jax.allocated_bytes(self._loaded)
        return workspace + 2 * results  # torch's copies of the results come from the same heap.
