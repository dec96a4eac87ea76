"""Every private torch name that this package uses."""

import sys
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch._C import DispatchKey
from torch._C._dynamo.guards import TensorGuards


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def unowned_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor over the same memory as a contiguous one, which does not keep that memory alive."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def metadata_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that its arguments have these tensors' shapes, strides, dtypes, devices and lazy bits.

    It holds no tensor. It also fails on a new Python type, `requires_grad` or thread-local dispatch state.
    """
    if any(map(torch._C._dispatch_tls_is_dispatch_key_excluded, (DispatchKey.Negative, DispatchKey.Conjugate))):
        return lambda *_: False  # Inside __torch_dispatch__, TensorGuards cannot see the lazy bits.
    position_of = {id(tensor): position for position, tensor in enumerate(tensors)}
    distinct = list(position_of.values())
    examples = [tensors[position] for position in distinct]
    check: Callable[..., bool] = TensorGuards(
        *examples,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in examples],  # type: ignore[misc]
        dynamic_dims_strides=[list(tensor.stride()) for tensor in examples],  # type: ignore[misc]
    ).check
    if len(distinct) == len(tensors):
        return check

    # TensorGuards fails whenever it is given one tensor twice.
    twins = [(position, twin) for position, t in enumerate(tensors) if (twin := position_of[id(t)]) != position]
    return lambda *given: all(given[a] is given[b] for a, b in twins) and check(*[given[at] for at in distinct])


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def _users(tensor: torch.Tensor) -> tuple[int, ...]:
    storage, base = tensor.untyped_storage(), tensor._base
    of_base = () if base is None else (base._use_count(), sys.getrefcount(base))
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), *of_base


def is_sole_user_of_storage(tensor: torch.Tensor) -> bool:
    """Whether no tensor, array or storage object reaches this tensor's storage, except through this tensor."""
    # The counts of an unshared tensor differ between versions of torch and Python, so measure one.
    with torch.inference_mode(False):
        unshared = torch.empty(1, device="cpu") if tensor._base is None else torch.empty(1, device="cpu").view(1)
    if _users(tensor) != _users(unshared):
        return False
    # A DLPack export holds the tensor itself. So does an autograd.Function, in which forward-mode AD is off, and
    # so does the graph of a tensor that requires grad, which DLPack refuses.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return tensor.requires_grad or tensor._use_count() <= (_use_count_in_function() if in_function else 1)


@cache
def _use_count_in_function() -> int:
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: object, tensor: torch.Tensor) -> int:
            return int(tensor._use_count())

    return int(Probe.apply(torch.empty(1, device="cpu")))
