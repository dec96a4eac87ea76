"""The devices that one call's arguments name."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# isinstance(value, Tensor) is slow to say no.
_PLAIN_TYPES = frozenset({int, float, bool, str, type(None), torch.dtype, torch.layout, torch.memory_format})
_SEQUENCES = (list, tuple)
_DEVICE_SPELLINGS = (str, int)
_CPU = torch.device("cpu")


def accelerators_in(values: Iterable[object]) -> tuple[torch.device, ...]:
    """The device of every tensor and device argument, however nested, other than the CPU."""
    found: tuple[torch.device, ...] = ()
    for value in values:
        if type(value) in _PLAIN_TYPES:
            continue
        if type(value) is torch.device:
            if value != _CPU and value.type != "cpu":  # Reading the type is the slower test.
                found += (value,)
        elif isinstance(value, Tensor):
            if not value.is_cpu:
                found += (value.device,)
        elif isinstance(value, _SEQUENCES):
            found += accelerators_in(value)
        elif isinstance(value, dict):
            found += accelerators_in(value.values())
    return found


def parse_device(value: Any) -> Any:
    """torch takes a name or an index wherever it takes a device."""
    return torch.device(value) if type(value) in _DEVICE_SPELLINGS else value
