"""Compile a small transformer encoder with XLA, and compare it with eager PyTorch."""

import statistics
import timeit

import torch
import torch.nn.functional as F
import xla_backend  # only for stats(): torch finds the backend without an import
from torch import Tensor, nn

WIDTH, HEADS, LAYERS = 256, 4, 4


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_qkv(x).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def milliseconds(model: nn.Module, x: Tensor) -> float:
    return 1000 * statistics.median(timeit.repeat(lambda: model(x), number=1, repeat=30))


torch.manual_seed(0)
model = nn.Sequential(*(EncoderLayer() for _ in range(LAYERS))).eval()
x = torch.randn(4, 128, WIDTH)

compiled = torch.compile(model, backend="xla")

with torch.no_grad():
    difference = (compiled(x) - model(x)).abs().max()  # the first call compiles
    eager_ms, xla_ms = milliseconds(model, x), milliseconds(compiled, x)

stats = xla_backend.stats()
print(f"Speed-up over eager: {eager_ms / xla_ms:.2f}x ({eager_ms:.1f} ms to {xla_ms:.1f} ms a call)")
print(f"Largest difference:  {difference:.1e}")
print(f"Ran on XLA:          {stats.executions} executions ({stats.compiles} compiled, {stats.disk_hits} from disk)")
print(f"Left to PyTorch:     {', '.join(stats.fallback_ops) or 'nothing'}")
