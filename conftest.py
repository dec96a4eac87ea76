import importlib.util
import os

import pytest
import torch

# Tests count compiles, so they share no disk cache with each other or with the user.
os.environ["XLA_BACKEND_CACHE_DIR"] = ""
os.environ.setdefault("PJRT_DEVICE", "CPU")

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
if importlib.util.find_spec("torch_xla"):
    import torch_xla

    # Autograd starts its device threads once, so the device has to exist before any test runs a backward pass.
    torch_xla.device()
    DEVICES.append("xla")


@pytest.fixture(params=DEVICES)
def device(request):
    """Each kind of device that is here."""
    return request.param


@pytest.fixture(autouse=True)
def dynamo_defaults(request):
    """Importing torch_xla changes these for the whole process, and only its own users should see that."""
    uses_torch_xla = "lazy" in request.path.name or request.node.name.endswith("xla]") or "[xla-" in request.node.name
    with torch._dynamo.config.patch(
        {} if uses_torch_xla else {"automatic_dynamic_shapes": True, "specialize_float": False}
    ):
        yield
