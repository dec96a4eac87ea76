"""Hugging Face's `Trainer` and `Accelerator` take only the backends that Accelerate lists."""

import importlib


def register_with_accelerate() -> None:
    """Add "xla" to that list, for `torch_compile_backend="xla"` and `dynamo_backend="xla"`."""
    backends = importlib.import_module("accelerate.utils").DynamoBackend
    # Python has no public way to add to an enum.
    member = str.__new__(backends, "XLA")
    member._name_ = member._value_ = "XLA"
    backends._value2member_map_.setdefault("XLA", member)
