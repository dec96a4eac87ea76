"""Frozen weights are prepared once, shared, and never stale where torch can see a change."""

import gc
import logging
import random
import weakref

import pytest
import torch
import xla_backend
from helpers import LONG_SUMS, strictly
from numeric_programs import fill
from torch import nn
from xla_backend.compiler import frozen


@pytest.fixture(autouse=True)
def inference():
    xla_backend.clear_caches()
    with torch.no_grad():
        yield


def freeze(model, **arguments):
    return strictly(lambda *args: model(*args), options={"freezing": True, **arguments.pop("options", {})}, **arguments)


def prepared():
    return [tensor for each in frozen._prepared for entry in each.entries.values() for tensor in entry.tensors]


def fitted(*layers):
    model = nn.Sequential(*layers).eval()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            for tensor in filter(torch.is_tensor, (layer.weight, layer.bias, layer.running_mean)):
                tensor.normal_()
            layer.running_var.uniform_(0.5, 2)
    return model


class Projections(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=bias) for bias in (True, True, False, False, True))
        self.steps = nn.Buffer(torch.zeros(width))

    def forward(self, x):
        q, k, v, gate, late = (layer(x) for layer in self.layers)
        mask = torch.ones(x.shape[1], x.shape[1], device=x.device).tril()
        return (q @ k.mT * mask) @ v * gate + late + self.steps.add_(1)


def test_a_convolutional_network_and_projections(device):
    for model, shape in [
        (
            fitted(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(72, 5), nn.BatchNorm1d(5)),
            (12, 3, 5, 5),
        ),
        (Projections(), (2, 6, 16)),
    ]:
        inputs = [torch.randn(shape) for _ in range(2)]
        expected = [model(x) for x in inputs]
        getattr(model, "steps", torch.zeros(())).zero_()
        compiled = freeze(model.to(device))
        torch.testing.assert_close([compiled(x.to(device)).cpu() for x in inputs], expected, **LONG_SUMS)
        assert prepared()


def test_norms_are_folded_and_projections_joined():
    model = nn.Sequential(fitted(nn.Conv1d(4, 6, 1), nn.BatchNorm1d(6)), Projections())
    (step,) = xla_backend.explain(freeze(model), torch.randn(2, 4, 16)).partitions
    assert step.ops["aten.addmm.default"] == step.ops["aten.mm.default"] == 1
    assert not [op for op in step.ops if "norm" in op or "tril" in op]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}),
        lambda model: model[0].weight.mul_(2),
        lambda model: model[0].weight[1].zero_(),
        lambda model: model[1].running_mean.add_(1),
        lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight + 1)),
        lambda model: setattr(model[0].weight, "data", model[0].weight + 1),
        lambda model: torch.compile(lambda: model[0].weight.add_(1), backend="xla", mode="reduce-overhead")(),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}],
    ids=["guarded", "unguarded"],
)
def test_a_change_that_torch_sees_prepares_again(change, options):
    model, x = fitted(nn.Linear(128, 128), nn.BatchNorm1d(128)), torch.randn(4, 128)
    compiled = freeze(model, options=options)
    compiled(x)
    (first, *_), count = prepared(), len(prepared())
    compiled(x)
    assert prepared()[0] is first
    change(model)
    torch.testing.assert_close(compiled(x), model(x), **LONG_SUMS)
    gc.collect()
    assert len(prepared()) == count


