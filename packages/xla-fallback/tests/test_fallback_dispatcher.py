"""Placement, counting and FX, none of which needs a second device."""

import copy
import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects
from xla_fallback import Dispatcher

aten = torch.ops.aten
CPU = torch.device("cpu")

library = torch.library.Library("fallback_dispatcher_test", "DEF")
for name, keys in {"both": ["CPU", "CUDA"], "cpu_only": ["CPU"], "cuda_only": ["CUDA"]}.items():
    library.define(f"{name}(Tensor x) -> Tensor")
    for key in keys:
        library.impl(name, torch.clone, key)
library.define("bump(Tensor(a!) x) -> ()")
library.impl("bump", lambda x: (x.add_(1), None)[1], "CPU")
custom = torch.ops.fallback_dispatcher_test
_register_effectful_op(custom.cpu_only.default, _EffectType.ORDERED)


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    monkeypatch.delenv("XLA_FALLBACK_CPU", raising=False)


@pytest.mark.parametrize(
    ("op", "device", "options", "expected", "reason"),
    [
        (custom.both.default, "cpu", {}, "cpu", "are on cpu"),
        (custom.both.default, "meta", {"device": "cpu"}, "meta", "are on meta"),
        (custom.both.default, "cuda:1", {}, "cuda:1", "can run it"),
        (aten.linear.default, "cuda", {}, "cuda", "can run it"),
        (torch.sin, "cuda", {}, "cuda", "can run it"),
        (custom.cpu_only.default, "cuda", {}, "cpu", "no cuda kernel"),
        (custom.both.default, "cuda", {"device": "cpu"}, "cpu", "set to the CPU"),
        (custom.cuda_only.default, "cuda", {"device": "cpu"}, "cuda", "no cpu kernel"),
        (aten._local_scalar_dense.default, "cuda", {}, "cpu", "forced"),
        (aten.linear.default, "cuda", {"cpu_ops": ["aten.linear"]}, "cpu", "forced"),
        (aten.linear.default, "cuda", {"cpu_ops": [aten.linear.default]}, "cpu", "forced"),
        (aten.linear.default, "cuda", {"cpu_ops": [aten.linear.out]}, "cuda", "can run it"),
        (aten.sin.default, "xla:0", {}, "cpu", "no kernels for xla"),
        (aten.view.default, "xla:0", {}, "xla:0", "view"),
        (aten.t_.default, "xla:0", {}, "xla:0", "view"),
        (torch.ops.higher_order.cond, "xla:0", {}, "xla:0", "subgraphs"),
    ],
)
def test_placement(op, device, options, expected, reason):
    placement = Dispatcher(**options).placement(op, device)
    assert placement.device == torch.device(expected)
    assert reason in placement.reason


def test_the_environment_sets_only_the_default(monkeypatch):
    monkeypatch.setenv("XLA_FALLBACK_CPU", "1")
    assert Dispatcher().placement(custom.both.default, "cuda").device == CPU
    assert Dispatcher(device="auto").placement(custom.both.default, "cuda").device != CPU
    monkeypatch.setenv("XLA_FALLBACK_CPU", "maybe")
    with pytest.raises(ValueError, match="XLA_FALLBACK_CPU"):
        Dispatcher()


def test_runs_are_counted_and_reported_by_name():
    runs, x = [], torch.ones(2)
    dispatcher = Dispatcher(on_run=lambda *run: runs.append(run))
    assert torch.equal(dispatcher.run(aten.sin.default, x), x.sin())
    assert dispatcher.run(aten.add_.Tensor, x, x, alpha=2) is x
    assert dispatcher.run(aten.sin.default, x.to("meta")).is_meta
    assert dispatcher.run(operator.add, 1, 2) == 3
    assert dispatcher.counts() == {"aten.sin.default": 2, "aten.add_.Tensor": 1, "operator.add": 1}
    assert [device.type for _, device in runs] == ["cpu", "cpu", "meta", "cpu"]
    dispatcher.reset()
    assert dispatcher.counts() == {}


def test_counts_are_exact_under_threads():
    dispatcher, x = Dispatcher(), torch.ones(2)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: dispatcher.run(aten.sin.default, x), range(2000)))
    assert dispatcher.counts() == {"aten.sin.default": 2000}


def test_wrappers_count_as_the_operator_that_they_wrap():
    dispatcher, x = Dispatcher(), torch.zeros(2)
    assert dispatcher.run(auto_functionalized, custom.bump.default, x=x)[1].tolist() == [1, 1]
    assert dispatcher.run(with_effects, torch.empty(0), custom.cpu_only.default, x)[1].tolist() == [0, 0]
    assert dispatcher.run(torch.ops.higher_order.cond, torch.tensor(True), torch.cos, torch.sin, (x,)).tolist() == [
        1,
        1,
    ]
    assert dispatcher.counts() == {str(custom.bump.default): 1, str(custom.cpu_only.default): 1, "higher_order.cond": 1}


def test_a_rewritten_graph_runs_and_keeps_its_side_effects():
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    graph.call_function(aten.cos.default, (x,))
    graph.call_function(aten.add_.Tensor, (x, 1))
    graph.call_function(aten._assert_scalar.default, (True, "never"))
    pair = graph.call_function(auto_functionalized, (custom.bump.default,), {"x": x})
    value = graph.call_function(operator.getitem, (pair, 1))
    value = graph.call_function(lambda t: t * 2, (value,))
    graph.output(graph.call_function(lambda t: t + 5, (value,)))
    module = torch.fx.GraphModule({}, graph)

    dispatcher = Dispatcher()
    for node in [node for node in graph.nodes if node.op == "call_function"] * 2:
        dispatcher.rewrite(node)
    module = copy.deepcopy(module)
    module.graph.eliminate_dead_code()
    module.recompile()

    argument = torch.zeros(1)
    assert (module(argument).item(), argument.item()) == (9, 1)
    counts = dispatcher.counts()
    assert counts["aten.add_.Tensor"] == counts["aten._assert_scalar.default"] == 1
    assert "aten.cos.default" not in counts


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Dispatcher(device="cuda"), ValueError, '"auto", "cpu" or None'),
        (lambda: Dispatcher(cpu_ops="aten.sin"), TypeError, "collection"),
        (lambda: Dispatcher().run("aten.sin"), TypeError, "callable"),
        (lambda: Dispatcher().rewrite(torch.fx.Graph().placeholder("x")), ValueError, "placeholder"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
