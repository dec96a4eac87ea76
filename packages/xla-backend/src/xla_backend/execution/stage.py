"""One partition at run time: find or compile the executable for this call's shape, and run it."""

import functools
import logging
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from xla_shapecache import ShapeCache, ShapeKey

from xla_backend.errors import FallbackError, FallbackWarning
from xla_backend.execution.disk import compile_or_load
from xla_backend.execution.shape_policy import Bucketing, FirstFew, Recurrences
from xla_backend.graph.template import Template
from xla_backend.options import Options
from xla_backend.padding import PaddedCall
from xla_backend.runtime import Executable, Persistent, Program, RunEagerly, Runtime, Varying
from xla_backend.telemetry.counters import cache_tally, live
from xla_backend.telemetry.events import listeners
from xla_backend.telemetry.progress import compiling

log = logging.getLogger(__name__)

_MAX_QUEUED = 4
_NOT_THE_PROGRAMS_FAULT = (RunEagerly, MemoryError, torch.OutOfMemoryError)

_stages: "weakref.WeakSet[Stage]" = weakref.WeakSet()

being_warmed: "ContextVar[dict[Stage, None] | None]" = ContextVar("being_warmed", default=None)
"""While this is set, no compile is put off, and each stage that meets a new shape enters itself."""


def clear_caches() -> None:
    """Free every executable and borrowed buffer. The disk tier stays."""
    for stage in list(_stages):
        stage.clear()


def wait_for_compiles() -> None:
    """Return once every compile that was left to the background has finished."""
    for stage in list(_stages):
        stage.executables.wait()


def _described(template: Template, key: tuple[Any, Hashable]) -> ShapeKey:
    """With each size under the user's name for it."""
    shape, variant = key
    shape = shape if isinstance(shape, ShapeKey) else template.key(shape)
    return ShapeKey((*shape.parts, ("the runtime", "settings", variant)))


