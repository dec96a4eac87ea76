"""Calls of each operator, drawn from torch's database."""

import copy
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, ReductionOpInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .outcomes import Sweep

# The database reseeds around each random operator, which Dynamo cannot trace.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPERATORS: dict[str, OpInfo] = {op.full_name: op for op in database.op_db}

_ORDERING = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "max", "min", "aminmax", "cummax", "cummin")
_ACCUMULATING = ("cumsum", "cumprod", "logcumsumexp", "logsumexp", "softmax", "log_softmax")
_TO_INTEGERS = ("byte", "char", "short", "int", "long")
# At the limits of an integer type, eager's own arithmetic overflows in these, and `lcm` kills the process.
_OVERFLOW_IN_EAGER = ("gcd", "lcm", "special.zeta", "masked.logsumexp")
# Eager's kernel reads its last dimension as if it were contiguous.
_IGNORES_STRIDES = "_scaled_dot_product_flash_attention_for_cpu"
_SHARE_COLUMN_MAJOR = 1 / 3
_MOST_SAMPLES_DRAWN = 300


@dataclass(frozen=True)
class Case:
    op: OpInfo
    dtype: torch.dtype
    sample: SampleInput
    is_column_major: bool

    def arguments(self, device: str, convert: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> Any:
        """Private copies of the positional and keyword arguments, which keep their strides where the device can."""

        def private(tensor: torch.Tensor) -> torch.Tensor:
            moved = copy.deepcopy(tensor.detach()) if tensor.layout == torch.strided else tensor.detach().clone()
            if self.is_column_major and moved.layout == torch.strided and moved.is_contiguous():
                backwards = tuple(reversed(range(moved.ndim)))
                moved = moved.permute(backwards).contiguous().permute(backwards).detach()
            if device == "xla":
                moved = moved.to(device)
            return convert(moved).requires_grad_(tensor.requires_grad)

        indexed = "xla:0" if device == "xla" else device  # To fake tensors, "xla" is another device.
        kwargs = {name: indexed if name == "device" else value for name, value in self.sample.kwargs.items()}
        given = ((self.sample.input, *self.sample.args), kwargs)
        return tree_map(lambda x: private(x) if isinstance(x, torch.Tensor) else x, given, is_leaf=_is_size)

    def __str__(self) -> str:
        given = (self.sample.input, *self.sample.args, self.sample.kwargs)
        described = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", given)
        return f"{self.dtype}{' column-major' * self.is_column_major} {described}".replace("torch.", "").replace(
            "'", ""
        )


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


def tensors_of(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def has_ties(x: torch.Tensor) -> bool:
    return x.detach().double().nan_to_num().unique().numel() < x.numel()


def reference_device(sweep: Sweep) -> str:
    return "cpu" if sweep.device == "xla" else sweep.device


def dtypes_of(op: OpInfo, sweep: Sweep) -> list[torch.dtype]:
    """Those of the sweep's dtypes that it has something to try on."""
    if (sweep.gradients and not op.supports_autograd) or (sweep.special and not _takes_special_values(op)):
        return []
    supported = op.supported_backward_dtypes if sweep.gradients else op.supported_dtypes
    return [dtype for name in sweep.dtypes if (dtype := getattr(torch, name)) in supported(reference_device(sweep))]


def cases_of(op: OpInfo, sweep: Sweep) -> Iterator[Case]:
    for dtype in dtypes_of(op, sweep):
        torch.manual_seed(sweep.seed)
        drawn = op.sample_inputs(reference_device(sweep), dtype, requires_grad=sweep.gradients, set_seed=False)
        samples = list(itertools.islice(drawn, _MOST_SAMPLES_DRAWN))
        chance = random.Random(f"{sweep.seed} {op.full_name} {dtype}")
        chance.shuffle(samples)
        # Many samples are empty or 0-d, so the first one chosen is one that is not.
        if substantial := [index for index, sample in enumerate(samples) if _is_substantial(sample)]:
            samples.insert(0, samples.pop(substantial[0]))
        chosen = samples[: sweep.samples]
        for sample in _with_special_values(op, chosen) if sweep.special else chosen:
            if op.name in ("sort", "argsort") and has_ties(sample.input):
                # Only a stable sort has one right answer.
                options = dict(zip(("dim", "descending"), sample.args, strict=False)) | sample.kwargs
                sample = SampleInput(sample.input, kwargs=options | {"stable": True})
            # A tensor loses its strides on the way to an xla device, and eager's copy must be the same.
            is_column_major = chance.random() < _SHARE_COLUMN_MAJOR and sweep.device != "xla"
            is_column_major &= not op.name.endswith(_IGNORES_STRIDES)
            yield Case(op, dtype, sample, is_column_major)


def _is_substantial(sample: SampleInput) -> bool:
    sizes = [tensor.numel() for tensor in tensors_of((sample.input, sample.args))]
    return bool(sizes) and min(sizes) > 0 and max(sizes) > 1


def _takes_special_values(op: OpInfo) -> bool:
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo) or op.name in _ORDERING + _ACCUMULATING


@functools.cache
def _special_values(dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = torch.tensor([0.0, 1.0, -1.0, 0.5, -3.0], dtype=dtype.to_real())
        return torch.complex(parts[:, None], parts).flatten()
    if dtype.is_floating_point:
        sizes = [0.0, 1e-4, 0.5, 1.0, 2.0, 2.5, 3.0, 30.0, 200.0, 1e4, math.inf]
        return torch.tensor([math.nan, *sizes, *(-size for size in sizes)], dtype=dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min, limits.max, 0, 1, 2, 7, -1, -2, -7]).to(dtype)


def _with_special_values(op: OpInfo, samples: list[SampleInput]) -> Iterator[SampleInput]:
    """Elementwise operators get every special value, or pair of them. Others get some among their ordinary ones."""
    for sample in samples:
        x, args = sample.input, sample.args
        values = _special_values(x.dtype).to(x.device)
        is_inexact = x.is_floating_point() or x.is_complex()
        if op.name in _OVERFLOW_IN_EAGER and not is_inexact:
            values = values[values.double().abs() < 100]
        if isinstance(op, BinaryUfuncInfo):
            divides_integers = op.rhs_make_tensor_kwargs.get("exclude_zero") and not is_inexact
            x, args = values[:, None], (values[values > 0] if divides_integers else values, *args[1:])
        elif isinstance(op, UnaryUfuncInfo):
            # Converting NaN or an infinity to an integer is undefined in C++, and differs between processors.
            x = values[values.isfinite()] if op.name in _TO_INTEGERS else values
        else:
            picked = values[torch.randint(len(values), x.shape)]
            x = torch.where(torch.rand(x.shape, device=x.device) < 0.3, picked, x)
        yield SampleInput(x, args=args, kwargs=sample.kwargs)
