"""From Dynamo's graph to ATen, around what tracing does differently on `xla` tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla.runtime as xr
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from xla_backend._compat import _torch
from xla_backend._compat._torch import tree_leaves, tree_map
from xla_backend.graph.nodes import all_nodes
from xla_backend.rewrites.training.channels_last import cut_saving_channels_last
from xla_backend.rewrites.training.cut import cut
from xla_backend.runtime import Decompositions
from xla_backend.runtimes.lazy import _torch_xla

aten = torch.ops.aten

_NORMS = (aten.native_layer_norm.default, aten.native_group_norm.default)
_IN_PLACE_VIEWS = ("as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_")


def allow_symbolic_norms() -> None:
    """torch_xla's layer and group norms reject symbolic sizes inside Dynamo, before any backend is asked."""
    _torch_xla.decompose_before_autograd(*_NORMS)


def trace_to_aten(
    device: torch.device,
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: Callable[[fx.GraphModule], Callable[..., Any]],
    decompositions: Decompositions,
) -> Callable[..., Any]:
    def with_index(argument: Any) -> Any:
        """To fake tensors, "xla" and "xla:0" are two devices."""
        return device if isinstance(argument, str | torch.device) and str(argument) == "xla" else argument

    for node in all_nodes(module):
        if node.op == "call_method" or "device" in node.kwargs:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), with_index)
        if node.op == "call_function" and node.target in _SUBSTITUTES:
            node.target = _SUBSTITUTES[node.target]
        elif node.op == "call_method" and node.target in _IN_PLACE_VIEWS:
            _view_out_of_place(node)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            part.recompile()
    with _torch_xla.torchs_own_autograd(*_NORMS):
        return _torch.trace_to_aten(module, example_inputs, compile_graph, decompositions, _cut_saving_random_results)


def _view_out_of_place(node: fx.Node) -> None:
    """AOTAutograd fails on `x.squeeze_()` for an xla tensor, so later uses of `x` take `x.squeeze()`."""
    node.target = str(node.target).removesuffix("_")
    tensor = node.all_input_nodes[0].meta["example_value"]
    for name in node.graph.nodes:
        if name < node and name.meta.get("example_value") is tensor:
            name.replace_all_uses_with(node, lambda user: user > node)


def _cut_saving_random_results(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing cannot rewind an xla device's generator, so the backward pass reuses what was drawn."""
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for result in (node, *(user for user in node.users if user.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    with _torch_xla.recomputing_views():
        return (cut_saving_channels_last if xr.device_type() == "CPU" else cut)(joint, *args, **kwargs)


def _max_pool(with_indices: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    """torch_xla's own autograd function hides the pooling in private operators that have no CPU kernel."""

    def max_pool(*args: Any, **kwargs: Any) -> Any:
        results = with_indices(*args, **kwargs)
        return results if kwargs.get("return_indices") or any(args[6:]) else results[0]

    return max_pool


def _adaptive_avg_pool(pool: Callable[..., Tensor], rank: int) -> Callable[..., Tensor]:
    """torch pools a channels-last tensor to one pixel with an in-place view, on which AOTAutograd fails."""

    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
        is_global = all(size == 1 for size in tree_leaves(output_size))
        return input.mean(list(range(-rank, 0)), keepdim=True) if is_global else pool(input, output_size)

    return adaptive_avg_pool


def _batch_norm(native: Callable[..., Any]) -> Callable[..., tuple[Tensor, ...]]:
    """The saved statistics as on the CPU: in the parameters' dtype, and empty outside training."""

    def batch_norm(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        result, mean, scale, *rest = native(*args, **kwargs)
        given = (*args, *kwargs.values())
        dtype = next((tensor.dtype for tensor in given[1:] if isinstance(tensor, Tensor)), result.dtype)
        is_training = all(argument is not False for argument in given)
        saved = (
            statistic.to(dtype) if is_training else result.new_empty(0, dtype=dtype) for statistic in (mean, scale)
        )
        return result, *saved, *rest

    return batch_norm


def _on_the_cpu(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For what would fall back anyway, and uses in-place views on the way."""

    def on_the_cpu(*args: Any, **kwargs: Any) -> Tensor:
        device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        args, kwargs = tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, (args, kwargs))
        return function(*args, **kwargs).to(device)

    return on_the_cpu


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Keep inference whole for its rule. On `xla` tensors torch always expands attention into its parts."""
    tensors = (query, key, value)
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (*tensors, attn_mask))
    is_plain = not (trains or dropout_p or options.get("enable_gqa") or torch.is_autocast_enabled("xla"))
    if not (is_plain and _fit_the_kernel(*tensors) and (attn_mask is None or _mask_fits(attn_mask, query, is_causal))):
        return F.scaled_dot_product_attention(*tensors, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    whole = aten._scaled_dot_product_flash_attention_for_cpu
    output: Tensor = whole(*tensors, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]
    return output.contiguous()


def _fit_the_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not all(not tensor.is_cpu and tensor.ndim == 4 and tensor.numel() for tensor in (query, key, value)):
        return False
    return (query.shape[:2], query.shape[3], key.shape) == (key.shape[:2], key.shape[3], value.shape)


def _mask_fits(mask: Tensor, query: Tensor, is_causal: bool) -> bool:
    return not is_causal and mask.ndim in (2, 4) and mask.dtype in (torch.bool, query.dtype)


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((F.max_pool2d, torch.max_pool2d), _max_pool(F.max_pool2d_with_indices)),
    **dict.fromkeys((F.max_pool3d, torch.max_pool3d), _max_pool(F.max_pool3d_with_indices)),
    F.adaptive_avg_pool1d: _adaptive_avg_pool(F.adaptive_avg_pool1d, 1),
    F.adaptive_avg_pool2d: _adaptive_avg_pool(F.adaptive_avg_pool2d, 2),
    F.adaptive_avg_pool3d: _adaptive_avg_pool(F.adaptive_avg_pool3d, 3),
    **{native: _batch_norm(native) for native in _torch.NATIVE_BATCH_NORMS},
    torch.stft: _on_the_cpu(torch.stft),
    F.scaled_dot_product_attention: _attention,
}
