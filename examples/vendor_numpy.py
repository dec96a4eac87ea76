"""A vendor with six operators, on NumPy, built from the four small packages alone."""

import numpy as np
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from xla_fallback import Dispatcher
from xla_partition import partition
from xla_shapecache import ShapeCache, ShapeKey
from xla_transfer import NUMPY, to_array, to_torch

aten = torch.ops.aten
KERNELS = {
    aten.add.Tensor: np.add,
    aten.mul.Tensor: np.multiply,
    aten.mm.default: np.matmul,
    aten.addmm.default: lambda bias, x, y: x @ y + bias,
    aten.relu.default: lambda x: np.maximum(x, 0),
    aten.tanh.default: np.tanh,
}
fallbacks = Dispatcher()


def capability(node):
    if node.target not in KERNELS or node.kwargs:
        return "NumPy has no kernel for it"
    values = [other.meta["val"] for other in (node, *node.all_input_nodes)]
    if not all(isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.ndim for value in values):
        return "the kernels take float32 arrays only"
    return None if node.meta["val"].is_contiguous() else "the kernels give contiguous results only"


class Partition(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.graph = module.graph
        self.executables = ShapeCache(max_entries=8)

    def build(self):
        """A real compiler would specialise to the shapes here."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        for node in graph.nodes:
            if node.op == "call_function":
                node.target, node.args = call_kernel, (str(node.target), *node.args)
        return fx.GraphModule({}, graph)

    def forward(self, *tensors):
        executable = self.executables.get_or_compile(ShapeKey.of(*tensors), self.build)
        results = executable(*(to_array(tensor, NUMPY).value for tensor in tensors))
        return [to_torch(np.ascontiguousarray(result)).value for result in results]


def call_kernel(name, *arrays):
    return next(kernel for op, kernel in KERNELS.items() if str(op) == name)(*arrays)


def compile_graph(module, _example_inputs):
    host = partition(module, capability).split()
    for node in host.graph.nodes:
        if node.op == "call_module":
            setattr(host, node.target, Partition(getattr(host, node.target)))
        elif "refusal" in node.meta:
            fallbacks.rewrite(node)
    host.recompile()
    return host


backend = aot_autograd(fw_compiler=compile_graph)

if __name__ == "__main__":
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Softmax(1), torch.nn.Tanh())
    compiled = torch.compile(model, backend=backend)
    with torch.no_grad():
        for rows in (2, 5, 2):
            x = torch.randn(rows, 4)
            torch.testing.assert_close(compiled(x), model(x))
    print("Matches eager. Fell back:", fallbacks.counts())
