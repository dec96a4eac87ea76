"""Raising a failed check's error, without waiting for the device where that can be avoided."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from xla_backend.graph.nodes import base_of, is_random
from xla_backend.lowering.checks import Check

# Past this many indices, reading them costs more than waiting for the flags.
_MAX_READ = 2**14


class Checker:
    """Reading the flags means waiting for the whole graph, so it is done only if a check might have failed."""

    def __init__(self, checks: Sequence[Check], graph: fx.Graph) -> None:
        self._errors = [(check.error, check.message) for check in checks]
        self._ranges: set[tuple[int, range]] = set()
        self._always_reads = False
        self._has_passed = False
        positions = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
        varying = _varying_nodes(graph)
        for check in checks:
            # What depends on no input needs reading only once.
            for operand in varying.intersection(check.depends_on):
                source = base_of(operand)
                if check.valid is not None and source in positions and _is_readable(source, operand):
                    self._ranges.add((positions[source], check.valid))
                else:
                    self._always_reads = True

    def might_fail(self, inputs: Sequence[Tensor]) -> bool:
        if self._always_reads or not self._has_passed:
            return True
        for position, valid in self._ranges:
            indices = inputs[position].cpu().numpy()
            if indices.size and (indices.min() < valid.start or indices.max() >= valid.stop):
                return True
        return False

    def verify(self, flags: Tensor) -> None:
        for holds, (error, message) in zip(flags.cpu().tolist(), self._errors, strict=True):
            if not holds:
                raise error(message)
        self._has_passed = True


def _varying_nodes(graph: fx.Graph) -> set[fx.Node]:
    varying: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or is_random(node) or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return varying


def _is_readable(source: fx.Node, view: fx.Node) -> bool:
    fake = source.meta["val"]
    return (
        fake.dtype == view.meta["val"].dtype and fake.dtype in (torch.int32, torch.int64) and fake.numel() <= _MAX_READ
    )
