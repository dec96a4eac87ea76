"""Every private jax and jaxlib name that the backend uses."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax._src import config
from jaxlib import _jax, lapack, xla_client

import_capsule: Any = _jax.dlpack_managed_tensor_to_buffer
export_capsule: Any = _jax.buffer_to_dlpack_managed_tensor

CAN_KEEP_DENORMALS = hasattr(xla_client.CompileOptions().executable_build_options.debug_options, "xla_cpu_ftz")


@contextlib.contextmanager
def own_jax_settings() -> Iterator[None]:
    """Ours for this thread and this block, whatever the user's program has set."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
        jax.disable_jit(False),
        jax.check_tracer_leaks(False),
        jax.transfer_guard("allow"),
        # JAX would make extra parameters of large constants, and record our own Python frames as locations.
        config.embedded_constants_max_bytes(sys.maxsize),
        config.traceback_in_locations_limit(0),
    ):
        yield


def make_cpu_client() -> Any:
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1)


def _compile_options(flags: Mapping[str, Any]) -> Any:
    options = xla_client.CompileOptions()
    options.env_option_overrides = list(flags.items())
    return options


def compile_module(device: Any, module: Any, flags: Mapping[str, Any]) -> Any:
    return device.client.compile_and_load(module, xla_client.DeviceList((device,)), _compile_options(flags))


def load_executable(device: Any, data: bytes, flags: Mapping[str, Any]) -> Any:
    if b"lapack_" in data:
        # Lowering does this as a side effect, and a reloaded LAPACK call crashes without it.
        lapack._lapack.initialize()
    return device.client.deserialize_executable(data, xla_client.DeviceList((device,)), _compile_options(flags))
