"""Elementwise operators. torch_xla promotes types by rules of its own, so operands reach it in one type."""

from typing import Any

import torch
from torch import Tensor

from xla_backend.lazy import _torch_xla
from xla_backend.lazy.rules.context import Context, aten, opmath, ops_named, rule
from xla_backend.nodes import packet_of

_ARITHMETIC = (
    "acos acosh add asin asinh atan atan2 atanh cos cosh erf erfc erfinv exp expm1 gelu log log10 log1p log2 "
    "mul neg reciprocal rsqrt sigmoid sin sinh sqrt sub tan tanh"
)


def _promote(ctx: Context, operand: Any, dtype: torch.dtype) -> Any:
    """A tensor of the type that eager computes `dtype` in. Numbers and 0-d tensors keep their full precision."""
    wide = torch.uint8 if dtype == torch.bool else opmath(dtype)
    if isinstance(operand, Tensor):
        return (operand.to(dtype) if operand.ndim or dtype == torch.bool else operand).to(wide)
    if isinstance(operand, int) and not (wide.is_floating_point or wide.is_complex):
        return ctx.full((), int(operand), torch.int64).to(wide)
    return ctx.full((), operand, wide) if isinstance(operand, int | float | complex) else operand


def _on_tensors(ctx: Context) -> Any:
    """The overload whose operands are all tensors. Left to choose, torch would try to read a 0-d one as a number."""
    packet = packet_of(ctx.node)
    return packet.Tensor if "Tensor" in packet.overloads() else packet.default


@rule(*ops_named(_ARITHMETIC))
def _arithmetic(ctx: Context, *operands: Any, alpha: Any = 1, **options: Any) -> Any:
    promoted = [_promote(ctx, operand, ctx.dtype) for operand in operands]
    if _on_tensors(ctx) in (aten.add.Tensor, aten.sub.Tensor):
        first, second, alpha = (*promoted[:2], operands[2] if len(operands) > 2 else alpha)
        promoted = [first, second if alpha == 1 else second * _promote(ctx, alpha, ctx.dtype)]
    return _on_tensors(ctx)(*promoted, **options)


def maximum(left: Tensor, right: Tensor) -> Tensor:
    """XLA's own drops a NaN in one of its operands."""
    return torch.where((left >= right) | (left != left), left, right)


def minimum(left: Tensor, right: Tensor) -> Tensor:
    return torch.where((left <= right) | (left != left), left, right)


@rule(aten.maximum, aten.minimum)
def _choose(ctx: Context, *operands: Tensor) -> Tensor:
    choose = maximum if ctx.node.target is aten.maximum.default else minimum
    return choose(*(_promote(ctx, operand, ctx.dtype) for operand in operands))


@rule(aten.fmax, aten.fmin)
def _choose_a_number(ctx: Context, *operands: Tensor) -> Tensor:
    left, right = (_promote(ctx, operand, ctx.dtype) for operand in operands)
    prefers_left = left >= right if ctx.node.target is aten.fmax.default else left <= right
    return torch.where(prefers_left | (right != right), left, right)


@rule(aten.exp2)
def _exp2(ctx: Context, x: Tensor) -> Any:
    return _pow(ctx, 2, x)


@rule(aten.relu)
def _relu(ctx: Context, x: Tensor) -> Tensor:
    return torch.where(x < 0, ctx.full((), 0), x)


@rule(aten.clamp)
def _clamp(ctx: Context, *operands: Any) -> Any:
    x, low, high = (_promote(ctx, operand, ctx.dtype) for operand in operands)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@rule(*ops_named("bitwise_and bitwise_or bitwise_xor"))
def _bitwise(ctx: Context, left: Any, right: Any) -> Any:
    return _on_tensors(ctx)(*(_promote(ctx, operand, ctx.dtype) for operand in (left, right)))


