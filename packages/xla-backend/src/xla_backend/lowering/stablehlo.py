"""A whole program as StableHLO, and how tensors cross into and out of it."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
import torch
from jax import Array, lax
from xla_transfer import Layout, dense_order

from xla_backend._jax import own_jax_settings
from xla_backend.lowering.context import RandomStream, Scope, Target
from xla_backend.lowering.dtypes import JAX_DTYPES, cast
from xla_backend.lowering.interpreter import draws_random_numbers, interpret
from xla_backend.runtime import Program

# These cross as bytes, since DLPack in torch 2.9 refuses them.
NARROW_FLOATS = [dtype for dtype in JAX_DTYPES if dtype.is_floating_point and dtype.itemsize == 1]


def layout_of(tensor: torch.Tensor) -> Layout:
    order = dense_order(tensor.shape, tensor.stride()) or tuple(range(tensor.ndim))
    return Layout(tuple(tensor.shape), tensor.dtype, order, tensor.device)


@dataclass(frozen=True)
class Convention:
    """Each operand and result is the contiguous array `tensor.permute(layout.order)`.

    A program that draws random numbers takes an int64 seed after its operands.
    One that checks its data returns, after its results, whether every check passed.
    """

    inputs: list[Layout]
    outputs: list[Layout]
    takes_seed: bool

    @classmethod
    def of(cls, program: Program) -> Self:
        inputs, outputs = list(map(layout_of, program.inputs)), list(map(layout_of, program.outputs))
        return cls(inputs, outputs, draws_random_numbers(program.module))


def wire_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype in NARROW_FLOATS else dtype


def lower_program(program: Program, target: Target) -> jax.stages.Lowered:
    convention = Convention.of(program)

    def main(*operands: Array) -> list[Array]:
        scope = Scope(target, RandomStream(cast(operands[-1], np.dtype(np.uint64))) if convention.takes_seed else None)
        inputs = [
            scope.layouts.restore(_reinterpret(operand, layout.dtype), layout.order)
            for operand, layout in zip(operands, convention.inputs, strict=False)
        ]
        results = [
            _reinterpret(scope.layouts.permute(result, layout.order), wire_dtype(layout.dtype))
            for result, layout in zip(interpret(program.module, inputs, scope), convention.outputs, strict=True)
        ]
        return [*results, scope.passed()] if scope.checks else results

    operands = [_operand_type(layout) for layout in convention.inputs]
    if convention.takes_seed:
        operands.append(jax.ShapeDtypeStruct((), np.int64))
    main.__name__ = program.name
    with own_jax_settings():
        return jax.jit(main, keep_unused=True).trace(*operands).lower(lowering_platforms=(target.platform,))


def _operand_type(layout: Layout) -> Any:
    return jax.ShapeDtypeStruct([layout.shape[dim] for dim in layout.order], JAX_DTYPES[wire_dtype(layout.dtype)])


def _reinterpret(array: Array, dtype: torch.dtype) -> Array:
    return array if array.dtype == JAX_DTYPES[dtype] else lax.bitcast_convert_type(array, JAX_DTYPES[dtype])
