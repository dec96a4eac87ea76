"""torch 2.9 traces `one_hot` as a comparison, which gives zeros for a class that eager raises on."""

import torch
import torch.nn.functional as F
from torch import fx

from xla_backend.nodes import all_nodes


def check_one_hot_classes(module: fx.GraphModule) -> None:
    """Edits Dynamo's graph, since the operator is gone before any decomposition could see it."""
    for node in all_nodes(module) if torch.__version__ < "2.10" else ():
        if node.target is F.one_hot:
            node.target = _checked_one_hot
            node.graph.owning_module.recompile()  # type: ignore[union-attr]


def _checked_one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    encoded: torch.Tensor = F.one_hot(input, num_classes)
    in_range = (input >= 0) & (input < encoded.shape[-1])
    torch.ops.aten._assert_async.msg(in_range.all(), "Class values must be non-negative and smaller than num_classes.")
    return encoded
