"""Group the nodes whose results may share memory."""

from collections.abc import Hashable, Mapping

from torch.fx import Node

from . import _calls, _torch
from ._effects import Effects

_EXTERNAL = "attributes, module state, and inputs that nothing tells apart"


class _Groups:
    """Union-find. networkx has one, but takes longer to import than most graphs take to partition."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        parents = self._parents
        while item in parents:
            parents[item] = parents.get(parents[item], parents[item])
            item = parents[item]
        return item

    def join(self, item: Hashable, other: Hashable) -> None:
        if (root := self.find(item)) != (other_root := self.find(other)):
            self._parents[root] = other_root


def written_memory(effects: Mapping[Node, Effects]) -> dict[Node, Hashable]:
    """Map each node whose memory the graph may write to a token that all its aliases share."""
    written = [target for each in effects.values() for target in each.writes]
    if not written:
        return {}
    groups = _Groups()
    holders = [node for node in effects if not _calls.is_number(node)]
    inputs = [node for node in holders if node.op == "placeholder"]
    inputs_are_known = _torch.traced_together([_calls.value(node) for node in inputs])
    for node in inputs:
        groups.join(node, _torch.storage_id(_calls.value(node)) if inputs_are_known else _EXTERNAL)
    for node in holders:
        if node.op in ("get_attr", "call_module"):
            groups.join(node, _EXTERNAL)
        for alias in effects[node].aliases:
            if not _calls.is_number(alias):
                groups.join(node, alias)
    tokens = set(map(groups.find, written))
    return {node: token for node in holders if (token := groups.find(node)) in tokens}
