"""One partition at run time: find or compile the executable for this call's shape, and run it."""

import logging
import time
import warnings
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from xla_shapecache import ShapeCache

from xla_backend.counters import live
from xla_backend.disk import compile_or_load
from xla_backend.errors import FallbackError, FallbackWarning
from xla_backend.options import Options
from xla_backend.runtime import Executable, Program, RunEagerly, Runtime, Varying
from xla_backend.specialise import Template

log = logging.getLogger(__name__)

_stages: "weakref.WeakSet[Stage]" = weakref.WeakSet()


def clear_caches() -> None:
    """Free every executable and borrowed buffer. The disk tier stays."""
    for stage in list(_stages):
        stage.executables.clear()


class Stage:
    def __init__(self, name: str, template: Template, runtime: Runtime, device: torch.device, options: Options) -> None:
        self.name = name
        self.template = template
        self.executables: ShapeCache[Hashable, Executable] = ShapeCache(options.max_executables)
        self._runtime = runtime
        self._device = device
        self._options = options
        self._variant = runtime.variant if isinstance(runtime, Varying) else None
        # As keys, floats go by their text: 0.0 equals -0.0, and NaN equals nothing.
        self._has_floats = any(isinstance(node.meta["val"], torch.SymFloat) for node in template.scalar_inputs)
        self._warned = False
        _stages.add(self)

    def run(self, scalars: tuple[Any, ...], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        variant = self._variant(tensors) if self._variant else None
        key = (repr(scalars) if self._has_floats else scalars, variant)
        try:
            if executable := self.executables.get(key):
                live.cache_hits += 1
            else:
                executable = self.executables.get_or_compile(key, lambda: self._compile(scalars, variant))
            results = executable(tensors)
        except RunEagerly as cause:
            reason = str(cause)
        else:
            live.executions += 1
            return results
        return self._run_eagerly(scalars, tensors, reason)

    def _run_eagerly(
        self, scalars: tuple[Any, ...], tensors: Sequence[torch.Tensor], reason: str
    ) -> Sequence[torch.Tensor]:
        log.info("%s runs in eager: %s", self.name, reason)
        # Eager goes first even under strict, so that a bad index raises eager's own error.
        results: Sequence[torch.Tensor] = self.template.module(*self.template.arguments(scalars, tensors))
        if self._options.strict:
            raise FallbackError(f"{self.name} cannot run on XLA: {reason}. Turn off strict to run it in eager.")
        live.eager_runs += 1
        return results

    def _compile(self, scalars: tuple[Any, ...], variant: Hashable) -> Executable:
        start = time.perf_counter()
        try:
            module = self.template.specialise(scalars)
            program = Program(self.name, module, self._device, self._options.compiler_options, variant)
            executable = compile_or_load(self._runtime, program, self._options)
        except (RunEagerly, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return self._reject(error)
        log.info("%s is ready for sizes %s after %.2f s", self.name, scalars, time.perf_counter() - start)
        return executable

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