@rule(*ops_named("eq ne lt le gt ge"))
def _compare(ctx: Context, left: Any, right: Any) -> Any:
    dtype = _torch_xla.promoted_dtype(left, right)
    return _on_tensors(ctx)(*(_promote(ctx, operand, dtype).to(dtype) for operand in (left, right)))


@rule(*ops_named("logical_and logical_not logical_or logical_xor"))
def _logical(ctx: Context, *operands: Tensor) -> Any:
    return ctx.native(*(operand.bool() for operand in operands))


@rule(*ops_named("abs ceil floor sign trunc"), aten.round.default)
def _identity_on_some_integers(ctx: Context, x: Tensor) -> Any:
    if x.is_floating_point() or (x.dtype.is_signed and _on_tensors(ctx) in (aten.abs.default, aten.sign.default)):
        return ctx.native(x)
    return x != 0 if _on_tensors(ctx) is aten.sign.default else x


@rule(aten.where.self)
def _where(ctx: Context, condition: Tensor, chosen: Tensor, other: Tensor) -> Any:
    return ctx.native(condition.bool(), chosen.to(ctx.dtype), other.to(ctx.dtype))


@rule(aten.pow)
def _pow(ctx: Context, base: Any, exponent: Any) -> Any:
    base = _promote(ctx, base, ctx.dtype)
    if not isinstance(exponent, Tensor) and exponent in (0.5, -0.5):
        return base.sqrt() if exponent > 0 else base.rsqrt()
    exponent = _promote(ctx, exponent, ctx.dtype)
    if base.is_floating_point():
        return torch.pow(base, exponent)
    # A negative power of an integer is 0, except for the powers of 1 and -1.
    return torch.pow(base, exponent.abs()).masked_fill((exponent < 0) & (base.abs() != 1), 0)


def _divide(ctx: Context, left: Any, right: Any) -> tuple[Tensor, Tensor]:
    """Both operands. An integer divisor is checked, and a constant hidden: XLA would use its rounded reciprocal."""
    dividend, divisor = _promote(ctx, left, ctx.dtype), _promote(ctx, right, ctx.dtype)
    if ctx.dtype.is_floating_point:
        return dividend, _torch_xla.barrier(divisor) if divisor.numel() == 1 else divisor
    if isinstance(right, Tensor) or right == 0:
        ctx.forbid(divisor == 0, RuntimeError, "ZeroDivisionError")
    return dividend, divisor


def _differ_in_sign(remainder: Tensor, divisor: Tensor) -> Tensor:
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


@rule(aten.fmod)
def _fmod(ctx: Context, left: Any, right: Any) -> Tensor:
    return torch.fmod(*_divide(ctx, left, right))


@rule(aten.remainder)
def _remainder(ctx: Context, left: Any, right: Any) -> Tensor:
    dividend, divisor = _divide(ctx, left, right)
    remainder = torch.fmod(dividend, divisor)
    return torch.where(_differ_in_sign(remainder, divisor), remainder + divisor, remainder)


@rule(aten.div)
def _div(ctx: Context, left: Any, right: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _promote(ctx, left, ctx.dtype) / _promote(ctx, right, ctx.dtype)
    dividend, divisor = _divide(ctx, left, right)
    if not ctx.dtype.is_floating_point:
        quotient = _torch_xla.integer_quotient(*torch.broadcast_tensors(dividend, divisor))
        overshoots = _differ_in_sign(torch.fmod(dividend, divisor), divisor)
        return quotient if rounding_mode == "trunc" else quotient - overshoots.to(quotient.dtype)
    if rounding_mode == "trunc":
        return (dividend / divisor).to(ctx.dtype).trunc()
    remainder = torch.fmod(dividend, divisor)
    quotient = (dividend - remainder) / divisor - _differ_in_sign(remainder, divisor).to(dividend.dtype)
    return torch.where(divisor == 0, dividend / divisor, quotient.round())


@rule(aten.floor_divide)
def _floor_divide(ctx: Context, left: Any, right: Any) -> Any:
    return _div(ctx, left, right, "floor")
