"""One transfer at a time, in both directions."""

import gc
import itertools
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from xla_transfer import NUMPY, CopyRequiredError, Route, Target, dense_order, move, to_array, to_torch

STRICT = replace(NUMPY, alignment=64, strides="contiguous")
DENSE = replace(NUMPY, strides="dense")
HOST_ONLY = Target(from_host=np.asarray)
DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyHost:
    def __array__(self, dtype=None, copy=None):
        return np.arange(3)


def random_view(rng):
    shape = [rng.choice([0, 1, 1, 2, 2, 3, 3, 4]) for _ in range(rng.randrange(5))]
    if rng.random() < 0.5:
        strides = [rng.randrange(7) for _ in shape]
    else:
        order = rng.sample(range(len(shape)), len(shape))
        strides = torch.empty_permuted(shape, order).stride()
    return torch.arange(400.0).as_strided(shape, strides, rng.choice([0, 0, 1, 16]))


@pytest.mark.parametrize("target", [NUMPY, STRICT, HOST_ONLY], ids=["borrow", "copy", "host"])
@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_crosses_bit_for_bit(name, target):
    dtype = getattr(torch, name)
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2 if name == "bool" else 256, (2048, 2 * dtype.itemsize), generator=generator).byte()
    array = to_array(bits.view(dtype)[:, :1], target).value
    expected = bits[:, : dtype.itemsize]
    assert array.dtype.name == name
    assert array.tobytes() == expected.numpy().tobytes()
    back = to_torch(array, copy=False).value
    assert back.dtype == dtype
    assert torch.equal(back.view(torch.uint8), expected)


def test_random_layouts_are_borrowed_exactly_when_the_target_takes_them():
    rng = random.Random(0)
    for _ in range(300):
        tensor = random_view(rng)
        takes = [
            (NUMPY, True),
            (DENSE, dense_order(tensor.shape, tensor.stride()) is not None),
            (STRICT, tensor.is_contiguous() and tensor.data_ptr() % 64 == 0),
        ]
        for target, borrows in takes:
            array, route, _, bytes_copied = to_array(tensor, target)
            assert array.shape == tensor.shape
            assert array.tolist() == tensor.tolist()
            assert (route, bytes_copied) == ((Route.BORROW, 0) if borrows else (Route.DEVICE_COPY, tensor.nbytes))
            assert not tensor.numel() or (array.ctypes.data == tensor.data_ptr()) == borrows
            assert torch.equal(to_torch(array).value, tensor)


def test_dense_order_agrees_with_a_search_of_all_permutations():
    rng = random.Random(1)
    for _ in range(500):
        tensor = random_view(rng)
        orders = [
            order for order in itertools.permutations(range(tensor.dim())) if tensor.permute(order).is_contiguous()
        ]
        found = dense_order(tensor.shape, tensor.stride())
        assert found in (orders or [None])
        assert not tensor.is_contiguous() or found == tuple(range(tensor.dim()))


def test_a_strict_target_sees_regular_strides_on_dimensions_of_size_one():
    tensor = torch.arange(6.0).as_strided((2, 1, 3), (3, 77, 1))
    assert to_array(tensor, Target(from_dlpack=torch.Tensor.stride), copy=False).value == (3, 3, 1)


@pytest.mark.parametrize("target", [NUMPY, HOST_ONLY], ids=["dlpack", "host"])
def test_lazy_bits_are_resolved(target):
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert to_array(z.conj(), target).value.tolist() == [1 - 2j, 3 + 4j]
    assert to_array(z.conj().imag, target).value.tolist() == [-2, 4]
    assert to_array(torch._efficientzerotensor(2), target).value.tolist() == [0, 0]


def test_a_parameter_is_borrowed():
    weight = torch.nn.Parameter(torch.zeros(2))
    to_array(weight, NUMPY, copy=False).value[0] = 5
    assert weight.tolist() == [5, 0]


def test_copies_meet_any_alignment():
    array = to_array(torch.arange(9.0)[1:], replace(NUMPY, alignment=4096)).value
    assert array.ctypes.data % 4096 == 0
    assert array.tolist() == list(range(1, 9))


def test_integers_stay_integers_without_view_as():
    target = Target(from_dlpack=np.from_dlpack, as_integers={torch.bfloat16})
    assert to_array(torch.ones(1, dtype=torch.bfloat16), target).value.tolist() == [0x3F80]


@pytest.mark.parametrize("target", [HOST_ONLY, replace(NUMPY, devices=["cuda"])])
def test_the_host_route_shares_nothing(target):
    tensor = torch.zeros(3)
    array, route, _, bytes_copied = to_array(tensor, target)
    tensor += 1
    assert (array.tolist(), route, bytes_copied) == ([0, 0, 0], Route.HOST, 12)


