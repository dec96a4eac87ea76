"""Whether torch_xla can trace an operator that has no lowering rule, found without the user's data."""

from typing import Any

import torch
from torch import Tensor, fx

from xla_backend._compat._torch import tree_leaves, tree_map
from xla_backend.graph.nodes import value_of
from xla_backend.runtimes.lazy import _torch_xla
from xla_backend.runtimes.lazy.tracing import TraceError, trace_kernel, traced


class Prober:
    """Having a kernel is not enough: torch_xla falls back inside many. So each distinct call is traced once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._verdicts: dict[tuple[Any, str], str | None] = {}

    def refusal(self, node: fx.Node) -> str | None:
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(node.meta.get("val"))):
            return "it returns no tensor"
        call = (node.target, repr(tree_map(_type_of, value_of((node.args, dict(node.kwargs))))))
        if call not in self._verdicts:
            self._verdicts[call] = self._probe(node)
        return self._verdicts[call]

    def _probe(self, node: fx.Node) -> str | None:
        try:
            traced(self._device, lambda: _trace_alone(node))
        except TraceError as error:
            return str(error)
        except Exception as error:
            return f"torch_xla rejects it with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return None


def _type_of(value: Any) -> Any:
    return (value.dtype, value.shape, value.stride()) if isinstance(value, Tensor) else value


def _trace_alone(node: fx.Node) -> None:
    operands = {source: tree_map(_stand_in, source.meta["val"]) for source in node.all_input_nodes}
    results = [leaf for leaf in tree_leaves(trace_kernel(node, operands.__getitem__)) if isinstance(leaf, Tensor)]
    _torch_xla.build_hlo(results)
    if node.target.namespace != "xla":  # type: ignore[union-attr]
        known = {
            _torch_xla.parameter_id(leaf) for leaf in tree_leaves(list(operands.values())) if torch.is_tensor(leaf)
        }
        known |= {_torch_xla.SEED_ID, _torch_xla.SCALAR_ID}
        if any(source not in known for source, _ in _torch_xla.parameters_of(results)):
            raise TraceError("it uses a tensor that is not among its arguments, whose value a graph would freeze")


def _stand_in(value: Any) -> Any:
    if not torch.is_tensor(value):
        return _torch_xla.example_of(value)
    return _torch_xla.placeholder(tuple(map(_torch_xla.example_of, value.shape)), value.dtype)
