"""`python -m xla_backend`: versions, devices, a self-check and the disk cache."""

import argparse
import importlib.util
import platform
import sys
from importlib import metadata

import torch

from xla_backend.execution.disk import disk_cache
from xla_backend.options import default_cache_dir
from xla_backend.testing import assert_matches_eager

_PACKAGES = (
    "xla-backend",
    "xla-partition",
    "xla-transfer",
    "xla-fallback",
    "xla-shapecache",
    "torch",
    "torch_xla",
    "jax",
    "jaxlib",
)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m xla_backend", description="Check the installation, or manage the disk cache."
    )
    parser.add_argument("command", nargs="?", default="check", choices=("check", "cache", "clear-cache"))
    command = parser.parse_args(argv).command
    if command == "check":
        _show_versions()
        passed = [_check(device) for device in _devices()]
        _show_cache()
        return int(not all(passed))
    if command == "clear-cache" and default_cache_dir():
        disk_cache().clear()
    _show_cache()
    return 0


def _show_versions() -> None:
    print(f"{'python':16}{platform.python_version()}")
    for package in _PACKAGES:
        print(f"{package:16}{next((found.version for found in metadata.distributions(name=package)), 'not installed')}")


def _devices() -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    # torch_xla goes first: autograd serves only the devices that it knew of at its first backward pass.
    lazy = ["xla"] if importlib.util.find_spec("torch_xla") else []
    return [*lazy, "cpu", *gpus]


def _check(device: str) -> bool:
    label = f"{device:16}{'torch_xla' if device == 'xla' else 'pjrt'} runtime:"
    calls = [[torch.randn(4, 4, requires_grad=True) for _ in range(2)] for _ in range(2)]
    try:
        if device == "xla":
            importlib.import_module("torch_xla")
        assert_matches_eager(
            lambda x, y: (x * y).softmax(-1), calls, device=device, options={"strict": True, "cache_dir": None}
        )
    except Exception as error:
        print(f"{label} FAILED: {error}")
        return False
    print(f"{label} matches eager, forward and backward")
    return True


def _show_cache() -> None:
    if not default_cache_dir():
        print(f"{'disk cache':16}off")
    else:
        cache = disk_cache()
        sizes = [entry.size for entry in cache.entries()]
        print(f"{'disk cache':16}{cache.directory}: {len(sizes)} executables, {sum(sizes) / 2**20:.1f} MiB")


if __name__ == "__main__":
    sys.exit(main())
