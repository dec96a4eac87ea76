"""What the backend raises and warns of."""

from collections.abc import Mapping
from typing import Self

from torch import fx
from xla_partition import Refusal

from xla_backend.graph.nodes import describe


class FallbackError(RuntimeError):
    """Part of a graph cannot run on XLA, and `strict` forbids running it in eager."""

    @classmethod
    def listing(cls, refusals: Mapping[fx.Node, Refusal], advice: str) -> Self:
        lines = dict.fromkeys(f"  {describe(node)}\n    because {refusal.reason}" for node, refusal in refusals.items())
        next_step = f"{advice}, or give them rules with xla_backend.register_lowering."
        return cls("\n".join(["These operators cannot run on XLA:", *lines, next_step]))


class FallbackWarning(UserWarning):
    """XLA rejected a partition, which now runs in eager."""
