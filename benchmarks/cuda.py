"""Time bfloat16 models on a GPU beside eager and Inductor, and DLPack against the route through the host."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import textwrap
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.pool import AsyncResult
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xla_backend
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from benchmarks.architectures import HalfInference
from benchmarks.measure import Runner, loaded_versions, relative_error
from benchmarks.report import METRICS, cell, mean_cell, notes
from benchmarks.results import Failure, Measurement, Outcome, Results, failures, ratios
from benchmarks.workloads import Apply, Training, Workload, labelled, normal, text_model, tokens, vision_model

COMPILERS: dict[str, Callable[..., Any]] = {
    "eager": lambda function: function,
    "inductor": torch.compile,
    "reduce-overhead": partial(torch.compile, mode="reduce-overhead"),
    "xla": partial(torch.compile, backend="xla"),
}
HEAD_SIZE = 64


class DecoderLayer(nn.Module):
    """Llama's layer: RMS norms, rotary positions, grouped keys and a gated MLP. It writes to a cache of fixed size."""

    def __init__(self, width: int, batch: int, capacity: int) -> None:
        super().__init__()
        self.heads = [width // HEAD_SIZE, *[width // HEAD_SIZE // 4] * 2]
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        sizes = [(width, sum(self.heads) * HEAD_SIZE), (width, width), (width, 6 * width), (3 * width, width)]
        self.project, self.merge, self.up, self.down = (nn.Linear(*size, bias=False) for size in sizes)
        self.keys, self.values = (nn.Buffer(torch.randn(batch, self.heads[1], capacity, HEAD_SIZE)) for _ in range(2))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = self.project(self.norms[0](x)).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2).split(self.heads, 1)
        q, k = rotate(q, positions), rotate(k, positions)
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        if len(positions) > 1:
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            visible = torch.arange(self.keys.shape[2], device=x.device) <= positions[:, None]
            attended = F.scaled_dot_product_attention(q, self.keys, self.values, visible, enable_gqa=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None] * 1e4 ** (-torch.arange(0, HEAD_SIZE, 2, device=x.device) / HEAD_SIZE)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def llama(is_prefill: bool, tiny: bool) -> Workload:
    """8 layers of width 2048: one prompt of 1,024 tokens, or the next token of 8 sequences of that length."""
    width, depth, length = (256, 1, 8) if tiny else (2048, 8, 1024)
    batch, positions = (1, torch.arange(length)) if is_prefill else (8, torch.tensor([length]))

    def next_logits(embed: nn.Module, layers: nn.ModuleList, head: nn.Module, ids: Tensor, positions: Tensor) -> Tensor:
        x = embed(ids)
        for layer in layers:
            x = layer(x, positions)
        return head(x[:, -1])

    layers = nn.ModuleList(DecoderLayer(width, batch, 2 * length) for _ in range(depth))
    head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 64 if tiny else 32_000, bias=False))
    model = Apply(next_logits, nn.Embedding(32_000, width), layers, head)
    return HalfInference(model, lambda: (*tokens(batch, len(positions))(), positions))


def encoder(tiny: bool) -> nn.Module:
    small = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 48} if tiny else {}
    return text_model("BertModel", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **small)


def bert(tiny: bool) -> Workload:
    """BERT-base, 16 x 128 tokens"""
    return HalfInference(encoder(tiny), tokens(2, 8) if tiny else tokens(16, 128))


def resnet50(tiny: bool) -> Workload:
    """ResNet-50, batch 32"""
    model, sample = ("resnet18", normal(1, 3, 32, 32)) if tiny else ("resnet50", normal(32, 3, 224, 224))
    return HalfInference(vision_model(model), sample)


def train_bert(tiny: bool) -> Workload:
    """AdamW step, BERT-base, 16 x 128 tokens"""
    model = Apply(lambda body, head, ids: head(body(ids).mean(1)), encoder(tiny), nn.Linear(48 if tiny else 768, 16))
    return Training(model, labelled(tokens(2, 8) if tiny else tokens(16, 128), classes=16))


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "bert": bert,
    "resnet50": resnet50,
    "llama_prefill": partial(llama, True),
    "llama_decode": partial(llama, False),
    "train_bert": train_bert,
}


@dataclass(frozen=True)
class Job:
    workload: str
    contender: str
    device: str
    tiny: bool


def wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


class JobRunner(Runner):
    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        self.job, self.device, self.wait = job, job.device, partial(wait_for, job.device)
        self.workload = WORKLOADS[job.workload](job.tiny)
        self.workload.model.to(self.device, torch.bfloat16)
        inputs, start = self.inputs(seed=0), time.perf_counter()
        self.step = self.workload.prepare(COMPILERS[job.contender], self.device)
        self.call(inputs)
        self.first_call_s = time.perf_counter() - start

    def call(self, inputs: list[Tensor]) -> Tensor:
        if self.job.contender == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        return super().call(inputs)


_runner: JobRunner
"""In a job's own process, between its two steps."""


def compile_job(job: Job, scratch: str) -> np.ndarray:
    """Compile with empty caches, and return an answer."""
    global _runner
    os.environ.update(XLA_BACKEND_CACHE_DIR="", TORCHINDUCTOR_CACHE_DIR=f"{scratch}/{job.workload}-{job.contender}")
    _runner = JobRunner(job)
    return _runner.answer().float().numpy()


