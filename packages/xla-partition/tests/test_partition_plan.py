"""What goes in a partition, and what the split module looks like."""

import operator

import pytest
import torch
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from xla_partition import RefusalKind, matches_op, op_name, partition

aten = torch.ops.aten


@torch.library.custom_op("xla_partition_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def refusing(*ops):
    return lambda node: "no kernel" if matches_op(node, ops) else None


def is_view(node):
    return getattr(node.target, "is_view", False)


def names(nodes):
    return [op_name(node).removeprefix("aten.").split(".")[0] for node in nodes]


def contents(plan):
    return [names(part.nodes) for part in plan.partitions]


def checked(fn, *args, capability=None, **options):
    """Partition `fn` as traced with symbolic sizes, and check the split module against it."""
    module = make_fx(fn, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*args)
    before = str(module.graph), list(module.named_children())
    plan = partition(module, capability or refusing("twice"), **options)
    host = plan.split()
    host.graph.lint()
    assert (str(module.graph), list(module.named_children())) == before
    ours, theirs = [arg.clone() for arg in args], [arg.clone() for arg in args]
    torch.testing.assert_close((host(*ours), ours), (fn(*theirs), theirs))
    return plan


X = torch.arange(12.0).reshape(4, 3)


def test_an_unsupported_op_in_the_middle_gives_two_partitions_and_a_reason():
    plan = checked(lambda x: twice(x.sin()).cos() + x.exp(), X)
    assert contents(plan) == [["sin", "exp"], ["cos", "add"]]
    [(node, refusal)] = plan.refusals.items()
    assert op_name(node) == "xla_partition_tests.twice.default"
    assert (refusal.kind, refusal.reason) == (RefusalKind.UNSUPPORTED, "no kernel")


def test_a_custom_op_beside_the_chain_is_no_barrier():
    assert contents(checked(lambda x: x.sin() + twice(x), X)) == [["sin", "add"]]


def test_graphs_with_nothing_supported_have_no_partitions():
    assert checked(twice, X).partitions == ()
    assert checked(lambda x: x, X).partitions == ()


def test_split_keeps_metadata_and_marks_refusals():
    plan = checked(lambda x: twice(x.sin()), X)
    [part], [refused] = plan.partitions, plan.refusals
    host = plan.split()
    x, call, item, fallback, _ = host.graph.nodes
    assert (call.op, call.target, call.args) == ("call_module", part.name, (x,))
    assert (item.target, item.args) == (operator.getitem, (call, 0))
    assert fallback.meta["refusal"] is plan.refusals[refused]
    assert "refusal" not in refused.meta
    placeholder, sin, output = host.get_submodule(part.name).graph.nodes
    assert output.args == ((sin,),)
    for copy, original in [(placeholder, part.inputs[0]), (sin, part.nodes[0]), (item, part.outputs[0])]:
        assert copy.meta is not original.meta
        assert copy.meta["val"] is original.meta["val"]


def test_split_keeps_the_signature():
    nested = make_fx(lambda batch: {"out": twice(batch["x"].sin())})({"x": X})
    torch.testing.assert_close(partition(nested, refusing("twice")).split()({"x": X}), nested({"x": X}))
    with_default = fx.symbolic_trace(lambda input, scale=3: input * scale)
    torch.testing.assert_close(partition(with_default, refusing()).split()(input=X), X * 3)


def test_a_split_module_can_be_partitioned_again():
    host = checked(lambda x: twice(x.sin()).cos(), X).split()
    again = partition(host, lambda node: None if node.op == "call_module" else "no")
    assert [part.name for part in again.partitions] == ["partition_2", "partition_3"]
    torch.testing.assert_close(again.split()(X), host(X))


def test_no_op_runs():
    def explode(x):
        raise AssertionError("ran")

    graph = fx.Graph()
    graph.output(graph.call_function(explode, (graph.placeholder("x"),)))
    assert len(partition(fx.GraphModule({}, graph), refusing()).split().graph.nodes) == 4


@pytest.mark.parametrize("refused", ["sort", "twice"])
def test_getitem_stays_with_its_producer(refused):
    def fn(x):
        result = x.sin().sort()
        return twice(result[0]) + result[1]

    plan = checked(fn, X, capability=refusing(refused, "getitem"))
    assert [op_name(node).split(".")[1] for node in plan.refusals] == [refused]
    assert [part.count("operator") for part in contents(plan)] == [0 if refused == "sort" else 2, 0]


def test_indexing_a_tensor_is_an_op_like_any_other():
    plan = partition(fx.symbolic_trace(lambda x: torch.sin(x)[0]), refusing("getitem"))
    assert [node.target for node in plan.refusals] == [operator.getitem]


def test_a_slice_of_several_results_stays_with_its_producer():
    module = fx.symbolic_trace(lambda x: torch.cat(torch.unbind(x)[1:]))
    plan = partition(module, refusing("unbind"))
    assert [[node.target for node in part.nodes] for part in plan.partitions] == [[torch.cat]]
    torch.testing.assert_close(plan.split()(X), X[1:].flatten())


@pytest.mark.parametrize("op", [aten.sin.default, aten.sin, "aten.sin", "aten.sin.default", "aten::sin", "sin"])
def test_forced_ops(op):
    plan = checked(lambda x: x.sinh().sin().cos(), X, forced_ops=[op])
    assert contents(plan) == [["sinh"], ["cos"]]
    assert [refusal.kind for refusal in plan.refusals.values()] == [RefusalKind.FORCED]


def test_names():
    targets = [aten.add.Tensor, aten.add, operator.add, torch.sin, "add_", torch.ops.higher_order.cond]
    expected = ["aten.add.Tensor", "aten.add", "operator.add", "torch.sin", "add_", "higher_order.cond"]
    assert list(map(op_name, targets)) == expected
    assert matches_op(torch.ops.xla_partition_tests.twice.default, ["xla_partition_tests.twice"])
    assert not matches_op(aten.add.Tensor, ["aten.add.Scalar", aten.add.Scalar, "prims.add", "add_", "Tensor"])


def test_a_small_partition_stays_on_the_host():
    plan = checked(lambda x: twice(x.t().sort()[0]).cos().exp(), X, min_size=2, replayable=is_view)
    assert contents(plan) == [["cos", "exp"]]
    assert [refusal.kind for refusal in plan.refusals.values()] == [RefusalKind.TOO_SMALL, RefusalKind.UNSUPPORTED]
    assert names(plan.refusals)[0] == "sort"


def test_size_arithmetic_is_not_shown_to_the_capability_and_stays_on_the_host():
    seen = []
    plan = checked(lambda x: x.sin().view(x.shape[0] * x.shape[1]).cos(), X, capability=seen.append)
    assert names(seen) == ["sin", "view", "cos"]
    assert contents(plan) == [["sin", "view", "cos"]]
    assert not plan.refusals


def measuring_module(*, assertion=False, used_inside=True):
    """`sin` is measured in the middle of a chain, and its size is also returned."""
    graph = fx.Graph()
    sin = graph.call_function(aten.sin.default, (graph.placeholder("x"),))
    size = graph.call_function(aten.sym_size.int, (sin, 0))
    size.meta["val"] = 4
    if assertion:
        is_long = graph.call_function(operator.ge, (size, 4))
        is_long.meta["val"] = True
        graph.call_function(aten._assert_scalar.default, (is_long, "too short"))
    graph.output((graph.call_function(aten.mul.Tensor, (sin, size if used_inside else 4)), size))
    return fx.GraphModule({}, graph)


@pytest.mark.parametrize(("used_inside", "expected"), [(True, ["sin", "sym_size", "mul"]), (False, ["sin", "mul"])])
def test_a_size_joins_a_partition_only_if_needed_there(used_inside, expected):
    plan = partition(measuring_module(used_inside=used_inside), refusing("sym_size"))
    assert contents(plan) == [expected]
    assert names(plan.partitions[0].outputs) == ["sin", "mul"]
    torch.testing.assert_close(plan.split()(X), (X.sin() * 4, 4))


def test_a_scalar_assertion_cuts_nothing_and_still_raises():
    plan = partition(measuring_module(assertion=True), refusing("_assert_scalar"))
    assert (len(plan.partitions), plan.refusals) == (1, {})
    with pytest.raises(RuntimeError, match="too short"):
        plan.split()(X[:2])


def test_item_is_not_size_arithmetic():
    plan = checked(lambda x: x * (x.sum().item() + 1), X, capability=refusing("_local_scalar_dense"))
    assert contents(plan) == [["sum"], ["mul"]]
    assert names(plan.refusals) == ["_local_scalar_dense"]


def test_tensor_attributes_are_passed_in():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(3, 3)

        def forward(self, x):
            return x.sin() @ self.inner.weight + self.inner(x)

    module = fx.symbolic_trace(Scale())
    plan = partition(module, lambda node: "no" if node.op == "get_attr" else None)
    [part] = plan.partitions
    assert [node.op for node in part.inputs] == ["placeholder", "get_attr"]
    torch.testing.assert_close(plan.split()(X), module(X))


@pytest.mark.parametrize("refused", ["cond", "twice"])
def test_the_bodies_of_a_higher_order_op_follow_it(refused):
    def fn(x):
        return torch.ops.higher_order.cond(x.sum() > 0, lambda y: (y.sin(),), lambda y: (y.cos(),), (x,))[0].exp()

    plan = checked(fn, X, capability=refusing(refused))
    inside = [node for part in plan.partitions for node in part.nodes if node.op == "get_attr"]
    assert (len(plan.partitions), len(inside)) == ((2, 0) if refused == "cond" else (1, 2))
    assert all(node.op != "get_attr" for part in plan.partitions for node in part.inputs)


def test_replayable_nodes_never_cross_a_boundary():
    def fn(x):
        top, bottom = x.sin().t().split([1, 2])
        return twice(top.cos()) + bottom, twice(top), bottom

    plan = checked(fn, X, replayable=is_view)
    assert contents(plan) == [
        ["sin", "t", "split_with_sizes", "operator", "cos"],
        ["t", "split_with_sizes", "operator", "add"],
    ]
    assert names(plan.partitions[0].outputs) == ["sin", "cos"]
    assert len(plan.refusals) == 2


def test_replayable_nodes_form_no_partition_unless_refused_ones_cut():
    plan = checked(lambda x: twice(twice(x).t()).t(), X, replayable=is_view)
    assert (plan.partitions, len(plan.refusals)) == ((), 2)
    plan = checked(lambda x: x.sin().t().cos(), X, capability=refusing("t"), replayable=is_view)
    assert contents(plan) == [["sin"], ["cos"]]


def test_input_updates_of_a_functional_graph_add_no_partition():
    plans = []

    def compiler(module, _):
        plans.append(partition(module, refusing("copy_"), replayable=is_view))
        return plans[-1].split()

    def fn(a, b):
        a.t().add_(b.t())
        b.mul_(a.shape[0])
        return (a + b).view(-1)

    backend = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
    ours, theirs = [X.clone(), X + 1], [X.clone(), X + 1]
    torch.testing.assert_close((torch.compile(fn, backend=backend, dynamic=True)(*ours), ours), (fn(*theirs), theirs))
    [plan] = plans
    [part] = plan.partitions
    assert names(plan.refusals) == ["copy_", "copy_"]
    assert not any(map(is_view, part.inputs + part.outputs))


def test_updating_one_input_does_not_hold_back_readers_of_another():
    def fn(a, b):
        a.copy_(a.sin())
        return b.cos().view(a.shape[0], -1)

    assert contents(checked(fn, X, X + 1, capability=refusing("copy_"))) == [["sin", "cos", "view"]]


def test_deep_graphs_need_no_recursion():
    graph = fx.Graph()
    node = graph.placeholder("x")
    for index in range(3000):
        node = graph.call_function(aten.t.default if index else aten.sin_.default, (node,))
    graph.output(graph.call_function(aten.cos.default, (node,)))
    plan = partition(fx.GraphModule({}, graph), refusing(), replayable=is_view)
    assert [len(part.nodes) for part in plan.partitions] == [3001]
    torch.testing.assert_close(plan.split()(X.clone()), X.sin().t().cos())


def test_bad_arguments_say_what_to_do():
    module = fx.symbolic_trace(lambda x: x.sin())
    with pytest.raises(TypeError, match="Trace the model"):
        partition(nn.ReLU(), refusing())
    with pytest.raises(TypeError, match="Return None for a supported node"):
        partition(module, lambda node: True)
    with pytest.raises(TypeError, match=r"forced_ops=\['sin'\]"):
        partition(module, refusing(), forced_ops="sin")
    with pytest.raises(ValueError, match="at least 1"):
        partition(module, refusing(), min_size=0)
