"""Keys, fingerprints and buckets."""

import subprocess
import sys
import weakref
from dataclasses import dataclass, replace

import pytest
from xla_shapecache import Buckets, ShapeKey, fingerprint


@dataclass
class Array:
    shape: tuple = (2, 3)
    dtype: str = "float32"
    layout: str = "dense"
    strides: tuple = (3, 1)
    device: str = "cpu"


@pytest.mark.parametrize(
    ("aspect", "value"), {"shape": (4, 3), "dtype": "int8", "layout": "coo", "strides": (1, 2), "device": "gpu"}.items()
)
def test_every_aspect_of_an_array_matters_and_is_named(aspect, value):
    old, new = ShapeKey.of(x=Array()), ShapeKey.of(x=replace(Array(), **{aspect: value}))
    assert old != new
    assert new.differences(old) == [f"x: {aspect} {getattr(Array(), aspect)} -> {value}"]


def test_equal_calls_give_equal_keys():
    assert len({ShapeKey.of(Array(), float("nan"), a=1, b=2), ShapeKey.of(Array(), float("nan"), b=2, a=1)}) == 1


def test_different_values_give_different_keys_and_a_difference():
    values = [1, 1.0, True, "1", 0.0, -0.0, None, (1,), (1.0,), [1], [1, 1], [[1], 1], {"a": 1}, {"b": 1}, Array()]
    keys = [ShapeKey.of(value) for value in values]
    assert len(set(keys)) == len(values)
    assert all(key.differences(other) for key in keys for other in keys if key is not other)


def test_differences_name_nested_and_missing_arguments():
    old, new = ShapeKey.of({"ids": [Array()]}, cls=1), ShapeKey.of({"ids": [Array(shape=(5, 3))]}, n=2)
    expected = ["cls: no longer passed", "args[0]['ids'][0]: shape (2, 3) -> (5, 3)", "n: newly passed"]
    assert new.differences(old) == expected


def test_a_key_holds_no_array():
    array = Array()
    reference, key = weakref.ref(array), ShapeKey.of([array], x={"y": array})
    del array
    assert reference() is None
    assert key == ShapeKey.of([Array()], x={"y": Array()})


def test_an_unhashable_argument_is_named():
    with pytest.raises(TypeError, match="Cannot key on mask: a set"):
        ShapeKey.of(mask={1})


def test_numpy_arrays_and_scalars():
    np = pytest.importorskip("numpy")
    assert ShapeKey.of(np.zeros((2, 2))) == ShapeKey.of(np.ones((2, 2))) != ShapeKey.of(np.ones((2, 2)).T)
    assert len({ShapeKey.of(value) for value in (np.int64(1), np.int64(2), np.True_, np.False_)}) == 4


@pytest.mark.filterwarnings("ignore:Sparse")
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 2)
    assert ShapeKey.of(x) == ShapeKey.of(x + 1)
    variants = [x, x.t(), x.double(), x.to("meta"), x.to_sparse(), x.to_sparse_csr()]
    assert len({ShapeKey.of(variant) for variant in variants}) == len(variants)


def test_fingerprints_depend_on_names_and_values_only():
    assert fingerprint(a="x", b=b"y") == fingerprint(b=b"y", a="x")
    cases = [{}, {"a": ""}, {"a": "xy"}, {"b": "xy"}, {"a": b"xy"}, {"a": "x", "b": "y"}, {"a": "xy", "b": ""}]
    assert len({fingerprint(**case) for case in cases}) == len(cases)
    with pytest.raises(TypeError, match="'options' is of type dict"):
        fingerprint(options={})


def test_a_fresh_process_agrees_on_fingerprints_and_imports_no_array_library():
    code = "import sys, xla_shapecache as x; print(x.fingerprint(a='b'), {'torch', 'jax', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [fingerprint(a="b"), "set()"]


def test_default_buckets_are_few_and_waste_under_a_quarter():
    round_up = Buckets().round_up
    assert sorted({round_up(n) for n in range(121)}) == [16, 20, 24, 32, 40, 48, 64, 80, 96, 128]
    for n in [*range(13, 5000), 2**40 + 1]:
        bucket = round_up(n)
        assert 0.75 * bucket < n <= bucket == round_up(bucket)


def test_explicit_buckets():
    assert [Buckets([64, 8, 8]).round_up(n) for n in (0, 8, 9, 64, 65)] == [8, 8, 64, 64, None]
    assert Buckets([]).round_up(1) is None
    with pytest.raises(ValueError, match="at least 1"):
        Buckets([0])
    with pytest.raises(ValueError, match="negative"):
        Buckets().round_up(-1)
