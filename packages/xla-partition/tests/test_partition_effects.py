"""Effects that random graphs do not reach."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from xla_partition import matches_op, partition

aten = torch.ops.aten


def plan_for(module, *refused):
    return partition(module, lambda node: "no kernel" if matches_op(node, refused) else None)


def targets(plan):
    return [[node.target for node in part.nodes] for part in plan.partitions]


def test_random_ops_keep_their_order_only_among_themselves():
    def fn(x):
        return torch.rand_like(x), torch.randn_like(x), x.sin(), torch.rand_like(x)

    plan = plan_for(make_fx(fn)(torch.ones(3)), "randn_like")
    assert targets(plan) == [[aten.rand_like.default, aten.sin.default], [aten.rand_like.default]]


def test_attention_without_dropout_is_not_random():
    def fn(x):
        return F.scaled_dot_product_attention(torch.sin(x), x, x), torch.rand_like(x)

    assert len(plan_for(fx.symbolic_trace(fn), "scaled_dot_product_attention").partitions) == 1


def test_a_random_body_makes_a_higher_order_op_random():
    def fn(flag, x):
        noise = torch.rand_like(x)
        chosen = torch.ops.higher_order.cond(flag, lambda y: (torch.rand_like(y),), lambda y: (y + 1,), (x,))
        return noise, chosen[0]

    args = torch.tensor(True), torch.ones(3)
    host = plan_for(make_fx(fn)(*args), "cond").split()
    steps = [node.target for node in host.graph.nodes]
    assert steps.index("partition_0") < steps.index(torch.ops.higher_order.cond)


@pytest.mark.parametrize("refused", ["_assert_async", "add_"])
def test_a_failed_check_stops_a_later_write(refused):
    def fn(x, y):
        aten._assert_async.msg(y.sum() > 0, "not positive")
        x.add_(1)

    x = torch.zeros(3)
    host = plan_for(make_fx(fn, tracing_mode="fake")(x, torch.ones(3)), refused).split()
    with pytest.raises(RuntimeError, match="not positive"):
        host(x, -torch.ones(3))
    assert x.tolist() == [0, 0, 0]


@pytest.mark.parametrize("refused", [(), ("add_",)])
def test_a_failed_size_assertion_stops_a_later_write(refused):
    graph = fx.Graph()
    x = graph.placeholder("x")
    size = graph.call_function(aten.sym_size.int, (graph.call_function(aten.sin.default, (graph.placeholder("y"),)), 0))
    size.meta["val"] = 1
    graph.call_function(aten._assert_scalar.default, (size, "empty"))
    graph.output(graph.call_function(aten.add_.Scalar, (x, 1)))
    counter = torch.zeros(())
    with pytest.raises(RuntimeError, match="empty"):
        plan_for(fx.GraphModule({}, graph), *refused).split()(counter, torch.ones(0))
    assert counter == 0


def test_a_size_is_taken_before_the_shape_changes():
    graph = fx.Graph()
    sin = graph.call_function(aten.sin.default, (graph.placeholder("x"),))
    size = graph.call_function(aten.sym_size.int, (sin, 0))
    size.meta["val"] = 2
    graph.call_function(aten.t_.default, (sin,))
    graph.output(size)
    assert plan_for(fx.GraphModule({}, graph)).split()(torch.ones(2, 5)) == 2


def test_nothing_moves_across_a_change_of_grad_mode():
    graph = fx.Graph()
    x = graph.placeholder("x")
    before = graph.call_function(torch.sin, (x,))
    graph.call_function(torch.set_grad_enabled, (False,))
    during = graph.call_function(torch.cos, (x,))
    graph.call_function(torch.set_grad_enabled, (True,))
    graph.output((before, during))
    results = plan_for(fx.GraphModule({}, graph), "set_grad_enabled").split()(torch.ones(1, requires_grad=True))
    assert [result.requires_grad for result in results] == [True, False]


@pytest.mark.parametrize(
    "trace",
    [lambda fn, *_: fx.symbolic_trace(fn), lambda fn, *args: make_fx(fn, tracing_mode="fake")(*args)],
    ids=["functional", "aten"],
)
def test_batch_norm_writes_its_running_statistics(trace):
    def fn(x, mean, variance):
        before = mean + 1
        return before, F.batch_norm(x, mean, variance, training=True), mean + 1

    def args():
        return torch.arange(6.0).view(2, 3), torch.zeros(3), torch.ones(3)

    host = plan_for(trace(fn, *args()), "batch_norm", "native_batch_norm").split()
    torch.testing.assert_close(host(*args()), fn(*args()))


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
def test_inputs_that_shared_memory_when_traced_stay_ordered(tracing_mode):
    def fn(a, b):
        before = b.sin()
        a.add_(1)
        return before, b.sin()

    def args():
        base = torch.zeros(4)
        return base[:3], base[1:]

    host = plan_for(make_fx(fn, tracing_mode=tracing_mode)(*args()), "add_").split()
    torch.testing.assert_close(host(*args()), fn(*args()))
