"""One partition at run time: find the executable for this call's shape, and run it."""

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from xla_backend._compat._openmp import sparing_a_core
from xla_backend.errors import FallbackError
from xla_backend.execution.background import background
from xla_backend.execution.executables import Executables, Key, why_no_bucket
from xla_backend.execution.postponing import Postponer
from xla_backend.execution.shape_policy import Bucketing, FirstFew
from xla_backend.graph.template import Template
from xla_backend.options import Options
from xla_backend.padding import PaddedCall
from xla_backend.runtime import Executable, Persistent, Replaying, RunEagerly, Runtime, Varying
from xla_backend.telemetry.counters import live
from xla_backend.telemetry.events import listeners

log = logging.getLogger(__name__)

Tensors = Sequence[torch.Tensor]

_stages: "weakref.WeakSet[Stage]" = weakref.WeakSet()


class Warming(NamedTuple):
    stages: dict["Stage", None]
    """Each stage that meets a new shape enters itself."""
    wants_exact_shapes: bool


being_warmed: ContextVar[Warming | None] = ContextVar("being_warmed", default=None)
"""While this is set, no compile is put off."""


def forget_executables() -> None:
    for stage in list(_stages):
        stage.clear()


def wait_for_compiles() -> None:
    """Return once the background has compiled all that the calls so far have paid for."""
    for stage in list(_stages):
        if stage.postponer.traffic.shapes:
            background.wake(stage.postponer)
    background.wait()


class Stage:
    """A call waits for the first shape's compile. Later shapes run in a ready bucket or in eager, if they may."""

    def __init__(self, name: str, template: Template, runtime: Runtime, device: torch.device, options: Options) -> None:
        self.name = name
        self.template = template
        self.options = options
        self.executables = Executables(name, template, runtime, device, options)
        self.runtime = runtime
        self.device = device
        self._cached = self.executables.cache.get
        self._variant = runtime.variant if isinstance(runtime, Varying) else None
        # A tuple is the quickest key, but in one 0.0 equals -0.0, and NaN equals nothing.
        self._has_floats = any(isinstance(node.meta["val"], torch.SymFloat) for node in template.scalar_inputs)
        replayed = None
        if template.random_node and template.symbols and isinstance(runtime, Replaying):
            replayed = runtime.replaying(template.module, device)
        self._in_eager: Callable[..., Tensors] = replayed or template.module
        # Only a persistent runtime is known to compile apart from the thread that runs it.
        # Where eager would draw other random numbers than XLA, the answer would depend on how long a compile took.
        is_apart, is_replayable = isinstance(runtime, Persistent), bool(replayed or not template.random_node)
        self._can_postpone = bool(template.symbols) and is_apart and is_replayable and not options.strict
        self.clear()
        _stages.add(self)

    def clear(self) -> None:
        self.executables.cache.clear()
        self.bucketing = Bucketing(self.template, self.runtime, self.device, self.options)
        self.postponer = Postponer(self.template, self.executables, self.bucketing, self.device.type == "cpu")
        self._exact = FirstFew()

    def run(self, scalars: tuple[Any, ...], tensors: Tensors) -> Tensors:
        variant = self._variant(tensors) if self._variant else None
        key = (self.template.key(scalars) if self._has_floats else scalars, variant)
        try:
            if executable := self._cached(key):
                results = executable(tensors)
            elif self._must_not_wait():
                with sparing_a_core() if background.is_compiling else contextlib.nullcontext():
                    return self._run_without_waiting(key, scalars, tensors)
            else:
                results = self._compile_and_run(key, scalars, tensors)
        except RunEagerly as cause:
            reason = str(cause)
        else:
            live.executions += 1
            return results
        return self._run_eagerly(scalars, tensors, reason)

    def compile_buckets(self) -> None:
        """Have buckets ready for the neighbours of the shapes that were compiled exactly, and use them from now on."""
        self.postponer.prefers_buckets = True
        for shape, (scalars, variant) in list(self._exact.admitted.items()):
            if call := self.bucketing.fit_thriftily(shape, scalars):
                self._bucket((shape, variant), scalars, call, variant)
                self._exact.close()

    def _must_not_wait(self) -> bool:
        is_first = self.postponer.costs.compile_seconds is None
        is_asked_to = being_warmed.get() is not None or torch.are_deterministic_algorithms_enabled()
        return self._can_postpone and not is_first and not is_asked_to

    def _run_without_waiting(self, key: Key, scalars: tuple[Any, ...], tensors: Tensors) -> Tensors:
        postponer = self.postponer
        if key not in postponer.traffic.shapes:
            self.bucketing.observe(scalars, tensors)
        visit = postponer.visit(key, scalars)
        route, start = postponer.route(visit), time.perf_counter()
        padded = route.call.pad(tensors) if route else ()
        if route and (not self._variant or self._variant(padded) == key[1]):
            results: Tensors = route.call.cut(route.executable(padded))
            live.executions += 1
        else:
            reason = f"its shapes keep changing, and this one is not compiled yet{why_no_bucket(self.bucketing)}"
            route, results = None, self._run_eagerly(scalars, tensors, reason)
        postponer.account(visit, route, time.perf_counter() - start)
        return results

    def _compile_and_run(self, key: Key, scalars: tuple[Any, ...], tensors: Tensors) -> Tensors:
        """The first few shapes are compiled exactly, and later ones go to buckets."""
        (shape, variant), warming = key, being_warmed.get()
        if warming:
            warming.stages[self] = None
        self.bucketing.observe(scalars, tensors)
        skips_exact = warming and not warming.wants_exact_shapes and self.bucketing.ladder
        wants_bucket = skips_exact or not self._exact.admits(shape, (scalars, variant))
        if wants_bucket and (call := self.bucketing.fit_thriftily(shape, scalars)):
            padded = call.pad(tensors)
            if executable := self._bucket(key, scalars, call, self._variant(padded) if self._variant else None):
                return call.cut(executable(padded))
        start, build = time.perf_counter(), functools.partial(self.template.specialise, scalars)
        executable = self.executables.for_shape(key, build, self.bucketing)
        if self._can_postpone:
            self.postponer.costs.add_compile(time.perf_counter() - start)
            self.bucketing.prepare()
        return executable(tensors)

    def _bucket(self, key: Key, scalars: tuple[Any, ...], call: PaddedCall, variant: Hashable) -> Executable | None:
        executable = self.executables.for_bucket((call.bucket, variant), call.build, self.bucketing)
        if executable and self._can_postpone:
            self.postponer.traffic.add_bucket(self.postponer.visit(key, scalars).group, call.sizes)
        return executable

    def _run_eagerly(self, scalars: tuple[Any, ...], tensors: Tensors, reason: str) -> Tensors:
        log.info("%s runs in eager: %s", self.name, reason)
        # Eager goes first even under strict, so that a bad index raises eager's own error.
        results = self._in_eager(*self.template.arguments(scalars, tensors))
        if self.options.strict:
            raise FallbackError(f"{self.name} cannot run on XLA: {reason}. Turn off strict to run it in eager.")
        live.eager_runs += 1
        for listener in listeners:
            listener.remarked(self.template.module, f"ran in eager: {reason}")
        return results
