"""Run an ATen operator that an accelerator lacks on the best device that has a kernel."""

from xla_fallback._catch_all import Registration
from xla_fallback._dispatcher import Dispatcher
from xla_fallback._operator import FallbackError
from xla_fallback._placement import DEFAULT_CPU_OPS, Placement

__all__ = ["DEFAULT_CPU_OPS", "Dispatcher", "FallbackError", "Placement", "Registration"]
