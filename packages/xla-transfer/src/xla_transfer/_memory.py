"""Checking and allocating a tensor's memory."""

from collections.abc import Sequence

import torch

from xla_transfer._layout import contiguous_strides, span
from xla_transfer._torch import is_lazy_zero, is_wrapper_subclass

_DEVICES_WITH_ADDRESSES = ("cpu", "cuda")


def require_plain(tensor: object, name: str = "The tensor") -> None:
    """Raise unless this is an ordinary strided tensor with values."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is sparse, nested or quantized. Convert it to an ordinary dense tensor first.")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values. Materialize it first.")
    if is_wrapper_subclass(tensor) and tensor.device.type in _DEVICES_WITH_ADDRESSES:
        raise TypeError(f"{name} is a {type(tensor).__name__}, which has no memory of its own. Unwrap it first.")


def require_memory(tensor: torch.Tensor, name: str = "The tensor") -> None:
    """Raise if the storage has been freed or shrunk under the tensor: reading it would crash."""
    if tensor.device.type not in _DEVICES_WITH_ADDRESSES or is_lazy_zero(tensor) or not tensor.numel():
        return
    elements = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    needed = (tensor.storage_offset() + elements) * tensor.itemsize
    held = tensor.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"{name} needs {needed} bytes, but its storage holds {held}: it was freed or shrunk, as FSDP does with "
            "resize_(0). Restore the storage first."
        )


def lazy_reason(tensor: torch.Tensor) -> str | None:
    """Why the tensor's memory does not hold its values, if it does not. DLPack cannot express any of these."""
    if tensor.is_neg():
        return "the tensor is lazily negated"
    if tensor.is_conj():
        return "the tensor is lazily conjugated"
    if is_lazy_zero(tensor):
        return "the tensor is a lazy zero"
    return None


def misaligned_reason(alignment: int) -> str:
    return f"the address is not a multiple of {alignment} bytes"


def aligned_copy(
    tensor: torch.Tensor, device: torch.device, alignment: int, strides: Sequence[int] | None = None
) -> torch.Tensor:
    """A detached copy with lazy bits resolved, contiguous unless `strides` is given."""
    shape, dtype = tensor.shape, tensor.dtype
    strides = contiguous_strides(shape) if strides is None else strides
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if copy.data_ptr() % alignment:
        padded = torch.empty(span(shape, strides) + alignment, dtype=dtype, device=device)
        offset = next(n for n in range(alignment) if (padded.data_ptr() + n * dtype.itemsize) % alignment == 0)
        copy.set_(padded.untyped_storage(), offset, shape, strides)
    if device.type == "cuda" and tensor.device.type == "cpu" and not tensor.ndim:
        # This passes the number to a kernel, where a copy would make the host wait for the stream.
        return copy.fill_(tensor.detach())
    return copy.copy_(tensor.detach())
