"""xla-partition and xla-fallback do not depend on each other, and must still name and match operators alike."""

import operator

import pytest
import torch
from xla_fallback import Dispatcher
from xla_partition import matches_op, op_name

aten = torch.ops.aten
NAMES = ["sin", "aten.sin", "aten::sin", "sin.default", "aten.sin.default", "aten.sin.out", "add", "add.Tensor", "cos"]


@pytest.mark.parametrize("op", [aten.sin.default, aten.sin.out, aten.add.Tensor, aten.add.Scalar], ids=str)
def test_a_listed_name_matches_the_same_operators(op):
    for name in (*NAMES, aten.sin, aten.sin.default):
        assert (Dispatcher(cpu_ops=[name]).placement(op, "cuda").device.type == "cpu") == matches_op(op, [name]), name


def test_counts_use_the_names_that_a_plan_shows():
    dispatcher, x = Dispatcher(), torch.ones(2)
    calls = {
        aten.sin.default: (x,),
        operator.add: (x, x),
        torch.ops.higher_order.cond: (torch.tensor(True), torch.cos, torch.sin, (x,)),
    }
    for op, args in calls.items():
        dispatcher.run(op, *args)
    assert list(dispatcher.counts()) == list(map(op_name, calls))
