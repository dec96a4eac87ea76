"""`xla_backend.lower` on xla tensors."""

import json

import pytest
import torch
import xla_backend
from torch import nn

torch_xla = pytest.importorskip("torch_xla")
metrics = pytest.importorskip("torch_xla.debug.metrics")


def model_and_ids():
    return nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.LayerNorm(4)).eval(), torch.tensor([[1, 4]])


def test_the_program_matches_eager_and_its_signature():
    model, ids = model_and_ids()
    expected = model(ids).detach()
    torch_xla.sync(wait=True)
    metrics.clear_all()
    lowered = xla_backend.lower(model.to("xla"), ids.to("xla"))
    assert not {"CompileTime", "ExecuteTime"} & set(metrics.metric_names())

    weights = model.state_dict()
    operands = [weights.get(entry.name, ids.to("xla")) for entry in lowered.signature.inputs]
    result, passed = torch_xla._XLAC._run_stablehlo(lowered.stablehlo_bytecode, operands)
    torch.testing.assert_close(result.cpu(), expected)
    assert passed.item() is True


def test_every_form_is_named_and_repeats():
    model, ids = model_and_ids()
    first, second = (xla_backend.lower(model.to("xla"), ids.to("xla")) for _ in range(2))
    assert (first.hlo_proto, first.stablehlo_bytecode) == (second.hlo_proto, second.stablehlo_bytecode)
    assert first.hlo_text.startswith("HloModule Sequential")
    assert json.loads(first.hlo_json)["name"].startswith("Sequential")
    assert "stablehlo.gather" in first.stablehlo_text


def test_a_random_program_takes_a_seed():
    lowered = xla_backend.lower(lambda x: x + torch.rand_like(x), torch.ones(3).to("xla"))
    assert sorted(entry.role for entry in lowered.signature.inputs) == ["input", "rng_state"]
