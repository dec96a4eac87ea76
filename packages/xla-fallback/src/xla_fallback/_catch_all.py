"""The catch-all kernel of a dispatch key."""

from collections.abc import Callable
from typing import Self

import torch

from xla_fallback._operator import FallbackError, Op, is_view
from xla_fallback._torch import destroy_library

# The move to the CPU and back is made of these, so falling back for one would never end.
_NEEDED_TO_MOVE = frozenset(
    {
        "aten._copy_from.default",
        "aten._copy_from_and_resize.default",
        "aten.empty.memory_format",
        "aten.empty_strided.default",
    }
)


class Registration:
    """A catch-all kernel, installed until `remove` is called or its `with` block ends."""

    def __init__(self, dispatch_key: str, kernel: Callable[..., object]) -> None:
        self._library = torch.library.Library("_", "IMPL")
        self._library.fallback(kernel, dispatch_key)
        _installed.add(self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
            destroy_library(self._library)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


# torch removes a library's kernels when it is collected, and a caller may well drop the handle.
_installed: set[Registration] = set()


def require_movable(op: Op, dispatch_key: str) -> None:
    """Raise for an operator that the device has to implement itself."""
    if str(op) in _NEEDED_TO_MOVE:
        why = "moving tensors to the CPU and back needs it"
    elif is_view(op):
        why = "it makes or changes a view, and a view cannot survive the move"
    else:
        return
    raise FallbackError(f"{op} cannot fall back to the CPU: {why}. Register a {dispatch_key} kernel for it.")
