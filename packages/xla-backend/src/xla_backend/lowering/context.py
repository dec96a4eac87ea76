"""What a lowering rule knows of the node that it lowers and of the program around it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from torch import fx

from xla_backend.graph.nodes import describe, tensors_in
from xla_backend.lowering import tuning
from xla_backend.lowering.barriers import Seal, barrier
from xla_backend.lowering.checks import Check
from xla_backend.lowering.dtypes import JAX_DTYPES
from xla_backend.lowering.layout import Layouts
from xla_backend.lowering.methods import Tuner
from xla_backend.lowering.random_bits import RandomStream
from xla_backend.lowering.target import Target


class Patch(NamedTuple):
    """`result` is `base` with the slice at `position` along `axis` replaced by `row`."""

    result: Array
    base: Array
    axis: int
    position: Array
    row: Array


@dataclass
class Scope:
    """The state of lowering one graph."""

    target: Target
    seal: Seal
    random: RandomStream | None = None
    tuner: Tuner | None = None
    checks: list[tuple[Array, Check]] = field(default_factory=list)
    """Each with whether it holds."""
    patches: dict[int, Patch] = field(default_factory=dict)
    """By the `id` of their results, for readers that can do without a rebuilt array."""
    winograd_filters: dict[int, tuple[Array, Array, Array]] = field(default_factory=dict)
    """By the `id` of a frozen weight: itself, its transform, and whether that may be used."""
    arrays: dict[fx.Node, Any] = field(default_factory=dict)
    """Of the nodes so far, for a rule that can do without the steps that made an operand."""
    constants: set[fx.Node] = field(default_factory=set)
    """The nodes that depend on no input, whose values XLA may know."""

    def __post_init__(self) -> None:
        self.layouts = Layouts(self.target)

    def passed(self) -> Array:
        """Whether every check so far holds."""
        return functools.reduce(jnp.logical_and, (holds for holds, _ in self.checks), jnp.asarray(True))


class Context:
    """The first argument of every rule. The rule's results are cast and broadcast to the node's fake values."""

    def __init__(self, node: fx.Node, scope: Scope) -> None:
        self.node = node
        self.scope = scope
        self.target = scope.target
        self.layouts = scope.layouts
        self.seal = scope.seal

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for tensor in tensors_in(self.node)]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result."""
        return self.shapes[0]

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the first result."""
        return JAX_DTYPES[tensors_in(self.node)[0].dtype]

    @property
    def on_cpu(self) -> bool:
        return self.target.on_cpu

    def wants(self, index: int) -> bool:
        """Whether the graph reads this result of an operator that has several."""
        return any(user.args[1] == index for user in self.node.users)

    def check(
        self,
        condition: Array | bool,
        error: type[Exception] = RuntimeError,
        problem: str = "a value is out of range",
        *,
        depends_on: Sequence[Any] | None = None,
        valid: range | None = None,
        is_catchable: bool = False,
    ) -> None:
        """Fail the call with this error, as eager would, unless every element of `condition` is true.

        The last three are as in `Check`. They decide whether a runtime must wait for the answer.
        """
        if isinstance(condition, Array) or not np.all(condition):
            operands = self.node.all_input_nodes if depends_on is None else depends_on
            nodes = [operand for operand in operands if isinstance(operand, fx.Node)]
            check = Check(error, f"{problem}, in {describe(self.node)}", nodes, valid, is_catchable)
            self.scope.checks.append((jnp.all(condition), check))

    def random_bits(self, shape: Sequence[int], width: int = 64, order: Sequence[int] | None = None) -> Array:
        assert self.scope.random, "only operators tagged nondeterministic_seeded may draw random numbers"
        return self.scope.random.bits(shape, width, order)

    def kernel_boundary(self, array: Array) -> Array:
        """A `barrier` in the array's present order in memory, if it is large and the target is the CPU."""
        if not self.on_cpu or array.size < tuning.MIN_KERNEL_BOUNDARY_SIZE:
            return array
        order = self.layouts.order(array)
        return self.layouts.restore(barrier(self.layouts.permute(array, order)), order)

    def map(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply an elementwise function without disturbing the operands' order in memory."""
        return self.layouts.map(function, *operands)
