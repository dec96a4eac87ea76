"""Moving weights out of a mapped checkpoint."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from xla_transfer import NUMPY, Binder, Layout, realign, rehome

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mappings are read from /proc")

VALUES = [[2.0, 3.0, 4.0], [5.0, 6.0, 7.0]]


@pytest.fixture
def mapped(tmp_path):
    """Makes tensors as a checkpoint loader does: each has its own slice of a mapped file, 8 bytes off alignment."""
    names = itertools.count()

    def load(shared=False):
        path = tmp_path / f"{next(names)}.bin"
        np.arange(8, dtype=np.float32).tofile(path)
        storage = torch.UntypedStorage.from_file(str(path), shared, 32)[8:]
        return torch.empty(0).set_(storage, 0, (2, 3))

    return load


@pytest.fixture
def map_reads():
    with mock.patch.object(Path, "read_bytes", autospec=True, side_effect=Path.read_bytes) as spy:
        yield spy


def make_binder(count=1):
    copies = []
    layouts = [Layout((2, 3), torch.float32, (0, 1), torch.device("cpu"))] * count
    return Binder(replace(NUMPY, alignment=64), layouts, on_copy=lambda *copy: copies.append(copy)), copies


def state(tensor):
    version = None if tensor.is_inference() else tensor._version
    return tensor.tolist(), tensor.stride(), version, tensor.is_inference(), tensor.requires_grad, type(tensor)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["buffer", "parameter", "transposed", "inference", "view"])
def test_only_the_address_changes(mapped, kind, mode):
    tensor = {
        "buffer": lambda: mapped().mul_(1),
        "parameter": lambda: torch.nn.Parameter(mapped().mul_(1)),
        "transposed": lambda: mapped().t_(),
        "inference": torch.inference_mode()(mapped),
        "view": lambda: mapped().view(3, 2),
    }[kind]()
    before = state(tensor)
    with mode():
        assert realign(tensor, 64)
    assert tensor.data_ptr() % 64 == 0
    assert state(tensor) == before
    assert tensor._base is None or tensor._base.data_ptr() == tensor.data_ptr()
    assert not realign(tensor, 64)


def test_weights_move_inside_an_autograd_function(mapped):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, buffer):
            assert realign(weight, 64)
            assert realign(buffer, 64)
            ctx.save_for_backward(buffer)
            return weight * buffer

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None

    weight = torch.nn.Parameter(mapped())
    Scale.apply(weight, mapped()).sum().backward()
    assert weight.grad.tolist() == VALUES


@pytest.mark.parametrize(
    "use", [torch.Tensor.detach, torch.Tensor.t, torch.Tensor.numpy, torch.Tensor.untyped_storage, np.from_dlpack]
)
def test_a_shared_weight_is_copied_until_it_is_free(mapped, use):
    weight = mapped()
    user = use(weight)
    binder, copies = make_binder()
    assert not realign(weight, 64)
    for _ in range(3):
        assert binder.bind([weight])[0].tolist() == VALUES
    del user
    assert binder.bind([weight])[0].ctypes.data == weight.data_ptr()
    assert len(copies) == 3


def test_a_view_stays_while_its_base_has_other_users(mapped):
    base = mapped()
    view = base.view(3, 2)
    assert not realign(view, 64)
    assert not realign(mapped()[1], 64)
    del base
    assert realign(view, 64)


def test_shared_mappings_and_the_heap_stay(mapped):
    assert not realign(mapped(shared=True), 64)
    assert not realign(torch.ones(9)[1:].detach(), 64)
    assert not realign(torch.frombuffer(bytearray(64), dtype=torch.uint8, offset=1), 64)


def test_many_weights_cost_one_read_of_the_mappings(mapped, map_reads):
    weights = [mapped() for _ in range(50)]
    binder, copies = make_binder(51)
    arrays = binder.bind([*weights, weights[0]])
    assert all(array.tolist() == VALUES for array in arrays)
    assert not copies
    assert map_reads.call_count == 1


def test_heap_tensors_rarely_cost_a_read_of_the_mappings(map_reads):
    binder, copies = make_binder()
    for _ in range(200):
        binder.bind([torch.from_numpy(np.ones(7, np.float32)[1:].reshape(2, 3))])
    assert len(copies) == 200
    assert map_reads.call_count <= 8


def test_threads_may_race_to_move_the_same_weights(mapped):
    weights = [torch.nn.Parameter(mapped()) for _ in range(20)]
    binder, _ = make_binder(20)
    with ThreadPoolExecutor(8) as pool:
        for arrays in pool.map(binder.bind, [weights] * 32):
            assert all(array.tolist() == VALUES for array in arrays)
    binder.bind(weights)
    assert all(weight.data_ptr() % 64 == 0 for weight in weights)


def test_rehome_moves_a_private_tensor_into_the_given_memory():
    tensor, home = torch.arange(6.0).view(2, 3).clone(), torch.empty(2, 3)
    assert rehome(tensor, home.copy_)
    assert tensor.data_ptr() == home.data_ptr()
    assert tensor.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("share", [torch.Tensor.t, torch.Tensor.numpy, torch.Tensor.share_memory_, torch.to_dlpack])
def test_rehome_leaves_a_tensor_that_something_else_can_reach(share):
    tensor = torch.ones(2, 3)
    _other_user = share(tensor)
    address = tensor.data_ptr()
    assert not rehome(tensor, torch.clone)
    assert tensor.data_ptr() == address


def test_rehome_gives_up_foreign_memory_only_if_the_caller_owns_it():
    tensor = torch.from_dlpack(torch.ones(2, 3).numpy().copy())
    assert not rehome(tensor, torch.clone)
    assert rehome(tensor, torch.clone, is_own_memory=True)
    assert tensor.untyped_storage().resizable()
    assert tensor.tolist() == [[1] * 3] * 2
