"""A whole program as StableHLO, and how tensors cross into and out of it."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np
import torch
from jax import Array, lax
from xla_transfer import Layout, dense_order

from xla_backend._compat._jax import alias_operands, own_jax_settings
from xla_backend.graph.nodes import all_nodes, is_random
from xla_backend.lowering.barriers import Seal, barrier
from xla_backend.lowering.context import Scope
from xla_backend.lowering.dtypes import JAX_DTYPES
from xla_backend.lowering.interpreter import interpret
from xla_backend.lowering.methods import Tuner
from xla_backend.lowering.random_bits import RandomStream
from xla_backend.lowering.target import Target
from xla_backend.runtime import Program

# These cross as bytes, since DLPack in torch 2.9 refuses them.
NARROW_FLOATS = frozenset(dtype for dtype in JAX_DTYPES if dtype.is_floating_point and dtype.itemsize == 1)


def layout_of(tensor: torch.Tensor) -> Layout:
    order = dense_order(tensor.shape, tensor.stride()) or tuple(range(tensor.ndim))
    return Layout(tuple(tensor.shape), tensor.dtype, order, tensor.device)


class Verdict(enum.IntEnum):
    """What the host does with a fenced program's last result."""

    IGNORE = 0
    ASSERT = 1
    READ = 2


@dataclass(frozen=True)
class Convention:
    """Each operand and result is the contiguous array `tensor.permute(layout.order)`.

    A program that draws random numbers takes an int64 scalar after its operands: the seed. One that checks its data
    returns after its results whether every check passed. `in_place` maps results to the operands whose memory they
    take over. The results of each of `bundles` are flattened into one array, which comes after the other results.

    One that `is_fenced` allocates no result. Before the seed, which it always takes, come the `blanks` that it fills.
    It always says whether the checks passed, as an int64 in the seed's memory, and with the rank of a `Verdict`.
    """

    inputs: list[Layout]
    outputs: list[Layout]
    takes_seed: bool
    is_fenced: bool = False
    in_place: Mapping[int, int] = field(default_factory=dict)
    bundles: Sequence[Sequence[int]] = ()
    as_bytes: Collection[torch.dtype] = NARROW_FLOATS

    @classmethod
    def of(cls, program: Program) -> Self:
        inputs, outputs = list(map(layout_of, program.inputs)), list(map(layout_of, program.outputs))
        return cls(inputs, outputs, any(map(is_random, all_nodes(program.module))))

    @property
    def unbundled(self) -> list[int]:
        return sorted(set(range(len(self.outputs))).difference(*self.bundles))

    @property
    def blanks(self) -> list[int]:
        """The results that have an operand of their own to be written to."""
        with_elements = (at for at, layout in enumerate(self.outputs) if 0 not in layout.shape)
        return [at for at in with_elements if at not in self.in_place] if self.is_fenced else []

    @property
    def destinations(self) -> dict[int, int]:
        """For each result that is written to an operand, the position of that operand."""
        return {**self.in_place, **{result: at for at, result in enumerate(self.blanks, len(self.inputs))}}

    def able_to_take_over(self, updates: Mapping[int, int]) -> dict[int, int]:
        """Those of `Program.updates` whose result lies as its operand does."""
        alike = {result: at for result, at in updates.items() if self.outputs[result] == self.inputs[at]}
        return {result: at for result, at in alike.items() if self.inputs[at].dtype not in self.as_bytes}

    def wire_dtype(self, layout: Layout) -> torch.dtype:
        return torch.uint8 if layout.dtype in self.as_bytes else layout.dtype


def trace_program(
    program: Program, convention: Convention, target: Target, tuner: Tuner | None = None
) -> jax.stages.Traced:
    def main(*operands: Array) -> list[Array]:
        scope = Scope(target, Seal(target), RandomStream(operands[-1]) if convention.takes_seed else None, tuner)
        inputs = [
            scope.layouts.restore(_reinterpret(operand, layout.dtype), layout.order)
            for operand, layout in zip(operands, convention.inputs, strict=False)
        ]
        results = [
            _reinterpret(scope.layouts.move(result, layout.order), convention.wire_dtype(layout))
            for result, layout in zip(interpret(program.module, inputs, scope), convention.outputs, strict=True)
        ]
        # A failed assertion on a GPU leaves no state to keep.
        is_caught = any(check.is_catchable or not convention.is_fenced for _, check in scope.checks)
        if is_caught:
            for result, operand in convention.in_place.items():
                results[result] = lax.select(scope.passed(), results[result], operands[operand])
        # The barrier keeps what makes them out of the concatenation, which would then run one element at a time.
        bundles = (barrier([results[at].reshape(-1) for at in each]) for each in convention.bundles)
        results = [*(results[at] for at in convention.unbundled), *(lax.concatenate(parts, 0) for parts in bundles)]
        if convention.is_fenced:
            verdict = Verdict.READ if is_caught else Verdict.ASSERT if scope.checks else Verdict.IGNORE
            return [*results, scope.passed().astype(np.int64).reshape([1] * verdict)]
        return [*results, scope.passed()] if scope.checks else results

    operands = [
        jax.ShapeDtypeStruct([layout.shape[dim] for dim in layout.order], JAX_DTYPES[convention.wire_dtype(layout)])
        for layout in (*convention.inputs, *(convention.outputs[at] for at in convention.blanks))
    ]
    if convention.takes_seed or convention.is_fenced:
        operands.append(jax.ShapeDtypeStruct((), np.int64))
    main.__name__ = program.name
    with own_jax_settings():
        return jax.jit(main, keep_unused=True).trace(*operands)


def emit_stablehlo(traced: jax.stages.Traced, convention: Convention, target: Target) -> Any:
    """The MLIR module."""
    with own_jax_settings():
        module = traced.lower(lowering_platforms=(target.platform,)).compiler_ir()
    places = {result: place for place, result in enumerate(convention.unbundled)}
    aliases = {operand: places[result] for result, operand in convention.destinations.items()}
    if convention.is_fenced:
        aliases[len(convention.inputs) + len(convention.blanks)] = len(places)
    alias_operands(module, aliases)
    return module


def _reinterpret(array: Array, dtype: torch.dtype) -> Array:
    return array if array.dtype == JAX_DTYPES[dtype] else lax.bitcast_convert_type(array, JAX_DTYPES[dtype])
