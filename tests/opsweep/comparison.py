"""When a result counts as eager's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves

from .cases import Case, has_ties, tensors_of

# An ill-conditioned result may be this many times further from the float64 answer than eager's is.
_ERROR_RATIO = 4

_UNINITIALISED = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
_UNINITIALISED += ("resize_", "resize_as_")
# torch does not define which of several equal elements these point to.
_BREAK_TIES = ("topk", "kthvalue", "median", "nanmedian", "mode")
# Nor the sign or phase of these vectors. The database gives each sample a function that removes it.
_FREE_PHASE = ("linalg.eigh", "linalg.svd", "svd")


@dataclass(frozen=True)
class Observation:
    results: Any
    inputs: list[torch.Tensor]
    gradients: list[torch.Tensor | None]
    is_random: bool = False


def mismatch(case: Case, actual: Observation, expected: Observation, precise: Callable[[], Observation]) -> str | None:
    """How `actual` differs from eager's, if it does. `precise` runs eager in float64."""
    ours, theirs = _defined_parts(case, actual), _defined_parts(case, expected)
    if ours.keys() != theirs.keys():
        return f"has {list(ours)}, not {list(theirs)}"
    exact = functools.cache(lambda: _defined_parts(case, precise()))
    for name, value in ours.items():
        eager = theirs[name]
        if not isinstance(value, torch.Tensor) or not isinstance(eager, torch.Tensor):
            problem = None if repr(value) == repr(eager) else f"is {value}, not {eager}"
        elif (value.dtype, value.shape) != (eager.dtype, eager.shape):
            problem = f"is {value.dtype}{list(value.shape)}, not {eager.dtype}{list(eager.shape)}"
        elif expected.is_random or case.op.name in _UNINITIALISED:
            problem = None
        else:
            problem = _difference(case, value.detach().to(eager.device), eager.detach(), lambda n=name: exact()[n])
        if problem:
            return f"{name} {problem}"
    return None


def _defined_parts(case: Case, seen: Observation) -> dict[str, Any]:
    results = seen.results
    if case.op.name in _FREE_PHASE:
        results = case.sample.output_process_fn_grad(results)
    if case.op.name in _BREAK_TIES and len(tensors_of(results)) == 2 and has_ties(case.sample.input):
        results = results[0]
    parts = {"result": tree_leaves(results), "input": seen.inputs, "gradient": seen.gradients}
    return {f"{kind} {index}": value for kind, values in parts.items() for index, value in enumerate(values)}


def _difference(case: Case, ours: torch.Tensor, eager: torch.Tensor, exact: Callable[[], torch.Tensor]) -> str | None:
    rtol, atol = _tolerances(case, eager)
    try:
        torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        if (eager.is_floating_point() or eager.is_complex()) and _is_as_accurate(ours, eager, exact, rtol, atol):
            return None
        return " ".join(str(error).split())
    return None


def _tolerances(case: Case, eager: torch.Tensor) -> tuple[float, float]:
    """torch's default for the dtype, or what its own tests allow this operator on this device."""
    allowed = [default_tolerances(eager.dtype)]
    for entry in case.op.decorators:
        if getattr(entry, "device_type", None) not in (None, eager.device.type):
            continue
        for decorator in getattr(entry, "decorators", [entry]):
            if isinstance(decorator, toleranceOverride) and case.dtype in decorator.d:
                allowed.append((decorator.d[case.dtype].rtol, decorator.d[case.dtype].atol))
            elif isinstance(decorator, precisionOverride) and case.dtype in decorator.d:
                allowed.append((0, decorator.d[case.dtype]))
    rtols, atols = zip(*allowed, strict=True)
    return (max(rtols), max(atols)) if eager.is_floating_point() or eager.is_complex() else (0, 0)


def _is_as_accurate(
    ours: torch.Tensor, eager: torch.Tensor, exact: Callable[[], torch.Tensor], rtol: float, atol: float
) -> bool:
    try:
        truth = exact().detach()
    except Exception:
        return False
    agrees = torch.isclose(ours, eager, rtol, atol, equal_nan=True)
    eager_error = (eager.to(truth.dtype) - truth).abs().nan_to_num(0, 0, 0).max().item()
    is_near = torch.isclose(ours.to(truth.dtype), truth, rtol, atol + _ERROR_RATIO * eager_error, equal_nan=True)
    return bool((agrees | is_near).all())
