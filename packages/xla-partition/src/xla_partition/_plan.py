"""Turn stages into partitions and the host's running order."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from torch import fx
from torch.fx import Node

from . import _calls
from ._effects import graph_effects
from ._memory import written_memory
from ._roles import ON_DEMAND, Role, assign_roles, pin_unrepeatable
from ._split import build_host
from ._stages import assign_stages
from ._types import Capability, Partition, Refusal, RefusalKind


@dataclass(frozen=True)
class Plan:
    """Where each node of a graph runs. It refers to the graph's own nodes, so it lasts until the graph is edited."""

    partitions: tuple[Partition, ...]
    refusals: Mapping[Node, Refusal]
    _module: fx.GraphModule = field(repr=False)
    _steps: tuple[Node | Partition, ...] = field(repr=False)

    def split(self) -> fx.GraphModule:
        """A new module that computes the same as the original, calling one submodule for each partition."""
        return build_host(self._module, self._steps, self.refusals)


def partition(
    module: fx.GraphModule,
    capability: Capability,
    *,
    forced_ops: Iterable[object] = (),
    min_size: int = 1,
    replayable: Callable[[Node], bool] | None = None,
) -> Plan:
    """Group the supported nodes of a graph into the fewest partitions, without changing or running it.

    Args:
        module: The graph to partition.
        capability: Returns None for a supported node, else the reason why it is not.
        forced_ops: Targets, op packets or names to keep on the host whatever the capability says.
        min_size: A partition with fewer ops than this stays on the host.
        replayable: Marks cheap pure nodes, such as views, to be made again wherever they are needed.
    """
    if not isinstance(module, fx.GraphModule):
        raise TypeError(f"Expected a torch.fx.GraphModule, not {type(module).__name__}. Trace the model first.")
    if isinstance(forced_ops, str):
        raise TypeError(f"forced_ops is a collection of ops. Write forced_ops=[{forced_ops!r}].")
    if min_size < 1:
        raise ValueError(f"min_size must be at least 1, not {min_size}.")

    effects = graph_effects(module.graph)
    memory = written_memory(effects)
    roles, refusals = assign_roles(effects, capability, tuple(forced_ops), replayable)
    ops = {node for node, role in roles.items() if role is Role.DEVICE and not _calls.unpacked(node)}
    pin_unrepeatable(roles, effects, memory)
    stages = assign_stages(roles, effects, memory)

    members: defaultdict[int, list[Node]] = defaultdict(list)
    for node, role in roles.items():
        if role is Role.DEVICE:
            members[stages[node]].append(node)
    for stage, nodes in list(members.items()):
        counted = [node for node in nodes if node in ops]
        if len(counted) < min_size:
            reason = f"its partition would hold {len(counted)} op(s), and the minimum is {min_size}"
            refusals.update(dict.fromkeys(counted, Refusal(RefusalKind.TOO_SMALL, reason)))
            roles.update(dict.fromkeys(members.pop(stage), Role.HOST))

    steps = _steps(members, roles, stages, _free_names(module))
    partitions = tuple(step for step in steps if isinstance(step, Partition))
    in_graph_order = {node: refusals[node] for node in roles if node in refusals}
    return Plan(partitions, MappingProxyType(in_graph_order), module, steps)


def _steps(
    members: Mapping[int, list[Node]], roles: Mapping[Node, Role], stages: Mapping[Node, int], names: Iterator[str]
) -> tuple[Node | Partition, ...]:
    """The host's nodes and the partitions, in the order in which they run."""
    position = {node: index for index, node in enumerate(roles)}
    contents: dict[int, tuple[set[Node], set[Node]]] = {}
    for stage, nodes in members.items():

        def is_made_inside(node: Node, stage: int = stage) -> bool:
            return roles[node] is Role.REPLAYED or (roles[node] is Role.SIZE and stages[node] == stage)

        contents[stage] = _gather(nodes, is_made_inside)

    passed_in = {node for _, inputs in contents.values() for node in inputs}
    host_roots = [
        node
        for node, role in roles.items()
        if role in (Role.HOST, Role.ASSERTION) or (role is Role.SIZE and node in passed_in)
    ]
    on_host, read_by_host = _gather(host_roots, lambda node: roles[node] in ON_DEMAND)
    passed_out = passed_in | read_by_host

    def ordered(nodes: Iterable[Node]) -> tuple[Node, ...]:
        return tuple(sorted(nodes, key=position.__getitem__))

    steps: dict[tuple[int, int], Node | Partition] = {(stages[node], position[node]): node for node in on_host}
    for stage, (inside, inputs) in sorted(contents.items()):
        outputs = tuple(node for node in members[stage] if node in passed_out)
        # Ahead of the views and sizes that the host derives from this stage.
        steps[stage, -1] = Partition(next(names), ordered(inside), ordered(inputs), outputs)
    return tuple(steps[key] for key in sorted(steps))


def _gather(roots: list[Node], is_made_inside: Callable[[Node], bool]) -> tuple[set[Node], set[Node]]:
    """The roots with the on-demand nodes that they need, and the operands that must come from elsewhere."""
    inside, inputs, pending = set(roots), set(), list(roots)
    while pending:
        for operand in pending.pop().all_input_nodes:
            if operand in inside:
                continue
            if is_made_inside(operand):
                inside.add(operand)
                pending.append(operand)
            else:
                inputs.add(operand)
    return inside, inputs


def _free_names(module: fx.GraphModule) -> Iterator[str]:
    names = (f"partition_{index}" for index in itertools.count())
    return (name for name in names if not hasattr(module, name))
