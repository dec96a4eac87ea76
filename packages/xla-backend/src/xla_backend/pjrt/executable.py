"""A compiled program as a function of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from xla_transfer import Binder, Layout

from xla_backend.counters import count_copy
from xla_backend.lowering.layout import inverse
from xla_backend.lowering.stablehlo import Convention, wire_dtype
from xla_backend.pjrt.cpu import CpuDevice
from xla_backend.runtime import Program


class PjrtExecutable:
    def __init__(self, loaded: Any, device: CpuDevice, program: Program) -> None:
        self.loaded = loaded
        self._device = device
        convention = Convention.of(program)
        layouts = [layout._replace(device=program.device) for layout in convention.inputs]
        self._seed_device = program.device if convention.takes_seed else None
        if convention.takes_seed:
            layouts.append(Layout((), torch.int64, (), program.device))
        self._bind = Binder(device.importer, layouts, on_copy=count_copy).bind
        self._result_count = len(convention.outputs)
        finishers = map(_finisher, program.outputs, convention.outputs)
        self._finishers = [(position, finish) for position, finish in enumerate(finishers) if finish]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._seed_device:
            tensors = [*tensors, torch.empty((), dtype=torch.int64, device=self._seed_device).random_()]
        results = self._device.execute(self.loaded, self._bind(tensors))
        if len(results) > self._result_count:
            self._device.verify(results.pop())
        for position, finish in self._finishers:
            results[position] = finish(results[position])
        return results


def _finisher(promise: torch.Tensor, layout: Layout) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """What gives XLA's contiguous result the dtype and strides that the fake value promises."""
    shape, strides, offset, dtype = layout.shape, promise.stride(), promise.storage_offset(), layout.dtype
    if not promise.numel():
        return lambda result: torch.empty_strided(shape, strides, dtype=dtype, device=result.device)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))

    def spread_out(result: torch.Tensor) -> torch.Tensor:
        count_copy(0, "the result's strides leave gaps", result.nbytes)
        spaced = result.new_empty(offset + span, dtype=dtype).as_strided(shape, strides, offset)
        return spaced.copy_(result.view(dtype).permute(inverse(layout.order)))

    if offset or span != promise.numel():
        return spread_out
    if wire_dtype(dtype) != dtype:
        return lambda result: result.view(dtype).as_strided(shape, strides).detach()
    if strides != torch.empty(shape, device="meta").stride():
        # In place, since autograd restricts what may be done to a view that a compiled function returns.
        return lambda result: result.as_strided_(shape, strides)
    return None
