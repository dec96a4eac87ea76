"""Remove what only tracing needed."""

import torch
from torch import fx

from xla_backend._compat._torch import fake_mode_of

aten = torch.ops.aten


def drop_bookkeeping(module: fx.GraphModule) -> None:
    """Drop assertions that the fake values have already passed, and give constants the fake values they lack."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    # To return an updated input is to return the input, which leaves its write-back free to be scheduled.
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        graph.output_node().replace_input_with(update, update.all_input_nodes[0])
    for node in graph.find_nodes(op="get_attr"):
        if "val" not in node.meta and isinstance(constant := getattr(module, node.target), torch.Tensor):
            node.meta["val"] = fake_mode_of(graph).from_tensor(constant, static_shapes=True)
