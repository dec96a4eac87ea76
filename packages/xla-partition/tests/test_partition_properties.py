"""Seeded random graphs, checked against the original and against torch's partitioner."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from xla_partition import partition

aten = torch.ops.aten


def double_in_place(tensor):
    return tensor.mul_(2)


PURE = [
    lambda g, a, b: g.call_function(aten.add.Tensor, (a, b)),
    lambda g, a, b: g.call_function(aten.sin.default, (a,)),
    lambda g, a, b: g.call_function(torch.sub, (a, b)),
    lambda g, a, b: g.call_function(operator.add, (a, b)),
    lambda g, a, b: g.call_method("cos", (a,)),
    lambda g, a, b: g.call_function(aten.neg.default, (a,)),
    lambda g, a, b: g.call_function(aten.t.default, (a,)),
    lambda g, a, b: g.call_method("contiguous", (a,)),
    lambda g, a, b: g.call_module("linear", (a,)),
]
IMPURE = [
    lambda g, a, b: g.get_attr("norm.running_mean_view"),
    lambda g, a, b: g.call_function(operator.getitem, (g.call_function(aten.split.Tensor, (a, 3)), 0)),
    lambda g, a, b: g.call_function(operator.getitem, (g.call_function(aten.sort.default, (a,)), 0)),
    lambda g, a, b: g.call_function(operator.getitem, (a, slice(None))),
    lambda g, a, b: g.call_function(aten.copy_.default, (a, g.call_function(aten.cos.default, (b,)))),
    lambda g, a, b: g.call_function(aten.add_.Scalar, (a, 1)),
    lambda g, a, b: g.call_method("add_", (a, 2)),
    lambda g, a, b: g.call_function(operator.isub, (a, 3)),
    lambda g, a, b: g.call_function(torch.sin_, (a,)),
    lambda g, a, b: g.call_function(F.hardtanh, (a, -0.5, 0.5, True)),
    lambda g, a, b: g.call_function(F.relu, (a,), {"inplace": True}),
    lambda g, a, b: g.call_function(aten.rand_like.default, (a,)),
    lambda g, a, b: g.call_function(torch.randn_like, (a,)),
    lambda g, a, b: g.call_function(F.dropout, (a,)),
    lambda g, a, b: g.call_method("uniform_", (a,)),
    lambda g, a, b: g.call_module("relu_", (a,)),
    lambda g, a, b: g.call_module("dropout", (a,)),
    lambda g, a, b: g.call_module("norm", (a,)),
]
BARRIERS = [
    lambda g, a, b: g.call_method("t_", (a,)),
    lambda g, a, b: g.call_function(torch.cos, (g.call_function(torch.sin, (b,)),), {"out": a}),
    lambda g, a, b: g.call_function(double_in_place, (a,)),
]
REPLAYED = (aten.t.default, aten.split.Tensor, aten.neg.default, "contiguous")


def random_module(seed, makers):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    root = nn.ModuleDict(
        {"linear": nn.Linear(3, 3), "relu_": nn.ReLU(inplace=True), "dropout": nn.Dropout(), "norm": nn.BatchNorm1d(3)}
    ).requires_grad_(False)
    statistics = torch.zeros(3, 3)
    root.norm.running_mean = statistics[0]
    root.norm.register_buffer("running_mean_view", statistics)
    graph = fx.Graph(root)
    values = [graph.placeholder(name) for name in "xyz"]
    for _ in range(rng.randint(1, 25)):
        values.append(rng.choice(makers)(graph, rng.choice(values[-6:]), rng.choice(values)))
    graph.output(tuple(value for value in values if not value.users or rng.random() < 0.2))
    refused = {node.name for node in graph.nodes if rng.random() < 0.35}
    return fx.GraphModule(root, graph), lambda node: "drawn" if node.name in refused else None


def observe(module):
    torch.manual_seed(0)
    x, y = torch.randn(3, 3), torch.randn(3, 3)
    return module(x, y, x.t()), x, y, torch.rand(1)


@pytest.mark.parametrize(
    "makers", [PURE, PURE * 2 + IMPURE, PURE * 2 + IMPURE + BARRIERS], ids=["pure", "writes", "all"]
)
def test_split_gives_the_same_results_and_effects(makers):
    for seed in range(60):
        module, capability = random_module(seed, makers)
        replayable = (lambda node: node.target in REPLAYED) if seed % 2 else None
        host = partition(module, capability, replayable=replayable, min_size=1 + (seed % 5 == 0)).split()
        host.graph.lint()
        expected = observe(random_module(seed, makers)[0])
        torch.testing.assert_close(observe(host), expected, rtol=0, atol=0, equal_nan=True, msg=f"seed {seed}")


def test_pure_graphs_need_no_more_partitions_than_torch_makes():
    for seed in range(100):
        module, capability = random_module(seed, PURE)
        plan = partition(module, capability)
        calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
        supported = [node for node in calls if capability(node) is None]
        support = create_op_support(lambda _, node, supported=supported: node in supported)
        theirs = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True).propose_partitions()
        assert len(plan.partitions) <= len(theirs), f"seed {seed}"
        assert sorted(node for part in plan.partitions for node in part.nodes) == supported
        assert list(plan.refusals) == [node for node in calls if node not in supported]
