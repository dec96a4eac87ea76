"""Rules for the operators that keep elements apart: pointwise ones, views, slices and lookups."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import fx

from xla_backend.padding.axes import Axis, Size, regroup
from xla_backend.padding.masks import Editor
from xla_backend.padding.rules.table import Claim, pads, resized
from xla_backend.padding.site import Site

aten = torch.ops.aten


@pads(
    "_to_copy alias clone copy.default detach fill.Scalar fill.Tensor lift_fresh_copy.default "
    "empty_like full_like ones_like zeros_like elu gelu hardtanh leaky_relu masked_fill where.self "
    "zero.default complex.default polar.default hardshrink_backward.default true_divide.Scalar _masked_scale.default"
)
def pointwise(site: Site) -> list[Axis]:
    return site.broadcast(*map(site.axes, site.tensors()))


@pads("div floor_divide fmod remainder")
def _divide(site: Site) -> Claim:
    # An integer division checks its divisor, padding and all.
    if site.given["other"] in site.tensors() and not site.dtype(site.node).is_floating_point:
        site.mask("other", None, 1)
    return pointwise(site)


@pads(
    "empty.memory_format empty_permuted.default empty_strided.default full.default ones.default zeros.default "
    "new_empty new_full new_ones new_zeros"
)
def _create(site: Site) -> Claim:
    site.handled.add("stride")
    return site.usual_axes(site.shape)


@pads("arange")
def _arange(site: Site) -> Claim:
    site.number("end")
    return ()


@pads("expand.default")
def _expand(site: Site) -> Claim:
    axes = site.broadcast(site.axes("self"), [(1,)] * len(site.shape))
    return [usual if axis == (1,) else axis for axis, usual in zip(axes, site.usual_axes(site.shape), strict=True)]


@pads("view.default _unsafe_view.default squeeze unsqueeze.default")
def _view(site: Site) -> Claim:
    axes = regroup(site.axes("self"), site.shape, site.padded)
    site.require(axes is not None, "it regroups a changing dimension, which would mix padding with real elements")
    return axes or ()


@pads("permute.default")
def _permute(site: Site) -> Claim:
    return [site.axes("self")[dim] for dim in site.given["dims"]]


@pads("t.default transpose.int")
def _transpose(site: Site) -> Claim:
    axes, first, second = list(site.axes("self")), site.given.get("dim0", 0), site.given.get("dim1", -1)
    axes[first], axes[second] = axes[second], axes[first]
    return axes


@pads("tril.default triu.default")
def _triangle(site: Site) -> Claim:
    for axis in site.axes("self")[-2:]:
        site.unmerged(axis)
    return site.axes("self")


def _apart_from(dims_of: Callable[[Site], int | Sequence[int]], site: Site) -> Claim:
    """An operator that treats every slice across the other dimensions alike."""
    dims = site.dims("self", dims_of(site))
    site.untouched("self", dims)
    return resized(site.axes("self"), dims)


for _names, _dims_of in {
    "sort.default sort.stable topk.default cummax.default cummin.default": lambda site: site.given["dim"],
    "split.Tensor split_with_sizes.default unsafe_split.Tensor": lambda site: site.given["dim"],
    "roll.default": lambda site: site.given["dims"],
    "reflection_pad1d.default replication_pad1d.default": lambda site: -1,
    "reflection_pad2d.default replication_pad2d.default adaptive_max_pool2d.default": lambda site: (-2, -1),
    "avg_pool2d.default _adaptive_avg_pool2d.default upsample_nearest2d.default": lambda site: (-2, -1),
    "avg_pool3d.default max_pool3d_with_indices.default": lambda site: (-3, -2, -1),
}.items():
    pads(_names)(functools.partial(_apart_from, _dims_of))


@pads("unbind.int")
def _unbind(site: Site) -> Claim:
    site.untouched("self", [site.given["dim"]])
    return without(site.axes("self"), site.given["dim"])


@pads("repeat.default")
def _repeat(site: Site) -> Claim:
    repeats = site.number("repeats")
    axes = site.broadcast(site.axes("self"), [(1,)] * len(repeats))
    for axis, count in zip(axes, repeats, strict=True):
        site.require(count == 1 or not site.is_padded(axis), "it repeats a changing dimension")
    return [axis if count == 1 else None for axis, count in zip(axes, repeats, strict=True)]


@pads("constant_pad_nd.default")
def _constant_pad(site: Site) -> Claim:
    axes, widths = site.axes("self"), site.number("pad")
    site.require(not site.is_padded(*widths[::2]), "the width of what it puts in front changes")
    dims = [len(axes) - 1 - pair for pair in range(len(widths) // 2) if widths[2 * pair : 2 * pair + 2] != [0, 0]]
    for dim in dims:
        site.unmerged(axes[dim])
    site.require(not isinstance(site.given["value"], fx.Node), "its fill value changes")
    site.mask("self", dims, site.given["value"])
    return resized(axes, dims)


def without(axes: Sequence[Axis], dim: int) -> list[Axis]:
    return [axis for each, axis in enumerate(axes) if each != dim % len(axes)]


@pads("slice.Tensor")
def _slice(site: Site) -> Claim:
    axes, (dim,) = site.axes("self"), site.dims("self", site.given["dim"])
    start, end, step, length = site.number("start") or 0, site.number("end"), site.given["step"], site.shape[dim]
    if not site.is_padded(axes[dim], start, end):
        return resized(axes, [dim])
    if (start, step, length) == (0, 1, math.prod(axes[dim])):
        site.edit(lambda edit: edit.commit(edit(aten.alias.default, edit["self"])))
        return axes
    _cut(site, dim, start, length, step)
    return resized(axes, [dim])


@pads("select.int")
def _select(site: Site) -> Claim:
    axes, (dim,) = site.axes("self"), site.dims("self", site.given["dim"])
    if site.is_padded(axes[dim], index := site.number("index")):
        site.within(index, axes[dim])
        _cut(site, dim, index, 1, 1)
    return without(axes, dim)


def _cut(site: Site, dim: int, start: Size, length: Size, step: int) -> None:
    size = site.unmerged(site.axes("self")[dim])
    site.require(isinstance(step, int), "its step changes")

    def cut(edit: Editor) -> None:
        count, last = edit.padded(length), edit.padded(size) - 1
        if isinstance(start, int) and 0 <= start <= last - (count - 1) * step:
            edit.finish(edit(aten.slice.Tensor, edit["self"], dim, start, start + count * step, step))
            return
        # The start moves with the true size, or the bucket reaches past the end, as it may in a table of positions.
        window = edit.window(edit.true(start), edit.true(size), count, step, edit.device)
        edit.finish(edit(aten.index_select.default, edit["self"], dim, edit(aten.clamp.default, window, None, last)))

    site.edit(cut, start, size)


@pads("flip.default")
def _flip(site: Site) -> Claim:
    axes, dims = site.axes("self"), site.dims("self", site.given["dims"]) if site.given["dims"] else []
    sizes = {dim: site.unmerged(axes[dim]) for dim in site.padded_among(axes, dims)}

    def flip(edit: Editor) -> None:
        x = edit(aten.flip.default, edit["self"], [dim for dim in dims if dim not in sizes])
        for dim, size in sizes.items():
            ends = edit(aten.sub.Tensor, edit.true(size), edit.arange(edit.padded(size), edit.device))
            x = edit(aten.index_select.default, x, dim, edit(aten.clamp.default, edit(aten.sub.Tensor, ends, 1), 0))
        edit.finish(x)

    if sizes:
        site.edit(flip, *sizes.values())
    return axes


@pads("cat.default")
def _cat(site: Site) -> Claim:
    dim = site.given["dim"] % len(site.shape)
    # An empty vector may be joined to a tensor of any rank.
    parts = {index: axes for index, part in enumerate(site.given["tensors"]) if (axes := site.axes(part)) != [(0,)]}
    others = site.broadcast(*(without(axes, dim) for axes in parts.values()))
    sizes = {index: site.unmerged(axes[dim]) for index, axes in parts.items()}

    def close_gaps(edit: Editor) -> None:
        """Write each part again, where the real elements before it end."""
        tensors, dtype = edit["tensors"], edit.node.meta["val"].dtype
        joined, offset = edit(aten.cat.default, tensors, dim), edit.scalar(0, torch.int64)
        for place, (index, size) in enumerate(sizes.items()):
            if site.is_padded(*list(sizes.values())[:place]):
                window = edit(aten.add.Tensor, edit.arange(edit.padded(size), edit.device), offset)
                joined = edit(aten.index_copy.default, joined, dim, window, edit.cast(tensors[index], dtype))
            offset = edit(aten.add.Tensor, offset, edit.true(size))
        edit.finish(joined)

    if site.is_padded(*list(sizes.values())[:-1]):
        site.edit(close_gaps, *sizes.values())
    return [*others[:dim], None, *others[dim:]]


def guard_index(site: Site, name: str, axis: Axis, slot: int | None = None) -> None:
    """Make an index's padding pass the range check, and its real elements fail it exactly when eager's do.

    `slot` picks one of a list of indices. Only those may count from the end.
    """
    index = site.given[name] if slot is None else site.given[name][slot]
    site.require(site.dtype(index) in (torch.int32, torch.int64), "it selects by a mask")
    axes, size = site.axes(index), site.unmerged(axis)
    crossed = site.padded_among(axes)

    def guarded(edit: Editor, index: fx.Node) -> fx.Node:
        index = edit.masked(index, axes, crossed, 0)
        if not site.is_padded(size):
            return index
        return guarded_index(edit, index, size, slot is not None, edit.padded(size))

    def guard(edit: Editor) -> None:
        if slot is None:
            edit.update(**{name: edit.unrepeated(edit[name], crossed, lambda index: guarded(edit, index))})
        else:
            edit.update(**{name: [guarded(edit, each) if at == slot else each for at, each in enumerate(edit[name])]})

    site.edit(guard, size, *(axes[dim] for dim in crossed))


def guarded_index(edit: Editor, index: fx.Node, size: Size, wraps: bool, invalid: int) -> fx.Node:
    """Counted from the start, and `invalid` wherever it lies outside the true size."""
    index = edit.cast(index, torch.int64)
    index = edit.from_start(index, edit.true(size)) if wraps else index
    inside = edit(
        aten.logical_and.default, edit(aten.ge.Scalar, index, 0), edit(aten.lt.Tensor, index, edit.true(size))
    )
    return edit(aten.where.self, inside, index, edit.scalar(invalid, torch.int64))


@pads("embedding.default")
def _embedding(site: Site) -> Claim:
    rows, columns = site.axes("weight")
    guard_index(site, "indices", rows)
    return [*site.axes("indices"), columns]


@pads("index_select.default")
def _index_select(site: Site) -> Claim:
    axes = list(site.axes("self"))
    site.require(axes, "it indexes a scalar")
    guard_index(site, "index", axes[site.given["dim"]])
    axes[site.given["dim"]] = (site.axes("index") or [(1,)])[0]
    return axes


@pads("gather.default")
def _gather(site: Site) -> Claim:
    axes, index, dim = site.axes("self"), site.axes("index"), site.given["dim"]
    site.require(len(axes) == len(index), "it indexes a scalar")
    for pair in zip(without(axes, dim), without(index, dim), strict=True):
        site.same(*pair)
    guard_index(site, "index", axes[dim])
    return index


@pads("index.Tensor _unsafe_index.Tensor")
def _index(site: Site) -> Claim:
    for dim, index in enumerate(site.given["indices"]):
        if index is not None:
            guard_index(site, "indices", site.axes("self")[dim], slot=dim)
    return indexed_axes(site)[1]


def indexed_axes(site: Site) -> tuple[list[Axis], list[Axis]]:
    """Of the indices once they are broadcast, and of `self[indices]`."""
    axes, indices = site.axes("self"), site.given["indices"]
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    picked = site.broadcast(*(site.axes(indices[dim]) for dim in dims))
    kept = [axis for dim, axis in enumerate(axes) if dim not in dims]
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    return picked, [*kept[:place], *picked, *kept[place:]]