def test_copy_true_always_copies():
    tensor, array = torch.zeros(2), np.zeros(2)
    there, back = to_array(tensor, NUMPY, copy=True), to_torch(array, copy=True)
    there.value[0] = back.value[0] = 1
    assert there.route is back.route is Route.DEVICE_COPY
    assert tensor.tolist() == array.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("tensor", "target", "cause"),
    [
        (torch.ones(2, 3).t(), STRICT, "not contiguous"),
        (torch.ones(3)[1:], STRICT, "multiple of 64"),
        (torch.ones(2, dtype=torch.cfloat).conj(), NUMPY, "conjugated"),
        (torch.ones(2), HOST_ONLY, "no DLPack"),
    ],
)
def test_copy_false_names_the_cause(tensor, target, cause):
    with pytest.raises(CopyRequiredError, match=cause):
        to_array(tensor, target, copy=False)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(3)[::-1],
        np.broadcast_to(np.arange(3), (2, 3)),
        np.arange(3, dtype=">i4"),
        np.ones(3, dtype="i1,i4")["f1"],
        np.ones(3, dtype="f4,c8")["f1"],
        np.float32(2),
    ],
    ids=["reversed", "read-only", "big-endian", "unaligned", "odd-stride", "scalar"],
)
def test_arrays_that_torch_cannot_share_are_copied(array):
    transfer = to_torch(array)
    assert transfer.value.tolist() == array.tolist()
    assert transfer.bytes_copied == array.nbytes
    assert not np.shares_memory(transfer.value.numpy(), array)
    with pytest.raises(CopyRequiredError):
        to_torch(array, copy=False)


def test_any_dlpack_producer_is_borrowed_unless_that_is_unsafe():
    array = np.arange(3)
    to_torch(OnlyDLPack(array), copy=False).value[0] = 7
    assert to_torch(OnlyDLPack(array[::-1])).value.tolist() == [2, 1, 7]
    array.flags.writeable = False
    to_torch(OnlyDLPack(array)).value[0] = 8
    assert array.tolist() == [7, 1, 2]


def test_an_array_without_dlpack_comes_through_the_host():
    transfer = to_torch(OnlyHost())
    assert (transfer.value.tolist(), transfer.route) == ([0, 1, 2], Route.HOST)


def test_a_change_of_device_is_a_copy():
    tensor = torch.ones(3)
    assert move(tensor, "cpu").value is tensor
    for transfer in move(tensor, "meta"), to_torch(tensor.numpy(), device="meta"):
        assert (transfer.value.is_meta, transfer.route, transfer.bytes_copied) == (True, Route.HOST, 12)
    with pytest.raises(CopyRequiredError, match="not meta"):
        to_torch(np.ones(3), device="meta", copy=False)


def test_memory_lives_as_long_as_the_array_and_no_longer():
    owner = np.ones(4)
    alive = weakref.ref(owner)
    array = to_array(to_torch(owner).value, NUMPY).value
    del owner
    gc.collect()
    assert alive() is not None
    del array
    assert alive() is None


def test_a_borrowed_tensor_stays_resizable():
    tensor = torch.ones(4)
    to_array(tensor, NUMPY)
    assert tensor.untyped_storage().resizable()


def test_freed_storage_is_an_error():
    tensor = torch.ones(64)
    view = tensor[16::2]
    tensor.untyped_storage().resize_(0)
    for freed in tensor, view:
        with pytest.raises(ValueError, match="freed or shrunk"):
            to_array(freed, NUMPY)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: to_array([1.0], NUMPY), TypeError, "not list"),
        (lambda: to_array(torch.eye(2).to_sparse(), NUMPY), TypeError, "sparse"),
        (lambda: to_array(torch.ones(2, device="meta"), NUMPY), ValueError, "no values"),
        (lambda: to_array(torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)), NUMPY), TypeError, "Fake"),
        (lambda: to_array(torch.ones(2), Target(from_dlpack=id, devices=["cuda"])), ValueError, "only from cuda"),
        (lambda: to_torch([1.0]), TypeError, "not an array"),
        (lambda: to_torch(np.array(["a"])), TypeError, "no dtype"),
        (lambda: Target(), ValueError, "way in"),
        (lambda: replace(NUMPY, alignment=0), ValueError, "alignment"),
        (lambda: replace(NUMPY, strides="some"), ValueError, "strides"),
        (lambda: dense_order((2, 3), (1,)), ValueError, "same length"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
