"""A program as StableHLO and HLO, with its signature, for a compiler of one's own."""

from xla_backend.exporting.exporter import lower
from xla_backend.exporting.lowered import Lowered
from xla_backend.exporting.signature import Input, Output, Role, Signature

__all__ = ["Input", "Lowered", "Output", "Role", "Signature", "lower"]
