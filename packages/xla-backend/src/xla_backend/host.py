"""The host program: straight-line Python that calls each partition and fallback in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from xla_fallback import Dispatcher

from xla_backend._torch import foreach_copy_
from xla_backend.counters import count_fallback, live
from xla_backend.errors import FallbackError
from xla_backend.nodes import describe, is_mutation, is_scalar
from xla_backend.options import Options
from xla_backend.pipeline import Pipeline
from xla_backend.planning import Chore, chore_of, plan_graph
from xla_backend.specialise import Template
from xla_backend.stage import Stage
from xla_backend.symbols import SymbolReaders

aten = torch.ops.aten


def compile_graph(module: fx.GraphModule, pipeline: Pipeline, options: Options) -> Callable[..., Any]:
    host = plan_graph(module, pipeline, options).split()
    chores = {node: chore_of(node, pipeline.device) for node in host.graph.nodes if "refusal" in node.meta}
    fallbacks = [node for node, chore in chores.items() if chore is None]
    if options.strict and fallbacks:
        raise FallbackError(f"{list_refusals(fallbacks)}\nTurn off strict to run them in eager, or {REGISTER_ADVICE}")

    _write_back_last(host.graph, [node for node, chore in chores.items() if chore is Chore.WRITE_BACK])
    dispatcher = Dispatcher(device=options.fallback_device, on_run=count_fallback)
    for node in fallbacks:
        dispatcher.rewrite(node)
    for node, chore in chores.items():
        if chore is Chore.MOVE:
            node.target, node.args = _counted_move, (node.target, *node.args)
    _call_stages(host, pipeline, options)
    host.recompile()
    return host.forward


REGISTER_ADVICE = "give them rules with xla_backend.register_lowering."


def list_refusals(nodes: Sequence[fx.Node]) -> str:
    lines = dict.fromkeys(f"  {describe(node)}\n    because {node.meta['refusal'].reason}" for node in nodes)
    return "\n".join(["These operators cannot run on XLA:", *lines])


def _call_stages(host: fx.GraphModule, pipeline: Pipeline, options: Options) -> None:
    """Replace each call of a partition's module with `stage.run(scalars, tensors)`."""
    readers = SymbolReaders(host.graph)
    for node in host.graph.find_nodes(op="call_module"):
        template = Template(getattr(host, node.target))
        stage = Stage(node.target, template, pipeline.runtime, pipeline.device, options)
        scalars = (*filter(is_scalar, node.args), *(readers[symbol] for symbol in template.symbols))
        tensors = [argument for argument in node.args if not is_scalar(argument)]
        with host.graph.inserting_before(node):
            node.replace_all_uses_with(
                host.graph.call_function(Stage.run, (host.graph.get_attr(node.target), scalars, tensors))
            )
        host.graph.erase_node(node)
        delattr(host, node.target)
        setattr(host, node.target, stage)


def _write_back_last(graph: fx.Graph, updates: Sequence[fx.Node]) -> None:
    """Update inputs only once every partition has passed its checks, and all in one call."""
    if not updates or any(update.users for update in updates):
        return
    if any(map(is_mutation, set(graph.nodes).difference(updates))):
        return  # Order matters: FSDP frees a storage after writing to it.
    for update in updates:
        graph.output_node().prepend(update)
    if copies := [update for update in updates if update.target is aten.copy_.default]:
        with graph.inserting_after(updates[-1]):
            graph.call_function(_write_back, ([copy.args[0] for copy in copies], [copy.args[1] for copy in copies]))
        for copy in copies:
            graph.erase_node(copy)


def _write_back(inputs: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    foreach_copy_(inputs, values)
    live.bytes_copied += sum([value.nbytes for value in values])


def _counted_move(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    moved = op(*args, **kwargs)
    live.bytes_copied += moved.nbytes
    return moved
