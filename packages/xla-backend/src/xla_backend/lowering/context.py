"""What a lowering rule knows of the node that it lowers and of the program around it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from xla_backend.lowering.dtypes import JAX_DTYPES
from xla_backend.lowering.layout import Layouts
from xla_backend.lowering.simplifier import Seal
from xla_backend.nodes import tensors_in


@dataclass(frozen=True)
class Target:
    """What a program is lowered for."""

    platform: str = "cpu"
    # On the CPU the default is already full precision, and asking for more selects a far slower matrix-vector kernel.
    matmul_precision: lax.Precision = lax.Precision.DEFAULT
    conv_precision: lax.Precision = lax.Precision.DEFAULT
    is_tuned: bool = True
    """False for another compiler, which gets each operator in its plainest form."""
    has_fast_bfloat16: bool = True
    """False where products in bfloat16 are emulated, and slower than those in float32."""

    @classmethod
    def for_cpu(cls) -> Self:
        return cls(has_fast_bfloat16=torch.backends.cpu.get_cpu_capability() != "AVX2")

    @classmethod
    def for_cuda(cls, *, is_tuned: bool = True) -> Self:
        """XLA's default for float32 on a GPU is TF32, which torch uses only where its settings say so."""
        settings = (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
        matmul, conv = (lax.Precision.DEFAULT if setting == "tf32" else lax.Precision.HIGHEST for setting in settings)
        return cls("cuda", matmul, conv, is_tuned)

    @property
    def on_cpu(self) -> bool:
        return self.is_tuned and self.platform == "cpu"


class RandomStream:
    """SplitMix64 over a counter: a few multiplications an element, which fuse into whatever uses them."""

    def __init__(self, seed: Array) -> None:
        self.seed = seed
        self._drawn = 0

    def bits(self, shape: Sequence[int]) -> Array:
        """Fresh uniform uint64 values."""
        count = math.prod(shape)
        counter = lax.iota(np.uint64, count).reshape(shape) + np.uint64(self._drawn)
        self._drawn += count
        state = self.seed + counter * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return state ^ (state >> np.uint64(31))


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
    random: RandomStream | None = None
    seal: Seal = field(default_factory=Seal)
    checks: list[Array] = field(default_factory=list)
    patches: dict[int, Patch] = field(default_factory=dict)
    """By the `id` of their results, for readers that can do without a rebuilt array."""
    constants: set[fx.Node] = field(default_factory=set)
    """The nodes that depend on no input, whose values XLA may know."""

    def __post_init__(self) -> None:
        self.layouts = Layouts(is_tuned=self.target.on_cpu)

    def passed(self) -> Array:
        """Whether every check so far holds."""
        return functools.reduce(jnp.logical_and, self.checks, jnp.asarray(True))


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

    def check(self, condition: Array) -> None:
        """Fail the call, as eager would, unless every element of `condition` is true."""
        self.scope.checks.append(jnp.all(condition))

    def random_bits(self, shape: Sequence[int]) -> Array:
        assert self.scope.random, "only operators tagged nondeterministic_seeded may draw random numbers"
        return self.scope.random.bits(shape)

    def map(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply an elementwise function without disturbing the operands' order in memory."""
        return self.layouts.map(function, *operands)
