"""The disk tier: executables kept between processes, keyed on everything that shaped them."""

import functools
import hashlib
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import fx
from xla_partition import op_name
from xla_shapecache import DiskCache, fingerprint

from xla_backend.counters import live
from xla_backend.nodes import tensors_in
from xla_backend.options import Options
from xla_backend.runtime import Executable, Persistent, Program, Runtime

log = logging.getLogger(__name__)

MAX_BYTES = 2 * 2**30


def open_cache(folder: str | os.PathLike[str]) -> DiskCache:
    return DiskCache(Path(folder).expanduser(), MAX_BYTES)


def compile_or_load(runtime: Runtime, program: Program, options: Options) -> Executable:
    """The program's executable: from disk if it is there, else compiled and saved."""
    compiled: list[Executable] = []

    def compile_now() -> Executable:
        compiled.append(runtime.compile(program))
        live.compiles += 1
        return compiled[0]

    if not options.cache_dir or not isinstance(runtime, Persistent):
        return compile_now()
    cache, key = open_cache(options.cache_dir), program_key(runtime, program)
    data = cache.get_or_create(key, lambda: runtime.serialize(compile_now()))
    if compiled:
        return compiled[0]
    assert data is not None
    try:
        executable = runtime.deserialize(program, data)
    except (RuntimeError, ValueError) as error:
        log.warning("Discarding the cache entry of %s, which does not load: %s", program.name, error)
        cache.discard(key)
        return compile_now()
    live.disk_hits += 1
    return executable


def program_key(runtime: Persistent, program: Program) -> str:
    return fingerprint(
        graph=_graph_text(program.module),
        variant=repr(program.variant),
        compiler_options=repr(sorted(program.compiler_options.items())),
        runtime=f"{type(runtime).__module__}.{type(runtime).__qualname__} {runtime.fingerprint(program)}",
        backend=_source_digest(),
        torch=torch.__version__,
    )


def _graph_text(module: fx.GraphModule) -> str:
    """Operators, edges, arguments and types. Names are left out, so that equal layers share an entry."""
    positions = {node: _Edge(position) for position, node in enumerate(module.graph.nodes)}
    lines = []
    for node in positions:
        if node.op == "get_attr":
            operation = f"{{{_graph_text(module.get_submodule(node.target))}}}"  # type: ignore[arg-type]
        else:
            operation = op_name(node) if node.op == "call_function" else node.op
        arguments: Any = fx.node.map_arg((node.args, node.kwargs), positions.__getitem__)
        types = [(t.dtype, tuple(t.shape), t.stride(), t.device) for t in tensors_in(node)]
        lines.append(f"{operation} {arguments} {types}")
    return "\n".join(lines)


class _Edge(int):
    def __repr__(self) -> str:
        return f"%{self:d}"


@functools.cache
def _source_digest() -> bytes:
    """Covers our own lowering rules, also in a checkout whose version number has not moved."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()
