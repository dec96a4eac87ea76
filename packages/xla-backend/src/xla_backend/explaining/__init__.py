"""Why is this slow? What a call compiled, what fell back and what was copied."""

from xla_backend.explaining.listening import explain
from xla_backend.explaining.report import Copy, GraphBreak, Report, Step

__all__ = ["Copy", "GraphBreak", "Report", "Step", "explain"]
