"""Group the nodes whose results may share memory."""

from collections.abc import Hashable, Mapping

from networkx.utils import UnionFind
from torch.fx import Node

from . import _calls, _torch
from ._effects import Effects

_EXTERNAL = "attributes, module state, and inputs that nothing tells apart"


def written_memory(effects: Mapping[Node, Effects]) -> dict[Node, Hashable]:
    """Map each node whose memory the graph may write to a token that all its aliases share."""
    written = [target for each in effects.values() for target in each.writes]
    if not written:
        return {}
    groups = UnionFind()
    inputs = [node for node in effects if node.op == "placeholder" and not _calls.is_number(node)]
    inputs_are_known = _torch.traced_together([_calls.value(node) for node in inputs])
    for node in inputs:
        groups.union(node, _torch.storage_id(_calls.value(node)) if inputs_are_known else _EXTERNAL)
    for node, each in effects.items():
        if node.op in ("get_attr", "call_module"):
            groups.union(node, _EXTERNAL)
        if each.aliases:
            groups.union(node, *(alias for alias in each.aliases if not _calls.is_number(alias)))
    tokens = {groups[node] for node in written if not _calls.is_number(node)}
    return {node: groups[node] for node in effects if groups[node] in tokens}
