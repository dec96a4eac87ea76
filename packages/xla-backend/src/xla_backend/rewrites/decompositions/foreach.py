"""`_foreach` operators as one operator for each tensor: a compiler needs no help to batch them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from xla_backend._compat._torch import OpOverload, functional_overloads

aten = torch.ops.aten

_SAME_NAME = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor "
    "frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan "
    "tanh trunc zero"
)


def foreach_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    singles = {name: getattr(aten, name) for name in _SAME_NAME.split()}
    singles.update(maximum=aten.clamp_min, minimum=aten.clamp_max, norm=aten.linalg_vector_norm)
    packets = {name: getattr(aten, f"_foreach_{name}") for name in singles if hasattr(aten, f"_foreach_{name}")}
    return {
        overload: functools.partial(_for_each, singles[name])
        for name, packet in packets.items()
        for overload in functional_overloads(packet)
    }


def _for_each(single: Any, *args: Any, **kwargs: Any) -> Any:
    count = len(next(argument for argument in args if isinstance(argument, list | tuple)))
    if single in (aten.addcdiv, aten.addcmul) and len(args) > 3 and isinstance(args[3], torch.Tensor):
        args = (*args[:3], args[3].unbind())
    rows = ([arg[index] if isinstance(arg, list | tuple) else arg for arg in args] for index in range(count))
    return [_call(single, row, kwargs) for row in rows]


def _call(single: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if single in (aten.addcdiv, aten.addcmul) and len(args) > 3:
        base, first, second, scale = args
        return base + scale * (first * second if single is aten.addcmul else first / second)
    if single is aten.linalg_vector_norm and len(args) > 2:
        return single(*args[:2], dtype=args[2])
    return single(*args, **kwargs)
