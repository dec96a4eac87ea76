"""Our own XLA client for each GPU, ordered against torch's streams without ever waiting on the host."""

import functools
import threading
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import torch
from xla_transfer import Target

from xla_backend import _jax
from xla_backend._torch import assert_async, from_dlpack, to_dlpack
from xla_backend.lowering.stablehlo import NARROW_FLOATS

# What XLA's GPU kernels assume of a parameter's address.
_ALIGNMENT = 16
# DLPack's number for CUDA's legacy default stream, which torch calls 0.
_LEGACY_STREAM = 1


class CudaDevice:
    is_asynchronous = True

    _instances: ClassVar[dict[int, "CudaDevice"]] = {}
    _creating: ClassVar = threading.Lock()

    @classmethod
    def get(cls, index: int) -> "CudaDevice":
        with cls._creating:
            if index not in cls._instances:
                client = _jax.make_cuda_client(index)
                if client is None:
                    extra = f"cuda{(torch.version.cuda or '13').partition('.')[0]}"
                    raise ImportError(
                        f"Running CUDA tensors on XLA needs JAX's CUDA plugin, which the {extra} extra of xla-backend "
                        f'installs. To add it now: pip install "jax[{extra}]=={jax.__version__}"'
                    )
                cls._instances[index] = cls(index, client.local_devices()[0])
        return cls._instances[index]

    def __init__(self, index: int, handle: Any) -> None:
        self.handle = handle
        self.flags: Mapping[str, Any] = _jax.cuda_compiler_flags()
        self._index = index
        self._ready_stream = handle.get_stream_for_external_ready_events()
        self._reading_streams: set[torch.cuda.Stream] = set()
        # A borrowed operand carries no ordering of its own: it may be kept, and written to, for many calls.
        self.importer: Target[Any] = Target(
            from_dlpack=lambda tensor: _jax.import_capsule(to_dlpack(tensor), handle, None),
            devices=("cuda",),
            alignment=_ALIGNMENT,
            as_integers=NARROW_FLOATS,
        )

    @functools.cached_property
    def description(self) -> str:
        return f"{self.handle.device_kind} {self.handle.compute_capability} {self.handle.client.platform_version}"

    def require_usable(self) -> None:
        """torch itself refuses CUDA in a forked child."""

    def import_now(self, tensor: torch.Tensor) -> Any:
        # A freed result goes back to XLA's allocator at once, so XLA also waits for every stream that was given one.
        streams = {torch.cuda.current_stream(self._index), *self._reading_streams}
        ready = torch.cuda.ExternalStream(self._ready_stream, self._index)
        for stream in streams:
            ready.wait_stream(stream)
        return _jax.import_capsule(to_dlpack(tensor), self.handle, self._ready_stream)

    def execute(self, loaded: Any, operands: list[Any]) -> list[list[Any]]:
        try:
            return loaded.execute_sharded(operands).disassemble_into_single_device_arrays()  # type: ignore[no-any-return]
        except jax.errors.JaxRuntimeError as error:
            raise _as_torch_error(error) from error

    def export(self, result: Any) -> torch.Tensor:
        stream = torch.cuda.current_stream(self._index)
        self._reading_streams.add(stream)
        try:
            return from_dlpack(_jax.export_capsule(result, stream.cuda_stream or _LEGACY_STREAM))
        except jax.errors.JaxRuntimeError as error:
            raise _as_torch_error(error) from error

    def verify(self, passed: Any) -> None:
        # Exporting this also holds torch's stream until XLA has read the inputs, which torch may then free.
        assert_async(self.export(passed), "an index, a divisor or another value failed its operator's check")


def _as_torch_error(error: Exception) -> Exception:
    if "RESOURCE_EXHAUSTED" in str(error):
        return torch.OutOfMemoryError(f"XLA ran out of GPU memory. torch.cuda.empty_cache() may free some. {error}")
    return RuntimeError(str(error))
