"""A vendor's device with four kernels, and the catch-all for the rest. It changes the process, so it runs alone."""

import gc

import pytest
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from xla_fallback import Dispatcher, FallbackError

_setup_privateuseone_for_python_backend("vendor")
DEVICE = torch.device("vendor:0")


def empty(size, *_, dtype=None, **__):
    tensor = torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)
    tensor.held = torch.empty(size, dtype=dtype)
    return tensor


def copy_from(source, destination, non_blocking=False):
    getattr(destination, "held", destination).copy_(getattr(source, "held", source))
    return destination


def resize(tensor, size, **_):
    tensor.data = empty(size, dtype=tensor.dtype)
    tensor.held.resize_(size)
    return tensor


dispatcher = Dispatcher()
with dispatcher.register("PrivateUse1"), pytest.raises(FallbackError, match="Register a PrivateUse1 kernel"):
    torch.empty(2, device=DEVICE)

kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
kernels.impl("empty.memory_format", empty)
kernels.impl("empty_strided", empty)
kernels.impl("_copy_from", copy_from)
kernels.impl("resize_", resize)


def program(device):
    x = torch.arange(6.0).view(2, 3).to(device)
    y = (x.sin() + torch.ones(3, device=device)) * 2
    y.add_(y).clamp_(max=7)
    out = torch.cumsum(y, 1, out=torch.empty(0, device=device))
    mean, variance = torch.zeros(3, device=device), torch.ones(3, device=device)
    normal = torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)[0]
    return [torch.cat([x, y]), out, *y.sort(descending=True), normal, mean, variance, y.sum()]


with dispatcher.register("PrivateUse1"):
    for actual, expected in zip(program(DEVICE), program("cpu"), strict=True):
        assert actual.device == DEVICE
        torch.testing.assert_close(actual.cpu(), expected)
    ones = torch.ones(4, device=DEVICE)
    assert ones.sum().item() == 4
    assert dispatcher.counts()["aten._local_scalar_dense.default"] == 1
    with pytest.raises(FallbackError, match="view"):
        ones.view(2, 2)

with pytest.raises(NotImplementedError):
    ones.sin()

dispatcher.register("PrivateUse1")
gc.collect()
assert ones.neg().cpu().tolist() == [-1] * 4
