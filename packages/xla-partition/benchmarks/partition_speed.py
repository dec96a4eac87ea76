"""Time this partitioner and torch's on a chain with skip connections, 2% of it unsupported."""

import random
import time

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from xla_partition import partition

SUPPORTED, UNSUPPORTED = torch.ops.aten.add.Tensor, torch.ops.aten.atan2.default
LARGEST_FOR_TORCH = 4_000


def chain(length: int) -> fx.GraphModule:
    rng, graph = random.Random(0), fx.Graph()
    nodes = [graph.placeholder("x")]
    for _ in range(length):
        op = UNSUPPORTED if rng.random() < 0.02 else SUPPORTED
        nodes.append(graph.call_function(op, (nodes[-1], rng.choice(nodes[-8:]))))
    graph.output(nodes[-1])
    return fx.GraphModule({}, graph)


def timed(function, *args):
    start = time.process_time()
    return function(*args), time.process_time() - start


if __name__ == "__main__":
    for length in (1_000, 4_000, 100_000):
        module = chain(length)
        plan, planning = timed(partition, module, lambda node: None if node.target is SUPPORTED else "no kernel")
        _, splitting = timed(plan.split)
        print(f"{length} nodes: {len(plan.partitions)} partitions in {planning:.3f} s, split in {splitting:.3f} s")
        if length <= LARGEST_FOR_TORCH:
            support = create_op_support(lambda _, node: node.target is SUPPORTED)
            partitioner = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
            theirs, seconds = timed(partitioner.propose_partitions)
            print(f"  CapabilityBasedPartitioner: {len(theirs)} partitions in {seconds:.3f} s", flush=True)
