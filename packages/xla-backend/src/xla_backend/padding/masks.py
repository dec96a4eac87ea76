"""Editing one bucket's graph: true sizes as operands, and masks made from them."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from xla_backend._compat._torch import OpOverload, fake_tensor, schema, tree_map
from xla_backend.graph.editing import Replacement
from xla_backend.graph.nodes import arguments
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

    def unrepeated(self, tensor: fx.Node, kept: Collection[int], change: Callable[[fx.Node], fx.Node]) -> fx.Node:
        """`change(tensor)`, still expanded wherever it was but along `kept`. Such an index picks whole slices."""
        value = tensor.meta["val"]
        repeated = [dim for dim, size in enumerate(value.shape) if size > 1 and not value.stride(dim)]
        if not (repeated := [dim for dim in repeated if dim not in kept]):
            return change(tensor)
        for dim in repeated:
            tensor = self(aten.slice.Tensor, tensor, dim, 0, 1)
        return self(aten.expand.default, change(tensor), list(value.shape))

    def reshape(self, tensor: fx.Node, shape: Sequence[int]) -> fx.Node:
        if list(tensor.meta["val"].shape) == list(shape):
            return tensor
        dense = self(aten.clone.default, tensor, memory_format=torch.contiguous_format)
        return self(aten.view.default, dense, list(shape))

    def beyond(self, tensor: fx.Node, dim: int, size: Size, fill: float) -> fx.Node:
        """The tensor with `fill` from this true size on, however long the dimension is."""
        value = tensor.meta["val"]
        real = self(aten.lt.Tensor, self.arange(value.shape[dim], self.device), self.true(size))
        real = self(aten.view.default, real, [-1, *[1] * (value.ndim - dim % value.ndim - 1)])
        return self(aten.where.self, real, tensor, self.scalar(fill, value.dtype))

    def true_positions(self, axis: Axis) -> fx.Node:
        """Where each element of a merged axis would be without the padding."""
        positions = self.arange(self.padded(axis[-1]), self.device)
        if outer := axis[:-1]:
            starts = self(aten.mul.Tensor, self.true_positions(outer), self.true(axis[-1]))
            grid = self(aten.add.Tensor, self(aten.unsqueeze.default, starts, 1), positions)
            return self(aten.view.default, grid, [-1])
        return positions

    def retarget(self, op: OpOverload, **more: Any) -> None:
        """Call another operator, with those of the node's arguments and of `more` that it takes."""
        given = {**more, **arguments(self.node)}
        self.node.target, self.node.args = op, ()
        self.node.kwargs = {formal.name: given[formal.name] for formal in schema(op).arguments}

    def refine(self, index: int, change: Callable[["Editor", fx.Node], fx.Node]) -> None:
        """Pass one of the node's results through `change`."""
        for item in [user for user in self.node.users if user.args[1] == index]:
            self.node.append(item)
            readers, after = set(item.users), Editor(item.next, self._bucket)
            item.replace_all_uses_with(change(after, item), readers.__contains__)
            self.emitted += after.emitted

    def finish(self, *results: fx.Node) -> None:
        """Replace the node with these results, given the dtypes and shapes that its own have."""
        if isinstance(self.node.meta["val"], torch.Tensor):
            self.commit(self._like(self.node, results[0]))
            return
        for item in list(self.node.users):
            assert item.target is operator.getitem
            assert isinstance(item.args[1], int)
            Replacement(item, None).commit(self._like(item, results[item.args[1]]))
        self.node.graph.erase_node(self.node)

    def _like(self, old: fx.Node, new: fx.Node) -> fx.Node:
        expected = old.meta["val"]
        return new if expected is None else self.reshape(self.cast(new, expected.dtype), expected.shape)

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
