import pytest
import torch
import xla_backend


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    xla_backend.reset_stats()
    torch.manual_seed(0)
