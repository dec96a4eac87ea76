"""Move tensors between torch and another array runtime, without a copy where that is safe."""

from xla_transfer._binder import Binder
from xla_transfer._layout import Layout, dense_order
from xla_transfer._move import move
from xla_transfer._realign import realign, rehome
from xla_transfer._target import NUMPY, Target
from xla_transfer._to_array import to_array
from xla_transfer._to_torch import to_torch
from xla_transfer._transfer import CopyRequiredError, Route, Transfer

__all__ = [
    "NUMPY",
    "Binder",
    "CopyRequiredError",
    "Layout",
    "Route",
    "Target",
    "Transfer",
    "dense_order",
    "move",
    "realign",
    "rehome",
    "to_array",
    "to_torch",
]