def test_weights_that_are_made_in_inference_mode_are_never_stale():
    with torch.inference_mode():
        model, x = fitted(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(4, 8)
        compiled = freeze(model)
        compiled(x)
        model[0].weight.mul_(2)
        torch.testing.assert_close(compiled(x), model(x))


def test_equal_layers_share_an_executable_and_each_has_its_own_weights():
    compiled, x = strictly(lambda layer, x: layer(x), options={"freezing": True}), torch.randn(4, 8)
    layers = [fitted(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(3)]
    for at in [0, 1, 2, 0]:
        torch.testing.assert_close(compiled(layers[at], x), layers[at](x))
    assert xla_backend.stats().compiles == 1
    watched = list(map(weakref.ref, prepared()))
    del layers[1]
    gc.collect()
    assert sum(watch() is None for watch in watched) == len(watched) // 3


def test_buckets_and_the_disk_cache_hold_no_weights(tmp_path):
    for _ in range(2):
        torch.compiler.reset()
        xla_backend.clear_caches()
        model = fitted(nn.Linear(8, 8), nn.BatchNorm1d(8))
        compiled = freeze(model, dynamic=True, options={"cache_dir": tmp_path})
        for rows in range(2, 9):
            x = torch.randn(rows + 10, 8)
            torch.testing.assert_close(compiled(x), model(x))
        assert sum(len(each.entries) for each in frozen._prepared) <= 1
    assert xla_backend.stats().compiles == xla_backend.stats().disk_hits


def test_a_result_that_depends_on_weights_alone_is_the_callers_own():
    layer = nn.Linear(4, 4)
    compiled = freeze(lambda x: (x + layer.bias.exp(), layer.weight.exp().T))
    compiled(torch.ones(4))[1].zero_()
    torch.testing.assert_close(compiled(torch.ones(4))[1], layer.weight.exp().T)


def test_training_is_not_frozen():
    model, x = fitted(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(4, 8)
    with torch.enable_grad():
        grads = [torch.autograd.grad(run(x).sin().sum(), list(model.parameters())) for run in (freeze(model), model)]
    torch.testing.assert_close(*grads)
    assert not prepared()


@pytest.mark.parametrize(
    ("method", "layer", "shape"),
    [
        ("prepared Winograd", lambda: nn.Conv2d(64, 80, 3, padding=1, bias=False), (1, 64, 18, 17)),
        ("im2col with prepared filters", lambda: nn.Conv2d(8, 64, 3, 2, 1, bias=False), (2, 8, 7, 8)),
        ("im2col with prepared filters", lambda: nn.Conv2d(8, 16, 1, 2, bias=False), (2, 8, 12, 12)),
        ("depthwise", lambda: nn.Conv2d(8, 16, 3, groups=8, bias=False), (2, 8, 12, 12)),
    ],
)
def test_prepared_filters_keep_zeros_whole_numbers_and_nan(method, layer, shape, caplog):
    layer, generator = layer(), torch.Generator().manual_seed(0)
    compiled = freeze(layer)
    with caplog.at_level(logging.DEBUG, "xla_backend.lowering.methods"):
        for filling in ("normal", "holes", "flat rows", "not finite", "integers"):
            x = fill(filling, shape, torch.float32, generator)
            if filling == "integers":
                layer.weight.copy_(fill(filling, layer.weight.shape, torch.float32, generator))
            actual, expected, error = compiled(x), layer(x), 0 if filling == "integers" else 1e-4
            torch.testing.assert_close(actual, expected, rtol=0, atol=error, equal_nan=True)
            assert not actual[expected == 0].any()
    assert method in caplog.messages


@pytest.mark.parametrize("seed", range(6))
def test_random_networks(seed):
    chance, layers, width = random.Random(seed), [], 6
    rank = chance.choice([1, 2, 2, 3])
    for _ in range(4):
        groups = chance.choice([1, 1, 2, width])
        outputs, size = groups * chance.choice([2, 4, 12]), chance.choice([1, 3])
        settings = {"stride": chance.choice([1, 2]), "padding": 1, "groups": groups, "bias": chance.random() < 0.5}
        layers.append(getattr(nn, f"Conv{rank}d")(width, outputs, size, **settings))
        norm = getattr(nn, f"BatchNorm{rank}d")(outputs, affine=chance.random() < 0.7)
        layers += chance.choice([[norm], [norm, nn.ReLU()], [nn.ReLU(), norm]])
        width = outputs
    model = fitted(*layers).to(chance.choice([torch.float32, torch.float32, torch.float64]))
    model = model.to(memory_format=torch.channels_last) if rank == 2 and seed % 2 else model
    x = torch.randn(2, 6, *[9] * rank, dtype=model[0].weight.dtype)
    torch.testing.assert_close(freeze(model)(x), model(x), check_stride=True, **LONG_SUMS)
