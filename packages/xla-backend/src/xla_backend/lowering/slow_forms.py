"""The operators for which XLA's CPU compiler has no good form, as `python -m benchmarks.operators` finds them."""

import math
from collections.abc import Callable

import torch
from torch import fx

from xla_backend._compat._torch import likely_sizes
from xla_backend.graph.nodes import arguments, packet_of, packets_named, tensors_at, tensors_in, value_of
from xla_backend.lowering import tuning
from xla_backend.lowering.registry import user_rules

_Applies = Callable[[fx.Node, torch.Tensor], object]


def _lines(node: fx.Node, x: torch.Tensor) -> tuple[int, int]:
    """How many elements lie before and after the node's dimension."""
    sizes, dim = likely_sizes(x), arguments(node)["dim"] % x.ndim
    return math.prod(sizes[:dim]), math.prod(sizes[dim + 1 :])


def _is_narrow(node: fx.Node, x: torch.Tensor) -> bool:
    return _lines(node, x)[1] < tuning.VECTOR_LANES


def _has_float_result(node: fx.Node, _x: torch.Tensor) -> bool:
    return tensors_in(node)[0].is_floating_point()


def _is_large(x: torch.Tensor) -> bool:
    """For a form that is only a few times as slow."""
    return math.prod(likely_sizes(x)) >= tuning.MIN_SLIGHTLY_SLOW_SIZE


def _has_many_narrow_lines(node: fx.Node, x: torch.Tensor) -> bool:
    before, after = _lines(node, x)
    return _is_large(x) and before > 1 and after < tuning.MIN_LOOPED_SCAN_WIDTH


def _has_many_separate_indices(node: fx.Node, _x: torch.Tensor) -> bool:
    index = value_of(arguments(node)["index"])
    return _is_large(index) and not any(isinstance(stride, int) and not stride for stride in index.stride())


_SLOW_FORMS: list[tuple[str, _Applies, str]] = [
    ("kthvalue median nanmedian", lambda *_: True, "XLA would sort what eager only selects from"),
    ("sort", lambda node, x: x.dtype == torch.int64 and _lines(node, x) == (1, 1), "XLA has no radix sort"),
    ("logcumsumexp _logcumsumexp", lambda *_: True, "XLA would take many passes for eager's one"),
    ("cummax cummin", _is_narrow, "XLA's loop is slow unless it fills a vector at each step"),
    ("index_add", lambda node, x: _lines(node, x)[0] > 1 and _is_narrow(node, x), "XLA would scatter by columns"),
    ("cumsum cumprod", _has_many_narrow_lines, "XLA would transpose it there and back"),
    ("scatter_add", _has_many_separate_indices, "XLA would scatter on one thread"),
    ("floor_divide fmod remainder tan", _has_float_result, "XLA would compute it one element at a time"),
    ("digamma igamma igammac special_zeta", lambda *_: True, "XLA would take every element through the longest series"),
]
_BY_OPERATOR = {packet: (applies, reason) for names, applies, reason in _SLOW_FORMS for packet in packets_named(names)}


def slowness(node: fx.Node) -> str | None:
    if packet_of(node) not in _BY_OPERATOR or node.target in user_rules:
        return None
    (applies, reason), x = _BY_OPERATOR[packet_of(node)], tensors_at(node)[0]
    is_slow = math.prod(likely_sizes(x)) >= tuning.MIN_EAGER_SIZE and applies(node, x)
    return f"at this size it is faster in eager: {reason}" if is_slow else None
