"""Rules for the operators that write to some elements: by a slice, by indices or by a mask."""

import math

import torch
from torch import fx

from xla_backend.graph.nodes import packet_of
from xla_backend.padding.axes import Axis, Size
from xla_backend.padding.masks import Editor
from xla_backend.padding.rules.moving import guard_index, guarded_index, indexed_axes, without
from xla_backend.padding.rules.table import Claim, pads
from xla_backend.padding.site import Site

aten = torch.ops.aten


@pads("slice_scatter.default select_scatter.default slice_backward.default select_backward.default")
def _write_slice(site: Site) -> Claim:
    """A gradient is written into zeros."""
    has_base, is_select = "src" in site.given, "index" in site.given
    name = "src" if has_base else "grad_output"
    dim, source = site.given["dim"] % len(site.shape), list(site.axes(name))
    site.handled.add("input_sizes")
    if is_select:
        source.insert(dim, (1,))
        start, end, step = site.number("index"), None, 1
    else:
        start, end, step = site.number("start") or 0, site.number("end"), site.given["step"]
    along = site.axes("self")[dim] if has_base else (site.shape[dim],)
    others = site.broadcast(without(source, dim), *([without(site.axes("self"), dim)] if has_base else []))

    def write(edit: Editor) -> None:
        part = edit.cast(edit[name], site.dtype(site.node))
        part = edit(aten.unsqueeze.default, part, dim) if is_select else part
        spread, is_inside = _spread(edit, part, dim, size, start, length, step)
        is_inside = edit(aten.view.default, is_inside, [-1, *[1] * (len(source) - dim - 1)])
        base = edit["self"] if has_base else edit.scalar(0, site.dtype(site.node))
        edit.finish(edit(aten.where.self, is_inside, spread, base))

    if not is_select and (start, step, math.prod(source[dim])) == (0, 1, math.prod(along)):
        site.edit(lambda edit: edit.finish(edit(aten.clone.default, edit[name])))
        along = source[dim]
    elif site.is_padded(along, source[dim], start, end):
        size, length = site.unmerged(along), site.unmerged(source[dim])
        site.require(isinstance(step, int) and length != 0, "its step changes, or it writes nothing")
        if is_select:
            site.within(start, along)
        site.edit(write, size, start, length)
    return [*others[:dim], along, *others[dim:]]


def _spread(
    edit: Editor, part: fx.Node, dim: int, size: Size, start: Size, length: Size, step: int
) -> tuple[fx.Node, fx.Node]:
    """The part at its place along the whole dimension, and which positions of that it fills."""
    first = edit(aten.clamp.default, edit.from_start(edit.true(start), edit.true(size)), 0)
    offset = edit(aten.sub.Tensor, edit.arange(edit.padded(size), edit.device), first)
    index = edit(aten.div.Tensor_mode, offset, step, rounding_mode="floor")
    is_inside = edit(
        aten.logical_and.default, edit(aten.ge.Scalar, index, 0), edit(aten.lt.Tensor, index, edit.true(length))
    )
    if step > 1:
        is_inside = edit(
            aten.logical_and.default, is_inside, edit(aten.eq.Tensor, edit(aten.mul.Tensor, index, step), offset)
        )
    if length == 1:
        return part, is_inside
    if isinstance(start, int) and start >= 0 and step == 1:
        after = edit.padded(size) - start - edit.padded(length)
        return edit(
            aten.constant_pad_nd.default, part, [0, 0] * (part.meta["val"].ndim - dim - 1) + [start, after]
        ), is_inside
    return edit(
        aten.index_select.default, part, dim, edit(aten.clamp.default, index, 0, edit.padded(length) - 1)
    ), is_inside


def _divert(site: Site, dim: int, picked: list[Axis], slot: int | None = None) -> None:
    """Send what an index's padding would write to one more slice along `dim`, which is then cut off."""
    name, size = "index" if slot is None else "indices", site.unmerged(site.axes("self")[dim])
    wraps = slot is not None or packet_of(site.node) is aten.index_fill
    crossed = site.padded_among(picked)

    def divert(edit: Editor) -> None:
        base, index, spare = edit["self"], edit[name] if slot is None else edit[name][slot], edit.padded(size)

        def diverted(index: fx.Node) -> fx.Node:
            return edit.masked(guarded_index(edit, index, size, wraps, spare + 1), picked, crossed, spare)

        index = edit.unrepeated(index, crossed, diverted)
        if slot is not None:
            index = [index if at == slot else each for at, each in enumerate(edit[name])]
        longer = edit(aten.cat.default, [base, edit(aten.slice.Tensor, base, dim, 0, 1)], dim)
        edit.update(**{"self": longer, name: index})
        written = edit(edit.node.target, *edit.node.args, **edit.node.kwargs)
        edit.finish(edit(aten.slice.Tensor, written, dim, 0, spare))

    site.require(size != 0, "it writes to an empty tensor")
    if crossed or site.is_padded(size):
        site.edit(divert, size, *(picked[each] for each in crossed))


@pads("index_add.default index_copy.default index_reduce.default index_fill.int_Scalar index_fill.int_Tensor")
def _write_slices(site: Site) -> Claim:
    axes = site.axes("self")
    site.require(axes, "it indexes a scalar")
    dim, picked = site.given["dim"] % len(axes), site.axes("index")
    if "source" in site.given:
        site.broadcast(site.axes("source"), [*axes[:dim], *(picked or [(1,)]), *axes[dim + 1 :]])
    _divert(site, dim, picked)
    return axes


@pads("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add.default scatter_reduce.two")
def _scatter(site: Site) -> Claim:
    axes, picked = site.axes("self"), site.axes("index")
    site.require(len(axes) == len(picked) > 0, "it indexes a scalar")
    dim = site.given["dim"] % len(axes)
    pairs = [*zip(without(axes, dim), without(picked, dim), strict=True)]
    for pair in [*pairs, *(zip(picked, site.axes("src"), strict=True) if "src" in site.given else ())]:
        site.same(*pair)
    _divert(site, dim, picked)
    return axes


@pads("index_put.default _unsafe_index_put.default")
def _index_put(site: Site) -> Claim:
    axes, indices = site.axes("self"), site.given["indices"]
    first, *others = (dim for dim, index in enumerate(indices) if index is not None)
    if not others and site.dtype(indices[first]) == torch.bool:
        mask = site.axes(indices[first])
        site.broadcast(axes[first : first + len(mask)], mask)
        site.require(all(axis == (1,) for axis in site.axes("values")), "it selects by a mask")
        return axes
    site.require(site.dtype(indices[first]) in (torch.int32, torch.int64), "it selects by a mask")
    for dim in others:
        guard_index(site, "indices", axes[dim], slot=dim)
    picked, result = indexed_axes(site)
    site.broadcast(result, site.axes("values"))
    _divert(site, first, picked, slot=first)
    return axes


@pads("embedding_dense_backward.default")
def _embedding_backward(site: Site) -> Claim:
    site.require(not site.given["scale_grad_by_freq"], "it would count the padding's indices")
    site.handled.add("num_weights")
    indices, grad = site.axes("indices"), site.axes("grad_output")
    site.broadcast(indices, grad[:-1])
    site.mask("indices", None, 0)
    site.mask("grad_output", range(len(indices)), 0)
    return [None, grad[-1]]
