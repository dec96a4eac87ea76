"""Giving aligned memory to a weight that was mapped from a checkpoint."""

import threading

import torch

from xla_transfer._layout import dense_order
from xla_transfer._mappings import PrivateFileMappings
from xla_transfer._memory import aligned_copy, lazy_reason, require_plain
from xla_transfer._torch import is_sole_user_of_storage, view_base

# A second move would free memory that the first mover has already lent out.
_moving = threading.RLock()


def realign(tensor: torch.Tensor, alignment: int) -> bool:
    """Move a misaligned tensor to aligned memory, in place, if nothing could notice. Return whether it moved.

    Only a tensor in a private file mapping, whose storage nothing else uses, is moved. It keeps its identity,
    values, strides, version counter, `requires_grad` and inference mode.
    """
    require_plain(tensor)
    return is_movable(tensor, alignment) and tensor.data_ptr() in PrivateFileMappings() and relocate(tensor, alignment)


def is_movable(tensor: torch.Tensor, alignment: int) -> bool:
    """Every condition of `realign` but the costly one, that of the mapping."""
    return (
        tensor.is_cpu
        and tensor.data_ptr() % alignment != 0
        and not tensor.untyped_storage().resizable()  # What torch can resize came from its own allocator.
        and tensor.is_leaf
        and is_sole_user_of_storage(tensor)
        and _covers_its_base(tensor)
        and lazy_reason(tensor) is None
        and dense_order(tensor.shape, tensor.stride()) is not None
    )


def relocate(tensor: torch.Tensor, alignment: int) -> bool:
    with _moving:
        # `.data =` takes its inference mode from the new tensor, and keeps the old version counter.
        with torch.inference_mode(tensor.is_inference()):
            aligned = aligned_copy(tensor, tensor.device, alignment, tensor.stride())
        if not is_movable(tensor, alignment):  # Another thread moved it, or took a view meanwhile.
            return False
        if (base := view_base(tensor)) is not None:
            base.data = aligned.as_strided(base.shape, base.stride())
        tensor.data = aligned
        return True


def _covers_its_base(tensor: torch.Tensor) -> bool:
    """safetensors returns reshaped views. Autograd and Dynamo read the base of a view, so it has to move as well."""
    base = view_base(tensor)
    return base is None or (base.is_contiguous() and (base.dtype, base.nbytes) == (tensor.dtype, tensor.nbytes))
