"""Each tuned method is chosen where it should be, and agrees with the plain lowering on zeros, ties and NaN."""

import dataclasses
import logging
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import xla_backend
from helpers import strictly
from numeric_programs import fill
from xla_backend.execution.stage import _stages
from xla_backend.lowering.miscompiles import LIBRARY_REDUCTIONS
from xla_backend.lowering.target import Target

BF16 = torch.bfloat16


def convolution(**settings):
    return lambda x, w: getattr(F, f"conv{x.ndim - 2}d")(x, w, **settings)


def attention(x, w):
    return F.scaled_dot_product_attention(x, w, x)


def decoding(x, cache):
    written = cache.index_copy(2, (x.nan_to_num(0, 0, 0).sum() * 0).long()[None] + 3, x)
    return F.scaled_dot_product_attention(x, written, written)


def along_edges(x, weights):
    sources, targets = torch.arange(len(weights)) * 7 % len(x) - 3, torch.arange(len(weights)) % (len(x) - 1)
    spread = targets[:, None].expand(-1, x.shape[1])
    x = x.index_add(0, targets, x[sources] * weights)
    x = torch.zeros_like(x).scatter_add(0, spread, x[0] * x.index_select(0, sources + 3))
    return x.index_put((sources,), x.gather(0, spread), accumulate=True)


@dataclasses.dataclass
class Case:
    methods: list
    function: object
    shapes: tuple
    dtype: torch.dtype = torch.float32

    @property
    def trains(self):
        return any("gradient" in method or "split" in method for method in self.methods)


CASES = [
    Case(["Winograd"], convolution(padding=1), ((2, 64, 24, 24), (64, 64, 3, 3))),
    Case(["block-diagonal groups"], convolution(groups=16), ((2, 64, 6, 6), (64, 4, 3, 3))),
    Case(["folded positions"], convolution(padding=1), ((2, 3, 40, 40), (8, 3, 3, 3))),
    Case(["im2col by shifts"], convolution(padding=1), ((2, 5, 3, 4), (96, 5, 3, 3))),
    Case(["im2col of a line"], convolution(padding=25), ((1, 40, 30), (40, 40, 51))),
    Case(["im2col by taps"], convolution(), ((2, 16, 12, 12), (64, 16, 3, 3)), BF16),
    Case(
        ["im2col", "input gradient by col2im", "weight gradient by im2col"],
        convolution(stride=2),
        ((2, 8, 5, 5), (32, 8, 3, 3)),
    ),
    Case(["depthwise", "depthwise weight gradient by rows"], convolution(groups=8), ((2, 8, 9, 9), (8, 1, 3, 3))),
    Case(
        ["dense", "XLA's CPU convolution", "input gradient by phases", "weight gradient by taps"],
        convolution(stride=2),
        ((2, 20, 11, 11), (6, 20, 3, 3)),
    ),
    Case(
        ["in two dimensions", "input gradient by transposing", "weight gradient by transposing"],
        convolution(stride=2, dilation=2),
        ((2, 4, 7, 7, 7), (3, 4, 2, 2, 2)),
    ),
    Case(["matrix-vector product"], F.linear, ((1, 192), (180, 192))),
    Case(["half-precision slabs"], F.linear, ((1, 192), (192, 192)), BF16),
    Case(["doubled row"], torch.matmul, ((1, 48), (48, 40)), BF16),
    Case(["weight on the left"], F.linear, ((8, 256), (256, 256))),
    Case(["split-k product"], F.linear, ((2048, 24), (12, 24))),
    Case(["attention in blocks", "attention's gradient in blocks"], attention, ((1, 2, 512, 8),) * 2),
    Case(["messages in tiles"], along_edges, ((2000, 64), (4101, 1))),
    Case(["fused softmax"], attention, ((1, 2, 40, 8),) * 2),
    Case(["decoding from a cache"], decoding, ((1, 2, 1, 8), (1, 2, 300, 8))),
]
# The plain forms themselves, and cuDNN's, which `test_cuda_lowering.py` covers.
NOT_TUNED_FOR_THE_CPU = {
    *("scatter", "linear", "XLA's convolution", "dot", "plain product"),
    *("cuDNN's attention", "cuDNN's gradient"),
}
# `test_freezing.py` and `test_quantised.py` have these.
FOR_PREPARED_WEIGHTS = {
    "prepared Winograd",
    "im2col with prepared filters",
    "product of bytes",
    "slabs of bytes",
    "bytes widened in tiles",
}


