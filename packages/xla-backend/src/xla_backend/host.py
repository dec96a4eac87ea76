"""The host program: straight-line Python that calls each partition and fallback in turn."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from xla_fallback import Dispatcher
from xla_partition import Refusal, op_name

from xla_backend._torch import generated_forward, is_profiling
from xla_backend.counters import count_copy, count_fallback
from xla_backend.errors import FallbackError
from xla_backend.events import listeners
from xla_backend.nodes import describe, is_scalar
from xla_backend.options import Options
from xla_backend.ownership import copy_out_results
from xla_backend.pipeline import Pipeline
from xla_backend.planning import Chore, chore_of, plan_graph
from xla_backend.specialise import Template
from xla_backend.stage import Stage
from xla_backend.symbols import SymbolReaders
from xla_backend.write_back import schedule_write_backs


def compile_graph(module: fx.GraphModule, pipeline: Pipeline, options: Options) -> Callable[..., Any]:
    host = plan_graph(module, pipeline, options).split()
    chores = {node: chore_of(node, pipeline.device) for node in host.graph.nodes if "refusal" in node.meta}
    fallbacks = {node: node.meta["refusal"] for node, chore in chores.items() if chore is None}
    for listener in listeners:
        listener.planned(host, pipeline.device, options)
    if options.strict and fallbacks:
        raise FallbackError(f"{list_refusals(fallbacks)}\nTurn off strict to run them in eager, or {REGISTER_ADVICE}")

    if not options.zero_copy:
        copy_out_results(host)
    schedule_write_backs(host, [node for node, chore in chores.items() if chore is Chore.WRITE_BACK])
    dispatcher = Dispatcher(device=options.fallback_device, on_run=count_fallback)
    for node in fallbacks:
        node.meta["label"] = f"xla::fallback {op_name(node)}"
        dispatcher.rewrite(node)
    for node, chore in chores.items():
        if chore is Chore.MOVE:
            node.target, node.args = _counted_move, (node.target, *node.args)
    _call_stages(host, pipeline, options)
    forward = generated_forward(host)
    return lambda *args: _Profiled(host).run(*args) if is_profiling() else forward(*args)


REGISTER_ADVICE = "give them rules with xla_backend.register_lowering."


def list_refusals(refusals: Mapping[fx.Node, Refusal]) -> str:
    lines = dict.fromkeys(f"  {describe(node)}\n    because {refusal.reason}" for node, refusal in refusals.items())
    return "\n".join(["These operators cannot run on XLA:", *lines])


class _Profiled(fx.Interpreter):
    """Runs the host program with each partition and fallback under its name."""

    def run_node(self, node: fx.Node) -> Any:
        label = node.meta.get("label")
        with torch.profiler.record_function(label) if label else contextlib.nullcontext():
            return super().run_node(node)


def _call_stages(host: fx.GraphModule, pipeline: Pipeline, options: Options) -> None:
    """Replace each call of a partition's module with `stage.run(scalars, tensors)`."""
    readers = SymbolReaders(host.graph)
    for node in host.graph.find_nodes(op="call_module"):
        template = Template(getattr(host, node.target))
        stage = Stage(node.target, template, pipeline.runtime, pipeline.device, options)
        scalars = (*filter(is_scalar, node.args), *(readers[symbol] for symbol in template.symbols))
        tensors = [argument for argument in node.args if not is_scalar(argument)]
        with host.graph.inserting_before(node):
            call = host.graph.call_function(Stage.run, (host.graph.get_attr(node.target), scalars, tensors))
        call.meta["label"] = f"xla::{node.target}"
        node.replace_all_uses_with(call)
        host.graph.erase_node(node)
        delattr(host, node.target)
        setattr(host, node.target, stage)


def _counted_move(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    moved = op(*args, **kwargs)
    count_copy("the program moves a tensor between devices", moved.nbytes)
    return moved
