"""Editing one bucket's graph: true sizes as operands, and masks made from them."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from xla_backend._compat._torch import fake_tensor, tree_map
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments, tensors_in
from xla_backend.graph.symbols import Valuation
from xla_backend.padding.axes import Axis, Size

aten = torch.ops.aten


class Bucket:
    """What the edits of one graph share. The graph gains a last input: the true sizes, as one int64 vector."""

    def __init__(self, graph: fx.Graph, operands: Iterable[Size], padded: Valuation, device: torch.device) -> None:
        self.padded = padded
        self.device = device
        self.positions = {size: position for position, size in enumerate(operands)}
        self.made: dict[Any, fx.Node] = {}
        if self.positions:
            with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
                self.true_sizes = graph.placeholder("true_sizes")
            self.true_sizes.meta["val"] = fake_tensor([len(self.positions)], [1], 0, torch.int64, device)


class Editor(Replacement):
    def __init__(self, node: fx.Node, bucket: Bucket) -> None:
        super().__init__(node, None)
        self.padded = bucket.padded
        self.device = bucket.device
        self._bucket = bucket

    def __getitem__(self, name: str) -> Any:
        return arguments(self.node)[name]

    def infer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Not under the fake mode: while it runs an operator, its tensors tell other threads the wrong device.
        args, kwargs = tree_map(_on_meta, (args, kwargs))
        result = op(*args, **kwargs)
        return fake_tensor(result.shape, result.stride(), 0, result.dtype, self.device)

    def true(self, size: Size) -> fx.Node:
        """A size's true value, as a 0-d tensor."""
        made = self._bucket.made
        if size not in made:
            made[size] = self(aten.select.int, self._bucket.true_sizes, 0, self._bucket.positions[size])
        return made[size]

    def count(self, axes: Iterable[Axis]) -> fx.Node:
        """How many real elements these axes span."""
        factors = (self.true(factor) for axis in axes for factor in axis)
        return functools.reduce(functools.partial(self, aten.mul.Tensor), factors)

    def scalar(self, value: float, dtype: torch.dtype) -> fx.Node:
        return self(aten.scalar_tensor.default, value, dtype=dtype, device=self.device)

    def masked(self, tensor: fx.Node, axes: Sequence[Axis], dims: Iterable[int], fill: float) -> fx.Node:
        """The tensor with `fill` for its padding. Multiplying by a mask would not do: padding may hold NaN."""
        for dim in dims:
            real = self._real(axes[dim])
            real = self(aten.view.default, real, [-1 if each == dim else 1 for each in range(len(axes))])
            tensor = self(aten.where.self, real, tensor, self.scalar(fill, tensor.meta["val"].dtype))
        return tensor

    def reshape(self, tensor: fx.Node, shape: Sequence[int]) -> fx.Node:
        if list(tensor.meta["val"].shape) == list(shape):
            return tensor
        dense = self(aten.clone.default, tensor, memory_format=torch.contiguous_format)
        return self(aten.view.default, dense, list(shape))

    def finish(self, *results: fx.Node) -> None:
        """Replace the node with these results, given the dtypes and shapes that its own have."""
        conformed = [
            self.reshape(self.cast(result, expected.dtype), expected.shape)
            for result, expected in zip(results, tensors_in(self.node), strict=False)
        ]
        if isinstance(self.node.meta["val"], torch.Tensor):
            self.commit(conformed[0])
            return
        for item in list(self.node.users):
            assert item.target is operator.getitem
            assert isinstance(item.args[1], int)
            Replacement(item, None).commit(conformed[item.args[1]])
        self.node.graph.erase_node(self.node)

    def _real(self, axis: Axis) -> fx.Node:
        """Along one axis, whether each element is real."""
        made = self._bucket.made
        if axis not in made:
            real = self(aten.lt.Tensor, self.arange(self.padded(axis[-1]), self.device), self.true(axis[-1]))
            if outer := axis[:-1]:
                both = self(aten.logical_and.default, self(aten.unsqueeze.default, self._real(outer), 1), real)
                real = self(aten.view.default, both, [-1])
            made[axis] = real
        return made[axis]


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value
