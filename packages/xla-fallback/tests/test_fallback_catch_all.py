"""The dispatcher as a dispatch key's catch-all kernel."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

HAS_PYTHON_DEVICES = hasattr(torch._C, "_acc")


def run_python(*arguments):
    finished = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.skipif(not HAS_PYTHON_DEVICES, reason="this torch cannot define a device in Python")
def test_a_device_with_four_kernels_runs_everything():
    run_python(Path(__file__).with_name("vendor_device.py"))


@pytest.mark.skipif(HAS_PYTHON_DEVICES, reason="the test above covers this")
def test_a_catch_all_is_installed_and_removed():
    run_python(
        "-c",
        """
import pytest, torch
from xla_fallback import Dispatcher

torch.library.define("test::lacking", "(Tensor x) -> Tensor")
torch.library.impl("test::lacking", "cpu", torch.neg)
key = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
call = lambda: torch.ops.test.lacking.default.redispatch(key, torch.ones(1))

dispatcher = Dispatcher()
registration = dispatcher.register("PrivateUse1")
assert call().tolist() == [-1]
assert dispatcher.counts() == {"test.lacking.default": 1}
registration.remove()
registration.remove()
pytest.raises(NotImplementedError, call)
""",
    )
