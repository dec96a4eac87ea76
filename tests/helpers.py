"""What the backend's tests and those across packages share."""

import os
import subprocess
import sys
import textwrap

import torch
from xla_backend.testing import assert_matches_eager

# Sums of thousands of terms, added in another order than eager's.
LONG_SUMS = {"rtol": 1e-4, "atol": 1e-4}


def strictly(function, *, backend="xla", options=None, **arguments):
    """`torch.compile`, where any fallback is an error."""
    return torch.compile(function, backend=backend, options={"strict": True, **(options or {})}, **arguments)


def without_copies(function):
    """`strictly`, with results and state left in XLA's memory."""
    return strictly(function, options={"zero_copy": True})


def check_shapes(function, *shapes, grad=True, dtype=torch.float32, **options):
    """Compare with eager on two sets of random operands of these shapes."""

    def operand(shape):
        return (torch.randn(shape) / (1 if len(shape) < 2 else shape[1] ** 0.5)).to(dtype).requires_grad_(grad)

    return assert_matches_eager(function, [list(map(operand, shapes)) for _ in range(2)], **{**LONG_SUMS, **options})


def run_python(*arguments, cwd=None, succeeds=True, **variables):
    """Run the interpreter in a new process, with these further environment variables."""
    command, environment = [sys.executable, *arguments], os.environ | variables
    finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert (finished.returncode == 0) == succeeds, finished.stdout + finished.stderr
    return finished


def run_script(*parts, **options):
    return run_python("-c", "\n".join(map(textwrap.dedent, parts)), **options)