class Stage:
    """The first few shapes are compiled exactly. Later ones go to buckets, or else run in eager until they recur."""

    def __init__(self, name: str, template: Template, runtime: Runtime, device: torch.device, options: Options) -> None:
        self.name = name
        self.template = template
        self.executables: ShapeCache[Hashable, Executable] = ShapeCache(
            options.max_executables, describe=functools.partial(_described, template), tally=cache_tally
        )
        self._runtime = runtime
        self._device = device
        self._options = options
        self._variant = runtime.variant if isinstance(runtime, Varying) else None
        # A tuple is the quickest key, but in one 0.0 equals -0.0, and NaN equals nothing.
        self._has_floats = any(isinstance(node.meta["val"], torch.SymFloat) for node in template.scalar_inputs)
        # Only a persistent runtime is known to compile apart from the thread that runs it.
        # Eager draws other random numbers than XLA, so there the answer would depend on how long a compile took.
        self._can_postpone = isinstance(runtime, Persistent) and not options.strict and not template.random_node
        self._warned = False
        self.clear()
        _stages.add(self)

    def clear(self) -> None:
        self.executables.clear()
        self.bucketing = Bucketing(self.template, self._runtime, self._device, self._options)
        self._exact = FirstFew()
        self._recurrences = Recurrences()
        self._queued: list[Future[Executable]] = []

    def run(self, scalars: tuple[Any, ...], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        variant = self._variant(tensors) if self._variant else None
        key = (self.template.key(scalars) if self._has_floats else scalars, variant)
        try:
            if executable := self.executables.get(key):
                results = executable(tensors)
            else:
                results = self._run_uncompiled(key, scalars, tensors)
        except RunEagerly as cause:
            reason = str(cause)
        else:
            live.executions += 1
            return results
        return self._run_eagerly(scalars, tensors, reason)

    def compile_buckets(self) -> None:
        """Have buckets ready for the neighbours of the shapes that were compiled exactly, and use them from now on."""
        for shape, (scalars, variant) in list(self._exact.admitted.items()):
            if padded_call := self.bucketing.fit(shape, scalars):
                self._bucket(padded_call, variant)
                self._exact.close()

    def _run_uncompiled(
        self, key: tuple[Hashable, Hashable], scalars: tuple[Any, ...], tensors: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        shape, variant = key
        if (warmed := being_warmed.get()) is not None:
            warmed[self] = None
        if not (padded_call := self.bucketing.padded_calls.get(shape)):
            self.bucketing.observe(scalars, tensors)
        if not self._exact.admits(shape, (scalars, variant)):
            if padded_call := padded_call or self.bucketing.fit(shape, scalars):
                padded = padded_call.pad(tensors)
                if executable := self._bucket(padded_call, self._variant(padded) if self._variant else None):
                    return padded_call.cut(executable(padded))
            if self._can_postpone and warmed is None and not torch.are_deterministic_algorithms_enabled():
                self._postpone(key, scalars)
                raise RunEagerly(f"its shapes keep changing, and this one is not compiled yet{self._why_no_bucket()}")
        self._log_miss(key, f"the exact shape{self._why_no_bucket()}")
        compile_now = functools.partial(self._compile_exactly, lambda: self._specialise(scalars), variant)
        return self.executables.get_or_compile(key, compile_now)(tensors)

    def _bucket(self, padded_call: PaddedCall, variant: Hashable) -> Executable | None:
        def compile_now() -> Executable:
            return self._compile(padded_call.build(), variant)

        key = (padded_call.bucket, variant)
        self._log_miss(key, "a bucket")
        try:
            return self.executables.get_or_compile(key, compile_now)
        except _NOT_THE_PROGRAMS_FAULT:
            raise
        except Exception as error:
            self.bucketing.give_up(error)
            return None

    def _postpone(self, key: tuple[Hashable, Hashable], scalars: tuple[Any, ...]) -> None:
        self._queued = [future for future in self._queued if not future.done()]
        if len(self._queued) >= _MAX_QUEUED or not self._recurrences.is_due(key):
            return
        self._log_miss(key, f"the exact shape{self._why_no_bucket()}")
        try:
            # Here, not in the background: tracing patches parts of FX and of nn.Module for every thread.
            module = self._specialise(scalars)
        except Exception as error:
            self.executables.get_or_compile(key, functools.partial(self._reject, error))
        else:
            compile_later = functools.partial(self._compile_exactly, lambda: module, key[1])
            self._queued.append(self.executables.compile_in_background(key, compile_later))

    def _run_eagerly(
        self, scalars: tuple[Any, ...], tensors: Sequence[torch.Tensor], reason: str
    ) -> Sequence[torch.Tensor]:
        log.info("%s runs in eager: %s", self.name, reason)
        # Eager goes first even under strict, so that a bad index raises eager's own error.
        results: Sequence[torch.Tensor] = self.template.module(*self.template.arguments(scalars, tensors))
        if self._options.strict:
            raise FallbackError(f"{self.name} cannot run on XLA: {reason}. Turn off strict to run it in eager.")
        live.eager_runs += 1
        for listener in listeners:
            listener.remarked(self.template.module, f"ran in eager: {reason}")
        return results

    def _specialise(self, scalars: tuple[Any, ...]) -> fx.GraphModule:
        if listeners and (cause := self.bucketing.forecast()):
            for listener in listeners:
                listener.remarked(self.template.module, f"no buckets: {cause}")
        return self.template.specialise(scalars)

    def _why_no_bucket(self) -> str:
        return f" (no bucket: {refusal})" if (refusal := self.bucketing.refusal) else ""

    def _log_miss(self, key: Hashable, target: str) -> None:
        if log.isEnabledFor(logging.INFO) and len(self.executables) and key not in self.executables:
            log.info("%s compiles again, for %s: %s", self.name, target, self.executables.explain_miss(key))

    def _compile(self, module: fx.GraphModule, variant: Hashable) -> Executable:
        start = time.perf_counter()
        program = Program(self.name, module, self._device, self._options.compiler_options, variant)
        with compiling(self.name):
            executable = compile_or_load(self._runtime, program, self._options)
        seconds = time.perf_counter() - start
        log.info("%s is ready after %.2f s", self.name, seconds)
        for listener in list(listeners):
            listener.compiled(self.template.module, program, seconds)
        return executable

    def _compile_exactly(self, specialise: Callable[[], fx.GraphModule], variant: Hashable) -> Executable:
        try:
            return self._compile(specialise(), variant)
        except _NOT_THE_PROGRAMS_FAULT:
            raise
        except Exception as error:
            return self._reject(error)

    def _reject(self, error: Exception) -> Executable:
        """The stand-in for an executable that XLA refused to make, so that it is not asked again."""
        reason = "; ".join([f"compiling failed with {type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        if self._options.strict:
            raise FallbackError(
                f"{self.name} cannot run on XLA: {reason}. Turn off strict to run it in eager."
            ) from error
        if not self._warned:
            self._warned = True
            advice = "To keep the rest on XLA, name the operator in the fallback_ops option."
            warnings.warn(f"{self.name} runs in eager: {reason}. {advice}", FallbackWarning, stacklevel=2)

        def refuse(_tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            raise RunEagerly(reason)

        return refuse