def time_job(seconds: float) -> Outcome:
    times, stats = _runner.warm_times(seconds), xla_backend.stats()
    if _runner.job.contender == "xla" and (stats.eager_runs or stats.executions < len(times)):
        return Failure("not on XLA", f"XLA did not run every call: {stats}")
    memory, median = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, statistics.median(times)
    return Measurement(_runner.first_call_s, median, len(times), memory, 0, [*stats.fallback_ops], loaded_versions())


def result_by(deadline: float, pending: AsyncResult) -> Any:
    try:
        return pending.get(max(deadline - time.monotonic(), 0))
    except multiprocessing.TimeoutError:
        return Failure("timed out", "its process is too slow, or has died")
    except Exception as error:
        return Failure("crashed", textwrap.shorten(f"{type(error).__name__}: {error}", width=400))


def run_jobs(jobs: Sequence[Job], seconds: float, limit: float) -> dict[Job, tuple[Outcome, Any]]:
    """Each job's outcome and answer. They compile at once, each in its own process, and are then timed in turn."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        pools = {job: stack.enter_context(multiprocessing.get_context("spawn").Pool(1)) for job in jobs}
        compiling = {job: pool.apply_async(compile_job, (job, scratch)) for job, pool in pools.items()}
        deadline = time.monotonic() + limit
        answers = {job: result_by(deadline, pending) for job, pending in compiling.items()}
        outcomes = {job: answer for job, answer in answers.items() if isinstance(answer, Failure)}
        for job in outcomes:
            pools.pop(job).terminate()
        for job, pool in pools.items():
            outcomes[job] = result_by(time.monotonic() + seconds + 30, pool.apply_async(time_job, (seconds,)))
    return {job: (outcomes[job], answers[job]) for job in jobs}


def checked(outcome: Outcome, answer: Any, expected: Any) -> Outcome:
    if isinstance(outcome, Failure):
        return outcome
    if isinstance(expected, Failure):
        return Failure("unchecked", "eager gave no answer to compare with")
    error = relative_error(torch.from_numpy(answer), torch.from_numpy(expected))
    if not error <= HalfInference.tolerance:
        return Failure("wrong", f"differs from eager by {error:.1e}")
    return replace(outcome, relative_error=error)


def hand_over(device: str, size: int) -> tuple[float, float]:
    """Seconds for a tensor of this many bytes to reach XLA and come back: by DLPack, and through the host."""
    import jax
    from xla_backend.pjrt.cpu import CpuDevice
    from xla_backend.pjrt.cuda import CudaDevice

    xla = CudaDevice.get(torch.cuda.current_device()) if device == "cuda" else CpuDevice.get()
    tensor = torch.zeros(size // 4, device=device)

    def by_dlpack() -> None:
        xla.export(xla.importer.from_dlpack(tensor))
        wait_for(device)

    def through_host() -> None:
        array = jax.device_put(tensor.cpu().numpy(), xla.handle)
        torch.from_dlpack(np.asarray(array)).to(device)
        wait_for(device)

    direct, staged = (statistics.median(timeit.repeat(way, number=1, repeat=7)) for way in (by_dlpack, through_host))
    return direct, staged


def print_results(results: Results, console: Console) -> None:
    contenders = list(next(iter(results.values())))
    rivals = [name for name in contenders if name != "xla"]
    for title, metric in itertools.islice(METRICS.items(), 2):
        grid = Table("workload", *contenders, *(f"xla vs {name}" for name in rivals), title=title, box=box.MARKDOWN)
        for label, names in [*((name, [name]) for name in results), ("geometric mean", list(results))]:
            cells = [cell(results[label][name], metric) if label in results else "" for name in contenders]
            means = [mean_cell(ratios(results, metric, "xla", rival, names), len(names)) for rival in rivals]
            grid.add_row(label, *cells, *means)
        console.print(grid)
    for note in notes(results):
        console.print(f"- {note}", soft_wrap=True)


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status: 1 if the xla backend failed on a workload."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("-c", "--contenders", nargs="+", choices=COMPILERS, default=list(COMPILERS), help="eager and xla always run")
    add("--seconds", type=float, default=1.0, help="time to spend on warm calls (default: %(default)s)")
    add("--jobs", type=int, default=1, help="how many compile at once; above 1, they disturb each other's tuning")
    add("--limit", type=float, default=900, help="seconds allowed for compiling (default: %(default)s)")
    add("--dry-run", action="store_true", help="tiny models on the CPU, to check the benchmark itself")
    options = parser.parse_args(arguments)
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --dry-run needs none")
    device, console = "cpu" if options.dry_run else "cuda", Console(width=200, markup=False, highlight=False)

    size = 2**20 if options.dry_run else 2**28
    direct, staged = hand_over(device, size)
    console.print("Dry run on the CPU" if options.dry_run else torch.cuda.get_device_name())
    console.print(f"{size >> 20} MiB to XLA and back: DLPack {direct * 1e6:.0f} µs, host {staged * 1e6:.0f} µs")

    contenders = [name for name in COMPILERS if name in ("eager", "xla", *options.contenders)]
    jobs = [Job(*pair, device, options.dry_run) for pair in itertools.product(options.workloads, contenders)]
    done: dict[Job, tuple[Outcome, Any]] = {}
    for start in range(0, len(jobs), options.jobs):
        done |= run_jobs(jobs[start : start + options.jobs], options.seconds, options.limit)
    results: Results = {workload: {} for workload in options.workloads}
    for job in jobs:
        results[job.workload][job.contender] = checked(*done[job], done[replace(job, contender="eager")][1])
    print_results(results, console)
    return int(any(contender == "xla" for _, contender, _ in failures(results)))


if __name__ == "__main__":
    sys.exit(main())
