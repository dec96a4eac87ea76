"""The operands of one convolution."""

import math
from typing import NamedTuple

from jax import Array

from xla_backend.lowering.context import Context
from xla_backend.lowering.kernels.windows import Window


class Convolution(NamedTuple):
    """`x` is channels-last. `weight` is as torch stores it: outputs, inputs, then the window."""

    ctx: Context
    x: Array
    weight: Array
    window: Window
    groups: int = 1

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def positions(self) -> int:
        """In the whole batch."""
        return len(self.x) * math.prod(self.window.positions)

    @property
    def is_dense_on_cpu(self) -> bool:
        return self.ctx.on_cpu and self.groups == 1
