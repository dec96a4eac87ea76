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
    last_write: defaultdict[Hashable, int] = defaultdict(int)
    last_access: defaultdict[Hashable, int] = defaultdict(int)
    last_barrier = last_assertion = last_stage = 0
    for node, role in roles.items():
        does, operands = effects[node], node.all_input_nodes
        stage = max((stages[operand] for operand in operands), default=0)
        unpacks = does.is_view and node.target is operator.getitem and role is roles[operands[0]]
        if unpacks or node.op in ("placeholder", "get_attr"):
            stages[node] = stage
            continue
        stage = max(stage, last_barrier)
        if role is Role.ASSERTION:
            stages[node] = stage = stage + stage % 2
            last_assertion = max(last_assertion, stage)
            continue

        reads, writes = _accesses(node, role, does, memory)
        if reads or writes:
            stage = max(stage, *(last_write[each] for each in reads), *(last_access[each] for each in writes))
        if does.is_barrier or node.op == "output":
            stage = max(stage, last_stage)
        if node.op == "output" or does.writes or does.is_barrier or (does.is_observable and role is Role.HOST):
            stage = max(stage, last_assertion)
        if role not in ON_DEMAND and stage % 2 != (role is Role.DEVICE):
            stage += 1

        stages[node] = stage
        last_stage = max(last_stage, stage)
        if does.is_barrier:
            last_barrier = stage
        for each in writes:
            last_write[each] = stage
        for each in reads + writes:
            last_access[each] = max(last_access[each], stage)
    return stages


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