def test_every_method_has_a_case():
    source = "".join(file.read_text() for file in Path(xla_backend.__file__).parent.glob("lowering/*/*.py"))
    declared = set(re.findall(r'Method\(\s*"([^"]+)"', source))
    assert declared - NOT_TUNED_FOR_THE_CPU - FOR_PREPARED_WEIGHTS == {
        method for case in CASES for method in case.methods
    }


def observe(case):
    torch.compiler.reset()
    compiled, seen = strictly(case.function), {}
    fillings = [(first, "normal") for first in ("normal", "holes", "flat rows", "not finite")] + [("integers",) * 2]
    for pair in fillings:
        generator = torch.Generator().manual_seed(0)
        operands = [fill(*each, case.dtype, generator) for each in zip(pair, case.shapes, strict=True)]
        result = compiled(*(operand.requires_grad_(case.trains) for operand in operands))
        gradients = torch.autograd.grad(result, operands, torch.ones_like(result)) if case.trains else ()
        seen[pair[0]] = [tensor.detach().float() for tensor in (result, *gradients)]
    return seen


@pytest.mark.parametrize("processor", ["AVX512"], indirect=True)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.methods[0])
def test_a_tuned_method_agrees_with_the_plain_lowering(case, processor, caplog, monkeypatch):
    if case.methods == ["fused softmax"] and LIBRARY_REDUCTIONS.affects(Target()):
        pytest.skip("this XLA's kernel is turned off")
    monkeypatch.setenv("XLA_BACKEND_CACHE_DIR", "")
    with caplog.at_level(logging.DEBUG, "xla_backend.lowering.methods"):
        tuned = observe(case)
        assert set(case.methods) <= set(caplog.messages)
    monkeypatch.setattr(Target, "on_cpu", False)
    assert_agree(case, tuned, observe(case))


def assert_agree(case, tuned, plain):
    is_linear = case.function not in (attention, decoding)
    for filling in plain:
        for actual, expected in zip(tuned[filling], plain[filling], strict=True):
            scale = float(expected.nan_to_num(0, 0, 0).abs().max())
            error = 0 if is_linear and filling == "integers" else scale * max(2e-5, torch.finfo(case.dtype).eps)
            torch.testing.assert_close(actual, expected, rtol=0, atol=error, equal_nan=True)
        if is_linear and filling == "holes":
            assert not tuned[filling][0][plain[filling][0] == 0].any()


@pytest.mark.parametrize("weight", ["normal", "ones"])
def test_winograd_keeps_holes_signs_and_the_ties_of_a_flat_area(weight):
    def decisions(x, w):
        y = F.conv2d(x * x, w, padding=1)
        return y == 0, y.sqrt().isnan().any(), y[..., 2:8, 2:8] == y[..., 2:3, 2:3]

    generator, compiled = torch.Generator().manual_seed(0), strictly(decisions)
    w = fill(weight, (64, 64, 3, 3), torch.float32, generator)
    holed = fill("holes", (2, 64, 32, 32), torch.float32, generator)
    for x in (holed, holed[..., :1, :1].expand_as(holed).contiguous()):
        torch.testing.assert_close(compiled(x, w), decisions(x, w))


def mlp(x, w):
    return F.linear(F.linear(x, w).relu(), w.T)


@pytest.mark.parametrize("processor", ["AVX2"], indirect=True)
@pytest.mark.parametrize(
    ("case", "is_eigen"),
    [
        (Case([], mlp, ((21, 300), (280, 300))), True),
        (Case([], mlp, ((272, 256), (40, 256))), True),
        (Case([], mlp, ((4, 300), (280, 300))), False),
        (Case([], mlp, ((32, 64), (64, 64)), BF16), False),
        (Case([], convolution(), ((2, 64, 12, 12), (64, 64, 3, 3))), False),
    ],
)
def test_eigen_multiplies_where_the_forms_suit_it(case, is_eigen, processor, monkeypatch):
    if LIBRARY_REDUCTIONS.affects(Target()):
        pytest.skip("this XLA stays with YNNPACK")
    xla_backend.clear_caches()
    chosen = observe(case)
    (entry,) = (entry for stage in _stages for entry in stage.executables.cache._entries.values())
    assert (" dot(" in entry.value.loaded.hlo_modules()[0].to_string().partition("ENTRY")[2]) == is_eigen
    monkeypatch.setattr(Target, "on_cpu", False)
    assert_agree(case, chosen, observe(case))
