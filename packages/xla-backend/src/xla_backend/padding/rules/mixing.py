"""Rules for the operators that combine elements: reductions, normalisations, products and attention."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import fx

from xla_backend.graph.geometry import highest, lowest
from xla_backend.graph.nodes import packet_of
from xla_backend.padding.axes import Axis
from xla_backend.padding.masks import Editor
from xla_backend.padding.rules.table import Claim, pads, resized
from xla_backend.padding.site import Site

aten = torch.ops.aten

_Neutral = Callable[[torch.dtype], float]


def _reduced_dims(site: Site) -> list[int]:
    return site.dims("self", site.given.get("dim"))


def _after_reduction(site: Site) -> Claim:
    axes, dims = site.axes("self"), _reduced_dims(site)
    if site.given.get("keepdim"):
        return resized(axes, dims)
    return [axis for dim, axis in enumerate(axes) if dim not in dims]


def _reduce(neutral: _Neutral, site: Site) -> Claim:
    site.mask("self", _reduced_dims(site), neutral(site.dtype("self")))
    return _after_reduction(site)


def _truth(neutral: _Neutral, site: Site) -> Claim:
    # Unlike other reductions, these take an empty list to mean no dimension.
    return site.axes("self") if site.given.get("dim") in ([], ()) else _reduce(neutral, site)


def _locate(neutral: _Neutral, site: Site) -> Claim:
    """A tie goes to the first position, and so never to padding."""
    axes, dims = site.axes("self"), _reduced_dims(site)
    for dim in dims:
        site.unmerged(axes[dim])
    site.untouched("self", dims[1:])
    return _reduce(neutral, site)


def _scan(neutral: _Neutral, site: Site) -> Claim:
    """The result keeps the dimension that it combines along."""
    site.mask("self", _reduced_dims(site), neutral(site.dtype("self")))
    return site.axes("self")


for _names, _rule, _neutral in [
    ("sum.default sum.dim_IntList", _reduce, lambda dtype: 0),
    ("prod.default prod.dim_int", _reduce, lambda dtype: 1),
    ("amax.default max.default", _reduce, lowest),
    ("amin.default min.default", _reduce, highest),
    ("any.default any.dim any.dims", _truth, lambda dtype: 0),
    ("all.default all.dim all.dims", _truth, lambda dtype: 1),
    ("argmax.default max.dim", _locate, lowest),
    ("argmin.default min.dim", _locate, highest),
    ("cumsum.default", _scan, lambda dtype: 0),
    ("cumprod.default", _scan, lambda dtype: 1),
    ("_softmax.default _log_softmax.default _safe_softmax.default", _scan, lowest),
]:
    pads(_names)(functools.partial(_rule, _neutral))


@pads("linalg_vector_norm.default")
def _norm(site: Site) -> Claim:
    order = site.given["ord"]
    site.require(not isinstance(order, fx.Node), "its order changes")
    return _reduce(lambda dtype: 0 if order >= 0 else torch.inf, site)


class _Moments:
    """Averages over the real elements along `dims`, in the precision that eager accumulates in."""

    def __init__(self, site: Site, axes: Sequence[Axis], dims: Sequence[int]) -> None:
        site.require(site.dtype(site.tensors()[0]).is_floating_point, "it averages numbers that are not real floats")
        self.axes, self.dims, self.crossed = axes, list(dims), site.padded_among(axes, dims)
        self.reads = [axes[dim] for dim in dims]

    def mean(self, edit: Editor, x: fx.Node, correction: float = 0) -> fx.Node:
        x = _widen(edit, x)
        count = edit(aten.sub.Tensor, edit.cast(edit.count(self.reads), x.meta["val"].dtype), correction)
        total = edit(aten.sum.dim_IntList, edit.masked(x, self.axes, self.crossed, 0), self.dims, True)
        return edit(aten.div.Tensor, total, edit(aten.clamp.default, count, 0))

    def variance_and_mean(self, edit: Editor, x: fx.Node, correction: float = 0) -> tuple[fx.Node, fx.Node]:
        # Averaged about the first element, so that equal values have exactly that mean.
        pivot = x = _widen(edit, x)
        for dim in self.dims:
            pivot = edit(aten.slice.Tensor, pivot, dim, 0, 1)
        mean = edit(aten.add.Tensor, pivot, self.mean(edit, edit(aten.sub.Tensor, x, pivot)))
        centred = edit(aten.sub.Tensor, x, mean)
        return self.mean(edit, edit(aten.mul.Tensor, centred, centred), correction), mean

    def normalize(self, edit: Editor, x: fx.Node, affine_shape: Sequence[int]) -> None:
        variance, mean = self.variance_and_mean(edit, x)
        scale = edit(aten.rsqrt.default, edit(aten.add.Tensor, variance, edit["eps"]))
        y = edit(aten.mul.Tensor, edit(aten.sub.Tensor, _widen(edit, x), mean), scale)
        for op, name in ((aten.mul.Tensor, "weight"), (aten.add.Tensor, "bias")):
            if edit[name] is not None:
                y = edit(op, y, edit.reshape(edit[name], affine_shape))
        edit.finish(y, mean, scale)


def _widen(edit: Editor, x: fx.Node) -> fx.Node:
    return edit.cast(x, torch.promote_types(x.meta["val"].dtype, torch.float32))


@pads("mean.default mean.dim")
def _mean(site: Site) -> Claim:
    if site.crosses("self", dims := _reduced_dims(site)):
        moments, dtype = _Moments(site, site.axes("self"), dims), site.dtype(site.node)
        site.edit(lambda edit: edit.finish(moments.mean(edit, edit.cast(edit["self"], dtype))), *moments.reads)
    return _after_reduction(site)


@pads("var.correction var_mean.correction std.correction std_mean.correction")
def _variance(site: Site) -> Claim:
    def replace(edit: Editor) -> None:
        correction = 1 if edit["correction"] is None else edit["correction"]
        x = edit.cast(edit["self"], torch.float64) if edit.device.type == "cpu" else edit["self"]
        variance, mean = moments.variance_and_mean(edit, x, correction)
        is_root = packet_of(edit.node) in (aten.std, aten.std_mean)
        edit.finish(edit(aten.sqrt.default, variance) if is_root else variance, mean)

    if site.crosses("self", dims := _reduced_dims(site)):
        moments = _Moments(site, site.axes("self"), dims)
        site.edit(replace, *moments.reads)
    return _after_reduction(site)


@pads("native_layer_norm.default")
def _layer_norm(site: Site) -> Claim:
    dims = site.dims("input", range(-len(site.number("normalized_shape")), 0))
    axes = site.broadcast(*map(site.axes, site.tensors()))
    if site.crosses("input", dims):
        moments = _Moments(site, axes, dims)
        site.edit(lambda edit: moments.normalize(edit, edit["input"], edit["normalized_shape"]), *moments.reads)
    return axes


@pads("native_group_norm.default")
def _group_norm(site: Site) -> Claim:
    batch, _, *spatial = axes = site.axes("input")
    site.untouched("input", [1])
    site.handled.update(("N", "HxW"))

    def replace(edit: Editor) -> None:
        grouped = [edit["group"], edit["C"] // edit["group"]]
        x = edit.reshape(edit["input"], [edit["N"], *grouped, *edit["input"].meta["val"].shape[2:]])
        moments.normalize(edit, x, [*grouped, *[1] * len(spatial)])

    if site.is_padded(*spatial):
        groups = site.number("group")
        moments = _Moments(site, [batch, (groups,), (site.number("C") // groups,), *spatial], range(2, len(axes) + 1))
        site.edit(replace, *moments.reads)
    return axes


@pads("_native_batch_norm_legit_no_training.default")
def _batch_norm(site: Site) -> Claim:
    site.untouched("input", [1])
    return site.axes("input")


def _product(left: str, right: str, site: Site) -> Claim:
    """A bias, if there is one, is called `self`."""
    rows, columns = site.axes(left), site.axes(right)
    inner = max(len(columns) - 2, 0)
    site.same(rows[-1], columns[inner])
    site.mask(left, [len(rows) - 1], 0)
    site.mask(right, [inner], 0)
    axes = [*site.broadcast(rows[:-2], columns[:inner]), *rows[-2:-1], *columns[inner + 1 :]]
    return axes if left == "self" else site.broadcast(axes, site.axes("self"))


for _names, _left, _right in [
    ("mm.default bmm.default", "self", "mat2"),
    ("mv.default", "self", "vec"),
    ("dot.default", "self", "tensor"),
    ("addmm.default", "mat1", "mat2"),
    ("baddbmm.default", "batch1", "batch2"),
]:
    pads(_names)(functools.partial(_product, _left, _right))


def _slide(site: Site, name: str, first: int, fill: float) -> Claim:
    """A window that reaches past the real elements must find what the operator itself would pad with."""
    axes = site.axes(name)
    for axis in axes[first:]:
        site.unmerged(axis)
    site.mask(name, range(first, len(axes)), fill)
    return axes[:first]


@pads("convolution.default")
def _convolution(site: Site) -> Claim:
    site.untouched("weight")
    site.untouched("input", [1])
    return _slide(site, "input", 2, 0)[:1]


@pads("max_pool2d_with_indices.default")
def _max_pool(site: Site) -> Claim:
    if site.crosses("self", (-2, -1)):
        site.require(all(user.args[1] == 0 for user in site.node.users), "its indices would count the padding")
    return _slide(site, "self", len(site.shape) - 2, lowest(site.dtype("self")))


@pads("_scaled_dot_product_flash_attention_for_cpu.default")
def _attention(site: Site) -> Claim:
    query, key, value = (site.axes(name) for name in ("query", "key", "value"))
    for name in ("query", "key", "value"):
        site.untouched(name, (1, 3))
    (batch,), keys = site.broadcast(query[:1], key[:1], value[:1]), key[2]
    site.same(keys, value[2])
    has_bias = site.given["attn_mask"] is not None
    if has_bias:
        site.broadcast([batch, query[1], query[2], keys], site.axes("attn_mask"))
    if site.given["is_causal"]:
        site.unmerged(query[2])
        site.unmerged(keys)
    # A weight of zero does not stop a NaN in either.
    site.mask("key", [2], 0)
    site.mask("value", [2], 0)

    def hide_padded_keys(edit: Editor) -> None:
        bias = edit["attn_mask"] if has_bias else edit.scalar(0, site.dtype("query"))
        edit.update(attn_mask=edit.masked(bias, [(1,), (1,), (1,), keys], [3], -torch.inf))

    # With as many queries as keys, causality hides the padding already.
    if site.is_padded(keys) and (has_bias or not site.given["is_causal"] or query[2] != keys):
        site.edit(hide_padded_keys, keys)
    return [batch, query[1], query[2]]
