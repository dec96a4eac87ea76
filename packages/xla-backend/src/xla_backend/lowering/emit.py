"""A program for another compiler: plain operators, row-major arrays, and the user's source lines."""

import re

import torch
from xla_partition import op_name
from xla_transfer import Layout

from xla_backend._compat import _jax
from xla_backend.graph.nodes import source_frame
from xla_backend.lowering.program import Convention, emit_stablehlo, trace_program
from xla_backend.lowering.target import Target
from xla_backend.runtime import Emitted, Program


def emit(program: Program) -> Emitted:
    inputs, outputs = list(map(_row_major, program.inputs)), list(map(_row_major, program.outputs))
    convention = Convention(inputs, outputs, Convention.of(program).takes_seed, as_bytes=())
    target = Target.for_cuda(is_tuned=False) if program.device.type == "cuda" else Target(is_tuned=False)
    with _jax.only_lowering():
        traced = trace_program(program, convention, target)
        module = emit_stablehlo(traced, convention, target)
    nodes = {node.name: node for node in program.module.graph.nodes}

    def source_of(location: str) -> tuple[str, str, int] | None:
        node = next((nodes[name] for name in re.findall(r"node:(\w+)", location) if name in nodes), None)
        return (op_name(node), *frame[:2]) if node and (frame := source_frame(node)) else None

    _jax.relocate(module, source_of)
    hlo = _jax.to_hlo(module)
    return Emitted(
        stablehlo_text=module.operation.get_asm(enable_debug_info=True),
        stablehlo_bytecode=_jax.portable_bytecode(module),
        hlo_text=hlo.as_hlo_text(print_large_constants=True),
        hlo_proto=hlo.as_serialized_hlo_module_proto(),
        hlo_json=None,
        parameters=[*range(len(inputs)), *[None] * convention.takes_seed],
        has_checks=len(traced.out_info) > len(outputs),
    )


def _row_major(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.dtype, tuple(range(tensor.ndim)), tensor.device)
