"""The trip to the CPU and back, from a device that can do nothing but copy."""

import random

import pytest
import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized, auto_functionalized_v2
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from xla_fallback import Dispatcher, FallbackError

aten = torch.ops.aten
DEVICE = torch.device("ve:0")  # A device type that torch names, and has no kernels for.


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, held, device=DEVICE):
        tensor = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=device)
        tensor.held = held.clone()
        return tensor

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.copy_, torch.Tensor.resize_):
            return function(args[0].held, *args[1:])
        if function is torch.Tensor.cpu:
            return args[0].held.clone()
        if function in (torch.Tensor.shape.__get__, torch.Tensor.numel):
            return function(args[0].held)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(f"{op} ran on the device")


class Upload(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and args[1:] == (DEVICE,):
            return Remote(args[0])
        return function(*args, **(kwargs or {}))


@torch.library.custom_op("fallback_round_trip_test::scale", mutates_args=["x"])
def scale(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    x.mul_(factor)
    return x.sum()


@torch.library.custom_op("fallback_round_trip_test::ordered", mutates_args=[])
def ordered(x: torch.Tensor) -> torch.Tensor:
    return -x


SCALE = torch.ops.fallback_round_trip_test.scale.default
ORDERED = torch.ops.fallback_round_trip_test.ordered.default
_register_effectful_op(ORDERED, _EffectType.ORDERED)


def run(op, *args, **kwargs):
    with Upload():
        return Dispatcher().run(op, *args, **kwargs)


def assert_like_eager(op, *args, **kwargs):
    """Results, their devices, which of them are arguments, and the arguments afterwards."""
    twins = {id(leaf): Remote(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
    remote_args, remote_kwargs = tree_map_only(torch.Tensor, lambda t: twins[id(t)], (args, kwargs))
    actual, expected = run(op, *remote_args, **remote_kwargs), op(*args, **kwargs)
    assert type(actual) is type(expected) or type(actual) is Remote
    pairs = zip(tree_leaves((actual, remote_args, remote_kwargs)), tree_leaves((expected, args, kwargs)), strict=True)
    for got, wanted in pairs:
        if isinstance(wanted, torch.Tensor):
            assert got is twins.get(id(wanted), got)
            torch.testing.assert_close(got.held, wanted, rtol=0, atol=0, equal_nan=True)
        else:
            assert got == wanted


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def batch_norm_arguments(training):
    return values(4, 3), None, None, torch.zeros(3), torch.ones(3), training, 0.1, 1e-5


CASES = {
    "list": lambda: (aten.cat.default, [values(2), values(3)]),
    "optional": lambda: (aten.clamp.Tensor, values(4), None, torch.zeros(4)),
    "list of optionals": lambda: (aten.index.Tensor, values(2, 3), [None, torch.tensor([2, 0])]),
    "several results": lambda: (aten.sort.default, values(5)),
    "list of results": lambda: (aten._foreach_neg.default, [values(2), values(3)]),
    "number": lambda: (aten._local_scalar_dense.default, values(1)),
    "data-dependent shape": lambda: (aten.nonzero.default, values(6) > 0),
    "like": lambda: (aten.ones_like.default, values(2)),
    "in place": lambda: (aten.mul_.Tensor, values(3), 2),
    "list in place": lambda: (aten._foreach_add_.Scalar, [values(2), values(3)], 1),
    "twice": lambda: (aten._foreach_add_.Scalar, [values(2)] * 2, 1),
    "running statistics": lambda: (aten.native_batch_norm.default, *batch_norm_arguments(True)),
    "frozen statistics": lambda: (aten.native_batch_norm.default, *batch_norm_arguments(False)),
    "custom": lambda: (SCALE, values(3), values(1)),
    "packet": lambda: (aten.add_, values(3), values(1)),
    "named tuple": lambda: (torch.sort, values(5)),
    "callable that writes": lambda: (lambda x, y: x.add_(y["y"]).sum(), values(3), {"y": values(1)}),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("case", CASES)
def test_like_eager(case, mode):
    with mode():
        assert_like_eager(*CASES[case]())


@pytest.mark.parametrize("size", [0, 3])
def test_out_is_written_and_resized(size):
    assert_like_eager(aten.sin.out, values(3), out=torch.empty(size))
    assert_like_eager(torch.sin, values(3), out=torch.empty(size))
    assert_like_eager(aten.sort.values, values(3), values=torch.empty(size), indices=torch.empty(size).long())


def test_random_calls_with_repeated_arguments():
    rng = random.Random(0)
    tensors = list(values(3, 4).unbind())
    for _ in range(60):
        x, y, z = (rng.choice(tensors) for _ in range(3))
        assert_like_eager(rng.choice([aten.addcmul.default, aten.addcmul_.default]), x, y, z, value=0.01)
        assert_like_eager(aten.maximum.out, x, y, out=z)


def test_wrapped_operators_move_too():
    assert_like_eager(auto_functionalized, SCALE, x=values(3), factor=values(1))
    assert_like_eager(auto_functionalized_v2, SCALE, _x_base_index=0, _all_bases=[values(3)], factor=values(1))
    token, result = run(with_effects, torch.empty(0), ORDERED, Remote(torch.ones(1)))
    assert token.is_cpu
    assert result.held.tolist() == [-1]


@pytest.mark.parametrize("device", [DEVICE, "ve:0"])
def test_a_device_argument_wins(device):
    assert run(aten.ones.default, [2], device=device).held.tolist() == [1, 1]
    assert run(aten.ones_like.default, torch.zeros(2), device=device).held.tolist() == [1, 1]
    assert run(aten.ones_like.default, Remote(torch.zeros(2)), device="cpu").is_cpu


def test_cpu_tensors_stay_where_eager_leaves_them():
    remote, local = Remote(torch.ones(2)), torch.zeros(2)
    assert run(aten.add.Tensor, torch.tensor(2.0), remote).held.tolist() == [3, 3]
    assert run(aten.copy.default, local, remote).is_cpu
    assert run(aten.copy_.default, local, remote) is local
    assert local.tolist() == [1, 1]
    data, batch_sizes = run(aten._pack_padded_sequence.default, Remote(values(2, 1)), torch.tensor([2]), False)
    assert (data.device, batch_sizes.is_cpu) == (DEVICE, True)


def test_a_cpu_generator_is_used_and_advanced():
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    for _ in range(2):
        drawn = run(aten.normal_.default, Remote(torch.empty(3)), generator=ours)
        assert torch.equal(drawn.held, torch.empty(3).normal_(generator=theirs))


def test_a_failed_operator_leaves_its_arguments_alone():
    x = Remote(torch.zeros(2))
    with pytest.raises(IndexError):
        run(aten.index_fill_.int_Scalar, x, 0, torch.tensor([0, 9]), 1)
    assert x.held.tolist() == [0, 0]


def test_views_are_left_to_the_device_or_refused():
    with pytest.raises(NotImplementedError, match="ran on the device"):
        run(aten.t.default, Remote(values(2, 3)))
    with pytest.raises(FallbackError, match="view"):
        run(lambda x: x[0], Remote(values(2, 3)))


def test_two_devices_are_named():
    with pytest.raises(FallbackError, match="ve:0 and ve:1"):
        run(aten.add.Tensor, Remote(values(2)), Remote(values(2), "ve:1"))
