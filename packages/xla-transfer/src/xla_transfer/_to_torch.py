"""From another runtime to torch."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from xla_transfer._dtypes import EXTENSION_DTYPES, torch_dtype
from xla_transfer._move import is_on, move
from xla_transfer._transfer import COPY_REQUESTED, Route, Transfer, borrowed, require_copy_allowed

_DLPACK_CPU = 1
_DLPACK_REFUSALS = (BufferError, RuntimeError, TypeError)


def to_torch(
    array: object, *, device: torch.device | str | None = None, copy: bool | None = None
) -> Transfer[torch.Tensor]:
    """Make a tensor of any array that has `__dlpack__` or `__array__`, on `device` or else where the array is.

    `copy=True` always copies, and `copy=False` raises `CopyRequiredError` instead of copying.
    """
    arrived = _import(array, copy)
    tensor = arrived.value
    if device is not None and not is_on(tensor.device, torch.device(device)):
        require_copy_allowed(copy, f"the array is on {tensor.device}, not {device}")
        return move(tensor, device)
    if copy and arrived.route is Route.BORROW:
        return Transfer(tensor.clone(), Route.DEVICE_COPY, COPY_REQUESTED, tensor.nbytes)
    return arrived


def _import(array: Any, copy: bool | None) -> Transfer[torch.Tensor]:
    if isinstance(array, torch.Tensor):
        return borrowed(array.detach())
    if isinstance(array, np.ndarray):
        reason = _copy_reason(array)
        return borrowed(_wrap(array)) if reason is None else _copy(array, Route.DEVICE_COPY, reason, copy)
    if isinstance(array, np.generic):
        return _copy(array, Route.DEVICE_COPY, "a NumPy scalar is immutable", copy)
    if not hasattr(array, "__dlpack__"):
        if not hasattr(array, "__array__"):
            raise TypeError(f"{type(array).__name__} is not an array: it has neither __dlpack__ nor __array__.")
        return _copy(array, Route.HOST, "the array has no DLPack", copy)
    try:
        return borrowed(_from_dlpack(array))
    except _DLPACK_REFUSALS as refusal:
        return _copy(array, Route.HOST, f"DLPack was refused ({refusal})", copy)


def _from_dlpack(array: Any) -> torch.Tensor:
    on_cpu = array.__dlpack_device__()[0] == _DLPACK_CPU
    strides = getattr(array, "strides", None)
    if strides is None and on_cpu:
        with suppress(*_DLPACK_REFUSALS):
            strides = np.from_dlpack(array).strides
    if any(stride < 0 for stride in strides or ()):
        raise BufferError("a stride is negative")  # torch would abort the process.
    # torch ignores DLPack's read-only flag. Asked for the older capsule, which lacks the flag, a producer refuses.
    return torch.from_dlpack(array.__dlpack__() if on_cpu else array)  # type: ignore[attr-defined]


def _copy_reason(array: NDArray[Any]) -> str | None:
    if not array.flags.writeable:
        return "the array is read-only, and a tensor cannot be"
    if not array.dtype.isnative:
        return "the array's byte order is not this machine's"
    if not array.flags.aligned:
        return "the array's elements are misaligned"
    if any(stride < 0 or stride % array.itemsize for stride in array.strides if stride):
        return f"torch cannot express byte strides {array.strides}"
    return None


def _copy(array: Any, route: Route, reason: str, copy: bool | None) -> Transfer[torch.Tensor]:
    require_copy_allowed(copy, reason)
    host = np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array)
    owned = np.array(host, dtype=host.dtype.newbyteorder("="), order="C")
    return Transfer(_wrap(owned), route, reason, owned.nbytes)


def _wrap(array: NDArray[Any]) -> torch.Tensor:
    dtype = torch_dtype(array.dtype)
    if dtype in EXTENSION_DTYPES:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)
