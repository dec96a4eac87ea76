"""Number the stages of a graph: even ones run on the host, and each odd one is a partition.

Every node takes the earliest stage of its kind that its operands and effects allow. No schedule can
put a node earlier, so none has fewer stages. Within a stage, nodes keep their original order.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping

from torch.fx import Node

from ._effects import Effects
from ._roles import ON_DEMAND, Role

# Effects are ordered as accesses to imaginary memory.
_GENERATOR = "the random number generator"
_WORLD = "what can be observed from outside"


def assign_stages(
    roles: Mapping[Node, Role], effects: Mapping[Node, Effects], memory: Mapping[Node, Hashable]
) -> dict[Node, int]:
    stages: dict[Node, int] = {}
    timeline = _Timeline(memory)
    for node, role in roles.items():
        operands = node.all_input_nodes
        ready = max((stages[operand] for operand in operands), default=0)
        unpacks = effects[node].is_view and node.target is operator.getitem and role is roles[operands[0]]
        if unpacks or node.op in ("placeholder", "get_attr"):
            stages[node] = ready
        elif role is Role.ASSERTION:
            stages[node] = timeline.place_assertion(ready)
        else:
            stages[node] = timeline.place(node, role, effects[node], ready)
    return stages


class _Timeline:
    """The latest stage of each kind of effect so far. `ready` is the stage by which a node's operands exist."""

    def __init__(self, memory: Mapping[Node, Hashable]) -> None:
        self._memory = memory
        self._last_write: defaultdict[Hashable, int] = defaultdict(int)
        self._last_access: defaultdict[Hashable, int] = defaultdict(int)
        self._last_barrier = self._last_assertion = self._last_stage = 0

    def place_assertion(self, ready: int) -> int:
        stage = max(ready, self._last_barrier)
        stage += stage % 2
        self._last_assertion = max(self._last_assertion, stage)
        return stage

    def place(self, node: Node, role: Role, does: Effects, ready: int) -> int:
        reads, writes = _accesses(node, role, does, self._memory)
        conflicts = [self._last_write[each] for each in reads] + [self._last_access[each] for each in writes]
        stage = max(ready, self._last_barrier, self._earliest_visible(node, role, does), *conflicts)
        if role not in ON_DEMAND and stage % 2 != (role is Role.DEVICE):
            stage += 1

        self._last_stage = max(self._last_stage, stage)
        if does.is_barrier:
            self._last_barrier = stage
        for each in writes:
            self._last_write[each] = stage
        for each in reads + writes:
            self._last_access[each] = max(self._last_access[each], stage)
        return stage

    def _earliest_visible(self, node: Node, role: Role, does: Effects) -> int:
        """What the caller can see waits for earlier assertions. A barrier and the output wait for everything."""
        if does.is_barrier or node.op == "output":
            return max(self._last_stage, self._last_assertion)
        return self._last_assertion if does.writes or (does.is_observable and role is Role.HOST) else 0


def _accesses(
    node: Node, role: Role, does: Effects, memory: Mapping[Node, Hashable]
) -> tuple[list[Hashable], list[Hashable]]:
    """What a node reads and what it writes."""
    reads: list[Hashable] = []
    writes = [memory[each] for each in does.writes if each in memory]
    if memory and role is not Role.SIZE and not does.is_view:
        state = [node] if node.op == "call_module" else []
        reads = [memory[each] for each in node.all_input_nodes + state if each in memory]
    if writes:
        reads.append(_WORLD)
    if does.is_observable:
        writes.append(_WORLD)
    if does.is_random:
        writes.append(_GENERATOR)
    return reads, writes
