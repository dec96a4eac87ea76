"""Compare a compiled function with eager PyTorch: its results, its inputs afterwards, and its gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from xla_backend._compat._torch import tree_leaves, tree_map
from xla_backend.telemetry.counters import Stats, reset_stats, stats


def assert_matches_eager(
    function: Callable[..., Any],
    calls: Iterable[Sequence[Any]],
    *,
    backend: Any = "xla",
    device: str | torch.device = "cpu",
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    **tolerances: Any,
) -> Stats:
    """Compile `function` once, give it each argument list on `device`, and return what the backend did.

    Eager on the CPU is the reference. The compile is `strict` unless `options` are given.
    The runtime must have run.
    """
    torch.compiler.reset()
    reset_stats()
    chosen: dict[str, Any] = {"strict": True} if options is None else dict(options)
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, options=chosen)
    for args in calls:
        actual, expected = _observe(compiled, args, device), _observe(function, args, "cpu")
        torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False, **tolerances)
    assert stats().executions, "nothing ran on the runtime"
    return stats()


def _observe(function: Callable[..., Any], args: Sequence[Any], device: str | torch.device) -> dict[str, Any]:
    args = tree_map(lambda value: _private_copy(value, device) if isinstance(value, torch.Tensor) else value, args)
    results = function(*args)
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    if differentiable := [leaf for leaf in tree_leaves(results) if getattr(leaf, "requires_grad", False)]:
        seeded = torch.Generator().manual_seed(0)
        weights = [torch.randn(leaf.shape, generator=seeded).to(leaf) for leaf in differentiable]
        torch.autograd.backward(differentiable, weights)
    return {"results": results, "inputs": inputs, "gradients": [leaf.grad for leaf in inputs]}


def _private_copy(tensor: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """A copy that keeps the strides and the offset, where the device has such things."""
    if torch.device(device).type not in ("cpu", "cuda") or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
    storage = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
    copy = storage.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.detach().requires_grad_(tensor.requires_grad)
