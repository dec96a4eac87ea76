"""Counts of every compile, execution, copy and fallback in this process."""

import copy
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import fx
from xla_shapecache import Tally

from xla_backend._compat._torch import is_profiling
from xla_backend.telemetry.events import listeners


@dataclass
class Stats:
    """What the backend has done since the process started, or since `reset_stats()`."""

    compiles: int = 0
    executions: int = 0
    cache_hits: int = 0
    disk_hits: int = 0
    eager_runs: int = 0
    bytes_copied: int = 0
    fallback_ops: Counter[str] = field(default_factory=Counter)
    fallback_devices: dict[str, str] = field(default_factory=dict)


live = Stats()
"""But for `cache_hits`, which here is only the offset from the tally's count."""
cache_tally = Tally()
"""Shared by every stage's cache of executables."""


def stats() -> Stats:
    """A snapshot of the counters."""
    snapshot = Stats(**{name: copy.copy(value) for name, value in vars(live).items()})
    snapshot.cache_hits += cache_tally.hits
    return snapshot


def reset_stats() -> None:
    """Set every counter to zero."""
    vars(live).update(vars(Stats(cache_hits=-cache_tally.hits)))


def count_fallback(op: str, device: torch.device) -> None:
    live.fallback_ops[op] += 1
    live.fallback_devices[op] = device.type


def count_copy(reason: str, size: int, node: fx.Node | None = None) -> None:
    live.bytes_copied += size
    if is_profiling():
        with torch.profiler.record_function(f"xla::copy ({reason})"):
            pass
    for listener in listeners:
        listener.copied(reason, size, node)
