"""`linspace` and `logspace`, in the dtypes where torch's decompositions give eager's values."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from xla_backend._compat._torch import get_decompositions

aten = torch.ops.aten

# In an integer or half-precision type, each point depends on where eager's kernel happens to round.
_WIDE = (None, torch.float32, torch.float64, torch.complex64, torch.complex128)


def spacing_decompositions() -> dict[Any, Callable[..., Any]]:
    table = get_decompositions([aten.linspace, aten.logspace])
    return {op: functools.partial(_if_wide, decomposition) for op, decomposition in table.items()}


def _if_wide(decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return decomposition(*args, **kwargs) if kwargs.get("dtype") in _WIDE else NotImplemented
