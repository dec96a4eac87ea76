"""Updating a graph's inputs: last, so that a failed check updates nothing, and in place where that is safe."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from xla_backend._compat._torch import foreach_copy_
from xla_backend.graph import marks
from xla_backend.graph.nodes import is_mutation, is_scalar, value_of
from xla_backend.telemetry.counters import count_copy

aten = torch.ops.aten

# Views that do not depend on where their tensor lies in its storage.
_PLAIN_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.permute.default, aten.transpose.int)


def schedule_write_backs(host: fx.GraphModule, updates: Sequence[fx.Node]) -> None:
    graph = host.graph
    _mark_transient_results(host, set(updates))
    # FSDP frees a storage after writing to it, so beside other mutations each write keeps its place.
    if not any(update.users for update in updates) and not any(map(is_mutation, set(graph.nodes) - set(updates))):
        for update in updates:
            graph.output_node().prepend(update)
        copies = [update for update in updates if not marks.WRITTEN_ARGUMENT.of(update)]
        _offer_in_place(host, copies, updates)
        # One batch for each device: torch_xla crashes on a list that mixes its tensors with others.
        batches = defaultdict(list)
        for copy in copies:
            batches[value_of(copy.args[0]).device].append(copy.args[:2])
        with graph.inserting_before(graph.output_node()):
            for pairs in batches.values():
                graph.call_function(_copy_back, tuple(map(list, zip(*pairs, strict=True))))
        for copy in copies:
            graph.erase_node(copy)
    for update in updates:
        if source := marks.WRITTEN_ARGUMENT.of(update):
            given: tuple[Any, ...] = (update.target, source, *update.args)
            update.target, update.args = _write_part, given


def _mark_transient_results(host: fx.GraphModule, updates: set[fx.Node]) -> None:
    """See `Program.transient`."""

    def is_only_written_back(node: fx.Node) -> bool:
        return all(
            user.args[0] is not node if user in updates else user.target in _PLAIN_VIEWS and is_only_written_back(user)
            for user in node.users
        )

    for call in host.graph.find_nodes(op="call_module"):
        results = getattr(host, call.target).graph.output_node().args[0]
        for item in filter(is_only_written_back, call.users):
            marks.IS_TRANSIENT.set(results[item.args[1]], True)


def _offer_in_place(host: fx.GraphModule, copies: Sequence[fx.Node], updates: Sequence[fx.Node]) -> None:
    """Tell the last partition which of its results may overwrite which of its inputs. See `Program.updates`."""
    work = [node for node in host.graph.nodes if node.op == "call_module" or marks.REFUSAL.of(node)]
    last = next((node for node in reversed(work) if node not in updates and not is_scalar(node)), None)
    if last is None or last.op != "call_module":
        return
    partition = getattr(host, last.target).graph
    operands = dict(zip(last.args, partition.find_nodes(op="placeholder"), strict=True))
    for copy in copies:
        state, value = copy.all_input_nodes[0], copy.all_input_nodes[-1]
        is_result = value.target is operator.getitem and value.args[0] is last and len(value.users) == 1
        # Anything else that takes the input might hand the partition a second way to its memory.
        is_unaliased = all(user is copy or user.op in ("call_module", "output") for user in state.users)
        if is_result and is_unaliased and state.op == "placeholder" and state in operands:
            marks.STATE.set(operands[state], state.name)
            marks.NEXT_STATE.set(partition.output_node().args[0][value.args[1]], state.name)


def _copy_back(inputs: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    if done := [value for state, value in zip(inputs, values, strict=True) if state is value]:
        torch.autograd.graph.increment_version(done)
    if pairs := [(state, value) for state, value in zip(inputs, values, strict=True) if state is not value]:
        foreach_copy_(*zip(*pairs, strict=True))
        count_copy("an input is updated in place", sum([value.nbytes for _, value in pairs]))


def _write_part(op: Callable[..., Any], source: int, *args: Any, **kwargs: Any) -> None:
    op(*args, **kwargs)
    count_copy("part of an input is updated in place", args[source].nbytes)
