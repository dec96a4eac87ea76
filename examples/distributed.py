"""Train on several processes, and check the result against one process in eager.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [ddp] [fsdp] [tensor]
"""

import copy
import sys

import torch
import torch.distributed as dist
import xla_backend
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (ranks,))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 8 * ranks), nn.Linear(8 * ranks, 16)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))


STRATEGIES = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=mesh),
    "tensor": lambda model: parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()}),
}


def train(model, batches, scale=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for batch in batches:
        ((model(batch) - batch).square().sum() * scale / 100).backward()
        optimizer.step()
        optimizer.zero_grad()


for name in sys.argv[1:] or STRATEGIES:
    torch.manual_seed(0)
    xla_backend.reset_stats()
    reference = Mlp()
    model = torch.compile(STRATEGIES[name](copy.deepcopy(reference)), backend="xla")
    # An odd number of rows, so that data-parallel ranks see different shapes.
    batches = [torch.randn(4 * ranks + 1, 16) for _ in range(5)]
    if name == "tensor":
        train(model, batches)
    else:
        train(model, [batch.tensor_split(ranks)[rank] for batch in batches], scale=ranks)
    train(reference, batches)
    unseen = torch.randn(3, 16)
    torch.testing.assert_close(model(unseen), reference(unseen))
    print(f"rank {rank}, {name}: matches one process. {xla_backend.stats()}\n", end="")
dist.destroy_process_group()
