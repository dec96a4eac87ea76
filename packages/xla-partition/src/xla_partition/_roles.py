"""Decide on which side of the boundary each node may run."""

import enum
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

from torch import fx
from torch.fx import Node

from . import _calls
from ._effects import Effects
from ._names import matches_op, op_name
from ._torch import SCALAR_ASSERTIONS, OpOverload
from ._types import Capability, Refusal, RefusalKind

_MEASURES = {"dim", "element_size", "is_contiguous", "len", "numel", "size", "storage_offset", "stride"}
_MEASURED_ATTRIBUTES = ("ndim", "shape")


class Role(enum.Enum):
    DEVICE = enum.auto()
    """Runs once, in a partition."""
    HOST = enum.auto()
    """Runs once, on the host."""
    ASSERTION = enum.auto()
    """Checks sizes on the host. Pure ops do not wait for it."""
    REPLAYED = enum.auto()
    """Made again wherever it is needed."""
    SIZE = enum.auto()
    """Made on the host, and also in a partition that needs it before the host can know it."""


ON_DEMAND = (Role.REPLAYED, Role.SIZE)


def assign_roles(
    effects: Mapping[Node, Effects],
    capability: Capability,
    forced_ops: Collection[object],
    replayable: Callable[[Node], bool] | None,
) -> tuple[dict[Node, Role], dict[Node, Refusal]]:
    roles: dict[Node, Role] = {}
    refusals: dict[Node, Refusal] = {}
    is_forced = functools.cache(lambda target: matches_op(target, forced_ops))
    for node in effects:
        if role := _fixed_role(node, effects[node], roles):
            roles[node] = role
        elif refusal := _refusal(node, capability, is_forced(node.target)):
            roles[node], refusals[node] = Role.HOST, refusal
        elif replayable and effects[node].is_pure and replayable(node):
            roles[node] = Role.REPLAYED
        else:
            roles[node] = Role.DEVICE
    return roles, refusals


def pin_unrepeatable(roles: dict[Node, Role], effects: Mapping[Node, Effects], memory: Mapping[Node, Hashable]) -> None:
    """Give one fixed place to each on-demand node that would come out differently if made later, or twice."""
    if not memory and not any(each.is_barrier for each in effects.values()):
        return
    for node in list(_unrepeatable(roles, effects, memory)):
        roles[node] = Role.HOST if roles[node] is Role.SIZE else Role.DEVICE
    for node in roles:
        if roles[node] is Role.REPLAYED and (producer := _calls.unpacked(node)):
            roles[node] = roles[producer]


def _unrepeatable(
    roles: Mapping[Node, Role], effects: Mapping[Node, Effects], memory: Mapping[Node, Hashable]
) -> Iterator[Node]:
    """Walks backwards, so that it knows how late each node may be needed and what is written after it."""
    next_barrier = math.inf
    written_later: set[Hashable] = set()
    last_needed: dict[Node, int] = {}

    def may_go_stale(node: Node) -> bool:
        holds_data = roles[node] is Role.REPLAYED and not effects[node].is_view
        touched = (memory.get(each) for each in (node, *node.all_input_nodes))
        return holds_data and (next_barrier < math.inf or not written_later.isdisjoint(touched))

    for position, node in reversed(list(enumerate(roles))):
        last_needed[node] = position
        if roles[node] in ON_DEMAND and node.op != "get_attr":
            last_use = max((last_needed[user] for user in node.users), default=position)
            if next_barrier <= last_use or may_go_stale(node):
                yield node
            else:
                last_needed[node] = last_use
        if effects[node].is_barrier:
            next_barrier = position
        written_later.update(memory[each] for each in effects[node].writes if each in memory)


def _fixed_role(node: Node, effects: Effects, roles: Mapping[Node, Role]) -> Role | None:
    """The role of a node that is not an op, on which the capability has no say."""
    if node.op in ("placeholder", "output"):
        return Role.HOST
    if node.op == "get_attr":
        return Role.REPLAYED if isinstance(_calls.attribute(node), fx.GraphModule) else Role.HOST
    if producer := _calls.unpacked(node):
        return roles[producer]
    if node.target in SCALAR_ASSERTIONS and _takes_scalars(node):
        return Role.ASSERTION
    if _calls.is_number(node) and effects.is_pure and _reads_no_data(node):
        return Role.SIZE
    return None


def _takes_scalars(assertion: Node) -> bool:
    # `torch._assert` also takes a tensor; the operators do not.
    return isinstance(assertion.target, OpOverload) or all(map(_calls.is_number, assertion.all_input_nodes))


def _reads_no_data(node: Node) -> bool:
    if node.target is getattr:
        return node.args[1] in _MEASURED_ATTRIBUTES
    is_measure = _calls.short_name(node.target).removeprefix("sym_") in _MEASURES
    is_custom = getattr(node.target, "namespace", "aten") != "aten"
    return (is_measure and not is_custom) or all(map(_calls.is_number, node.all_input_nodes))


def _refusal(node: Node, capability: Capability, is_forced: bool) -> Refusal | None:
    if is_forced:
        return Refusal(RefusalKind.FORCED, f"{op_name(node)} is on the list of forced ops")
    reason = capability(node)
    if reason is None:
        return None
    if not isinstance(reason, str):
        raise TypeError(
            f"The capability returned {reason!r} for {op_name(node)}. "
            "Return None for a supported node, and the reason as a string for any other."
        )
    return Refusal(RefusalKind.UNSUPPORTED, reason)
