"""Build the host module and its submodules."""

import operator
from collections.abc import Mapping, Sequence

from torch import fx, nn
from torch.fx import Node

from ._torch import copy_codegen, lazy_graph_module
from ._types import Partition, Refusal


def build_host(
    module: fx.GraphModule, steps: Sequence[Node | Partition], refusals: Mapping[Node, Refusal]
) -> fx.GraphModule:
    graph = fx.Graph()
    copy_codegen(module.graph, graph)
    root = nn.Module()  # The original must not gain the partitions as attributes.
    root.training = module.training
    copies: dict[Node, Node] = {}
    for step in steps:
        if isinstance(step, Partition):
            root.add_module(step.name, _build_submodule(module, step))
            call = graph.call_module(step.name, tuple(copies[node] for node in step.inputs))
            if all("val" in node.meta for node in step.outputs):
                call.meta["val"] = tuple(node.meta["val"] for node in step.outputs)
            for index, node in enumerate(step.outputs):
                copies[node] = graph.create_node("call_function", operator.getitem, (call, index), name=node.name)
                copies[node].meta = dict(node.meta)
            continue
        copies[step] = graph.node_copy(step, copies.__getitem__)
        if step in refusals:
            copies[step].meta["refusal"] = refusals[step]
        if step.op in ("get_attr", "call_module"):
            owner = str(step.target).partition(".")[0]
            setattr(root, owner, getattr(module, owner))
    host = lazy_graph_module(root, graph)
    host.meta.update(module.meta)
    return host


def _build_submodule(module: fx.GraphModule, partition: Partition) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[Node, Node] = {}
    for node in partition.inputs:
        copies[node] = placeholder = graph.placeholder(node.name)
        placeholder.target = placeholder.name  # The graph may have had to pick another name.
        placeholder.meta = dict(node.meta)
    for node in partition.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in partition.outputs))
    return lazy_graph_module(module, graph)
