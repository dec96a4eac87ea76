"""Keep a changing Python float dynamic.

torch leaves one dynamic only where it is an operand of plain arithmetic. Anywhere else, as in
`parameter.add_(gradient, alpha=-rate)`, it traces again for each value. These decompositions make such uses plain.
"""

import functools
from typing import Any

import torch

from xla_backend._compat._torch import OpOverload
from xla_backend.runtime import Decompositions

aten = torch.ops.aten

# Narrower types would round between the steps, where eager does not.
_WIDE = (torch.float32, torch.float64)


def _applies(tensor: Any, *numbers: Any) -> bool:
    is_wide = isinstance(tensor, torch.Tensor) and tensor.dtype in _WIDE
    return is_wide and any(isinstance(number, torch.SymFloat) for number in numbers)


def _as_tensor(number: Any, like: torch.Tensor) -> torch.Tensor | None:
    return None if number is None else like.new_ones(()) * number


def _scaled(op: OpOverload, x: Any, other: Any, *, alpha: Any = 1) -> Any:
    if not _applies(other, alpha) or not _applies(x, alpha) or x.dtype != other.dtype:
        return NotImplemented
    return op(x, other * alpha)


def _clamp(x: torch.Tensor, low: Any = None, high: Any = None) -> Any:
    return aten.clamp.Tensor(x, _as_tensor(low, x), _as_tensor(high, x)) if _applies(x, low, high) else NotImplemented


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    return aten.masked_fill.Tensor(x, mask, _as_tensor(value, x)) if _applies(x, value) else NotImplemented


def _full(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    *rest, value = args
    like = rest[0].dtype if isinstance(rest[0], torch.Tensor) else torch.get_default_dtype()
    if not isinstance(value, torch.SymFloat) or (kwargs.get("dtype") or like) not in _WIDE:
        return NotImplemented
    return op(*rest, 1.0, **kwargs) * value


_DECOMPOSITIONS: Decompositions = {
    **{op: functools.partial(_scaled, op) for op in (aten.add.Tensor, aten.sub.Tensor)},
    **{op: functools.partial(_full, op) for op in (aten.full.default, aten.full_like.default, aten.new_full.default)},
    aten.clamp.default: _clamp,
    aten.masked_fill.Scalar: _masked_fill,
}


def keeping_floats_dynamic(table: Decompositions) -> Decompositions:
    """`table` with these decompositions added, for the operators that it leaves whole."""
    return {**_DECOMPOSITIONS, **table}
