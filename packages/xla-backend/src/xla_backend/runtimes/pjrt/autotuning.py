"""Choosing among the methods for a product, a convolution or attention by timing them on this processor."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from xla_shapecache import DiskCache, ShapeCache, fingerprint

from xla_backend._compat import _jax
from xla_backend.lowering.barriers import Seal
from xla_backend.lowering.context import Context, Scope
from xla_backend.lowering.methods import Method
from xla_backend.runtimes.pjrt.building import compile_guarded
from xla_backend.runtimes.pjrt.cpu import CpuDevice

_ROUNDS = 9
_MAX_SECONDS = 1.0
# A method is timed apart from its neighbours, so it must beat the default by more than they, or noise, could change.
_MIN_GAIN = 1.15

_choices: ShapeCache[str, str] = ShapeCache(4096)


class Autotuner:
    def __init__(self, device: CpuDevice, disk: DiskCache | None) -> None:
        self._device = device
        self._disk = disk

    def fastest(self, methods: Sequence[Method[Any]], problem: Any) -> Method[Any]:
        by_name, layouts = {method.name: method for method in methods}, problem.ctx.layouts
        described = [
            (value.shape, value.dtype.name, layouts.order(value)) if isinstance(value, Array) else value
            for name, value in _fields(problem).items()
            if name != "ctx"
        ]
        machine = f"{jax.__version__} {self._device.description} {problem.ctx.target}"
        key = fingerprint(methods=repr(list(by_name)), problem=repr(described), machine=machine)

        def choose() -> bytes:
            return self._timed(methods, problem).encode()

        def recall() -> str:
            return ((self._disk.get_or_create(key, choose) if self._disk else choose()) or b"").decode(errors="replace")

        return by_name.get(_choices.get_or_compile(key, recall), methods[0])

    def _timed(self, methods: Sequence[Method[Any]], problem: Any) -> str:
        runs = {method.name: self._compiled(method, problem) for method in methods}
        times: dict[str, list[float]] = {name: [] for name in runs}
        deadline = time.perf_counter() + _MAX_SECONDS
        for number in range(_ROUNDS):
            for name, run in runs.items():  # In turn, so that a busy moment slows them alike.
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
            if number > 1 and time.perf_counter() > deadline:
                break
        seconds = {name: statistics.median(each) for name, each in times.items()}
        seconds[methods[0].name] /= _MIN_GAIN
        return min(seconds, key=seconds.__getitem__)

    def _compiled(self, method: Method[Any], problem: Any) -> Callable[[], Any]:
        ctx, fields = problem.ctx, _fields(problem)
        orders = {name: ctx.layouts.order(value) for name, value in fields.items() if isinstance(value, Array)}

        def candidate(*operands: Array) -> Any:
            alone = Context(ctx.node, Scope(ctx.target, Seal(ctx.target)))
            arrays = {
                name: alone.layouts.restore(x, order) for (name, order), x in zip(orders.items(), operands, strict=True)
            }
            return method.compute(type(problem)(**{**fields, **arrays, "ctx": alone}))

        chance = np.random.default_rng(0)
        values = [
            chance.standard_normal([fields[name].shape[dim] for dim in order], np.float32).astype(fields[name].dtype)
            for name, order in orders.items()
        ]
        module = jax.jit(candidate, keep_unused=True).trace(*values).lower(lowering_platforms=("cpu",)).compiler_ir()
        loaded = compile_guarded(self._device, module, ctx.target, dict(self._device.flags))
        with jax.ensure_compile_time_eval():
            operands = [jax.device_put(value, self._device.handle) for value in values]
        return lambda: _jax.execute(loaded, operands)[0].block_until_ready()


def _fields(problem: Any) -> dict[str, Any]:
    return dict(vars(problem) if dataclasses.is_dataclass(problem) else problem._asdict())
