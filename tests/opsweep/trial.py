"""Run one operator's cases through the backend, and judge them."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import xla_backend
from torch.testing._internal.common_utils import set_default_dtype

from .cases import OPERATORS, Case, cases_of, reference_device, tensors_of
from .comparison import Observation, mismatch
from .outcomes import Outcome, Sweep, Verdict, worst

Expected = tuple[Case, Observation]


def try_operator(name: str, sweep: Sweep) -> Outcome:
    if sweep.device == "xla":
        import torch_xla

        torch_xla.device()  # Before any backward pass, or autograd never serves it.

    with warnings.catch_warnings(action="ignore"):
        expected = []
        for case in cases_of(OPERATORS[name], sweep):
            for variant in (case, dataclasses.replace(case, is_column_major=False)):
                with contextlib.suppress(Exception):  # A sample that eager refuses has no right answer.
                    expected.append((variant, _in_eager(variant, sweep)))
                    break
        outcome = worst(_try_together(expected, sweep) if expected else [])
    bridge = sys.modules.get("jax._src.xla_bridge")
    if sweep.device != "xla" and bridge and bridge._backends:
        bridge._clear_backends()
        return Outcome(Verdict.WRONG, ("it started JAX's global backends",))
    return outcome


def _try_together(expected: Sequence[Expected], sweep: Sweep) -> list[Outcome]:
    """Compiling costs far more than running, so cases share a graph until one of them spoils it."""
    xla_backend.reset_stats()
    try:
        with warnings.catch_warnings(action="error", category=xla_backend.FallbackWarning):
            seen = _compiled([case for case, _ in expected], sweep, "xla", sweep.device)
    except xla_backend.FallbackWarning as warning:
        fault = Verdict.RAN_EAGERLY, str(warning)
    except Exception as error:
        fault = Verdict.RAISES, f"{type(error).__name__}: {error}"
    else:
        stats = xla_backend.stats()
        if not stats.eager_runs:
            fine = Outcome(Verdict.FALLS_BACK if stats.fallback_ops else Verdict.XLA, tuple(sorted(stats.fallback_ops)))
            problems = [_mismatch(one, actual, sweep) for one, actual in zip(expected, seen, strict=True)]
            return [
                _blame(one, sweep, Verdict.WRONG, problem) if problem else fine
                for one, problem in zip(expected, problems, strict=True)
            ]
        fault = Verdict.RAN_EAGERLY, "a check failed on arguments that eager accepts"
    if len(expected) == 1:
        return [_blame(expected[0], sweep, *fault)]
    return [outcome for one in expected for outcome in _try_together([one], sweep)]


def _blame(expected: Expected, sweep: Sweep, verdict: Verdict, problem: str) -> Outcome:
    """A fault is ours unless `aot_eager`, which only traces, fails on the case too."""
    case, eager = expected
    try:
        # Some results no xla tensor can hold. But a wrong value from torch_xla is ours to work round.
        if sweep.device == "xla" and _types(*_compiled([case], sweep, "aot_eager", "xla")) != _types(eager):
            return Outcome(Verdict.LEFT_OUT, ("aot_eager gives other shapes or dtypes",))
        (seen,) = _compiled([case], sweep, "aot_eager", reference_device(sweep))
    except Exception as error:
        return Outcome(Verdict.LEFT_OUT, (f"aot_eager raises {type(error).__name__}",))
    if _mismatch(expected, seen, sweep):
        return Outcome(Verdict.LEFT_OUT, ("aot_eager differs from eager",))
    return Outcome(verdict, (f"{case}: {' '.join(problem.split())[:400]}",))


def _types(seen: Observation) -> list[tuple[torch.dtype, torch.Size]]:
    return [(tensor.dtype, tensor.cpu().shape) for tensor in tensors_of(seen.results)]


def _mismatch(expected: Expected, actual: Observation, sweep: Sweep) -> str | None:
    case, eager = expected
    return mismatch(case, actual, eager, lambda: _precisely(case, sweep))


def _precisely(case: Case, sweep: Sweep) -> Observation:
    with set_default_dtype(torch.float64):
        return _in_eager(case, sweep, _in_double_precision)


def _in_double_precision(tensor: torch.Tensor) -> torch.Tensor:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact else tensor


def _in_eager(case: Case, sweep: Sweep, *convert: Callable[[torch.Tensor], torch.Tensor]) -> Observation:
    device = reference_device(sweep)
    generator = torch.cuda if device == "cuda" else torch
    before = generator.get_rng_state()
    (seen,) = _observe(_call_each, [case], [case.arguments(device, *convert)], sweep)
    return dataclasses.replace(seen, is_random=not torch.equal(before, generator.get_rng_state()))


def _compiled(cases: Sequence[Case], sweep: Sweep, backend: str, device: str) -> list[Observation]:
    torch.compiler.reset()
    compiled = torch.compile(_call_each, backend=backend, fullgraph=True, dynamic=sweep.dynamic)
    return _observe(compiled, cases, [case.arguments(device) for case in cases], sweep)


def _call_each(function: Callable[..., Any], calls: Sequence[Any]) -> list[Any]:
    return [_materialised(function(*args, **kwargs)) for args, kwargs in calls]


def _materialised(result: Any) -> Any:
    """A view that is only returned never reaches the runtime, but one that is copied does."""
    if isinstance(result, torch.Tensor):
        return result.clone()
    return [_materialised(item) for item in result] if isinstance(result, (tuple, list)) else result


def _observe(run: Callable[..., Any], cases: Sequence[Case], calls: Sequence[Any], sweep: Sweep) -> list[Observation]:
    results = [tuple(result) if isinstance(result, list) else result for result in run(cases[0].op.op, calls)]
    if sweep.gradients:
        defined = [case.sample.output_process_fn_grad(result) for case, result in zip(cases, results, strict=True)]
        outputs = [tensor for tensor in tensors_of(defined) if tensor.requires_grad]
        torch.autograd.backward(outputs, [_cotangent(output) for output in outputs])
    return [
        Observation(result, tensors_of(call), [_gradient(x) for x in tensors_of(call) if x.requires_grad])
        for result, call in zip(results, calls, strict=True)
    ]


def _cotangent(output: torch.Tensor) -> torch.Tensor:
    """Eighths, which every floating dtype holds exactly."""
    return (torch.randint(-8, 9, output.shape, generator=torch.Generator().manual_seed(0)) / 8).to(output.detach())


def _gradient(x: torch.Tensor) -> torch.Tensor:
    # A graph shared between cases gives zeros where eager gives no gradient.
    return torch.zeros_like(x) if x.grad is None else x.grad
