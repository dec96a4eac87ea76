"""Store frozen weights as the CPU's kernels read them. The lowering finds their order in memory from their strides."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from xla_backend._compat._torch import fake_mode_of, likely_sizes
from xla_backend.graph.editing import Replacement
from xla_backend.graph.geometry import inverse
from xla_backend.graph.nodes import arguments
from xla_backend.lowering.kernels import winograd
from xla_backend.lowering.kernels.windows import Window
from xla_backend.lowering.rules.convolution import WITH_WINOGRAD_FILTERS

aten = torch.ops.aten


def prepare_weights(module: fx.GraphModule, is_frozen: Callable[[Any], bool]) -> None:
    mode = fake_mode_of(module.graph)
    for node in module.graph.find_nodes(op="call_function", target=aten.convolution.default):
        if is_frozen(node.args[1]) and not arguments(node)["transposed"]:
            _prepare_filters(Replacement(node, mode))


def _prepare_filters(emit: Replacement) -> None:
    given = arguments(emit.node)
    weight, (batch, _, *positions) = given["weight"], likely_sizes(emit.node.meta["val"])
    value = weight.meta["val"]
    if value.dtype != torch.float32 or not value.is_contiguous():
        return
    window = Window.of(positions, value.shape[2:], given["stride"], given["padding"], given["dilation"])
    if given["groups"] == 1 and (size := winograd.prepared_tile_size(batch, value.shape, window)):
        forms = emit.once(_winograd_forms, weight, size)
        filters, is_irregular = (emit.once(operator.getitem, forms, index) for index in (0, 1))
        emit.update(weight=emit(WITH_WINOGRAD_FILTERS, weight, filters, is_irregular))
    elif given["groups"] == 1 or value.shape[1] == 1:
        emit.update(weight=emit.once(_stored_in_order, weight, (*range(2, value.ndim), 1, 0)))


def _stored_in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return tensor.permute(order).contiguous().permute(inverse(order))


def _winograd_forms(weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    if type(weight) is not Tensor and not isinstance(weight, torch.nn.Parameter):  # It is a fake one.
        return weight.new_empty((size + 2) ** 2, *weight.shape[1::-1]), weight.new_empty((), dtype=torch.bool)
    filters, is_irregular = winograd.prepare(weight.detach().numpy(), size)
    # Copied, since NumPy's memory is not aligned as XLA needs.
    return torch.tensor(filters), torch.tensor(is_irregular)
