"""Moving a tensor to other memory, where nothing could notice."""

import threading
from collections.abc import Callable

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


def rehome(
    tensor: torch.Tensor, make_copy: Callable[[torch.Tensor], torch.Tensor], *, is_own_memory: bool = False
) -> bool:
    """Move a CPU tensor, in place, into the memory of `make_copy(tensor)`. Return whether it moved.

    The copy must have the tensor's values and strides. Only memory from torch's own allocator, which nothing else
    uses and no other process shares, is given up. The tensor keeps all that it keeps under `realign`.
    With `is_own_memory`, the caller says that an earlier `make_copy` of its own made the memory, which then may go too.
    """
    require_plain(tensor)
    may_move = _is_alone if is_own_memory else _is_private
    return may_move(tensor) and _move(tensor, make_copy, may_move)


def is_movable(tensor: torch.Tensor, alignment: int) -> bool:
    """Every condition of `realign` but the costly one, that of the mapping."""
    return (
        tensor.data_ptr() % alignment != 0
        and not tensor.untyped_storage().resizable()  # What torch can resize came from its own allocator.
        and _is_alone(tensor)
    )


def relocate(tensor: torch.Tensor, alignment: int) -> bool:
    def make_copy(tensor: torch.Tensor) -> torch.Tensor:
        return aligned_copy(tensor, tensor.device, alignment, tensor.stride())

    return _move(tensor, make_copy, lambda tensor: is_movable(tensor, alignment))


def _move(
    tensor: torch.Tensor, make_copy: Callable[[torch.Tensor], torch.Tensor], may_move: Callable[[torch.Tensor], bool]
) -> bool:
    with _moving:
        # `.data =` takes its inference mode from the new tensor, and keeps the old version counter.
        with torch.inference_mode(tensor.is_inference()):
            copy = make_copy(tensor)
        if not may_move(tensor):  # Another thread moved it, or took a view meanwhile.
            return False
        if (base := view_base(tensor)) is not None:
            base.data = copy.as_strided(base.shape, base.stride())
        tensor.data = copy
        return True


def _is_private(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().resizable() and not tensor.is_shared() and _is_alone(tensor)


def _is_alone(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.is_leaf
        and is_sole_user_of_storage(tensor)
        and _covers_its_base(tensor)
        and lazy_reason(tensor) is None
        and dense_order(tensor.shape, tensor.stride()) is not None
    )


def _covers_its_base(tensor: torch.Tensor) -> bool:
    """safetensors returns reshaped views. Autograd and Dynamo read the base of a view, so it has to move as well."""
    base = view_base(tensor)
    return base is None or (base.is_contiguous() and (base.dtype, base.nbytes) == (tensor.dtype, tensor.nbytes))
