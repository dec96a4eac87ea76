"""Prove, node by node, that padding some sizes of a partition changes none of its real elements."""

import operator

import torch
from torch import fx

from xla_backend._compat._torch import OpOverload, tree_leaves
from xla_backend.graph.symbols import types_in
from xla_backend.graph.template import Template
from xla_backend.padding.axes import Axis, Symbols, is_padded, plain, regroup
from xla_backend.padding.rules import mixing, moving
from xla_backend.padding.rules.table import RULES, Rule
from xla_backend.padding.site import Proof, Site, Unpaddable

__all__ = ["mixing", "prove"]  # Importing the rules declares them.

aten = torch.ops.aten


def prove(template: Template, padded: Symbols) -> Proof:
    """Raises Unpaddable for the first node that no rule vouches for."""
    if template.random_node:
        raise Unpaddable(template.random_node, "padding would change which random numbers a seed gives")
    proof = Proof(padded, template.values)
    for node in template.module.graph.nodes:
        proof.axes[node] = _axes_of(node, proof)
        for factor in (factor for axes in proof.axes[node] for axis in axes for factor in axis):
            if is_padded(factor, padded):
                proof.extents.setdefault(factor, node)
    return proof


def _axes_of(node: fx.Node, proof: Proof) -> list[list[Axis]]:
    value = proof.values[node]
    shapes = [kind.shape for kind in types_in(value)]
    if node.op == "placeholder":
        return [_input_axes(node, shape, proof) for shape in shapes]
    is_number = value is not None and not shapes
    if node.op != "call_function" or is_number or not _touches_padding(node, proof):
        return list(map(plain, shapes))
    rule = _rule_for(node.target)
    if node.target is operator.getitem:
        return [proof.axes[node.args[0]][node.args[1]]]  # type: ignore[index]
    if rule is None:
        raise Unpaddable(node, "it is not known to be safe with padding")
    site = Site(node, proof)
    claim = rule(site)
    for name in site.given.keys() - site.handled:
        numbers = [proof.values[leaf] for leaf in tree_leaves(site.given[name]) if isinstance(leaf, fx.Node)]
        is_value = site.is_padded(*(number for number in numbers if not types_in(number)))
        site.require(not is_value, f"it takes a changing size as its argument {name!r}")
    return [site.result_axes(shape, claim) for shape in shapes]


def _touches_padding(node: fx.Node, proof: Proof) -> bool:
    return is_padded(tuple(tree_leaves([proof.values[each] for each in (node, *node.all_input_nodes)])), proof.padded)


def _rule_for(target: object) -> Rule | None:
    if target in RULES or not isinstance(target, OpOverload):
        return RULES.get(target)
    is_pointwise = target.namespace in ("aten", "prims") and torch.Tag.pointwise in target.tags
    return moving.pointwise if is_pointwise or target is torch.ops.prims.convert_element_type.default else None


def _input_axes(node: fx.Node, shape: tuple[object, ...], proof: Proof) -> list[Axis]:
    """The host can pad an input anywhere, so rows that arrive merged are padded for the view that parts them."""
    for user in node.users:
        if user.target in (aten.view.default, aten._unsafe_view.default):
            viewed = proof.values[user].shape
            if regroup(plain(shape), viewed, proof.padded) is None:
                return regroup(plain(viewed), shape, proof.padded) or plain(shape)
    return plain(shape)
