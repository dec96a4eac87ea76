"""The function that `torch.compile` calls: from Dynamo's graph to AOTAutograd's."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx
from xla_partition import matches_op

from xla_backend._torch import tree_leaves
from xla_backend.garbage import collecting_later
from xla_backend.host import compile_graph
from xla_backend.options import Options
from xla_backend.pipeline import Decompositions, GraphPass, Pipeline
from xla_backend.rewrites.floats import keeping_floats_dynamic
from xla_backend.rewrites.one_hot import check_one_hot_classes
from xla_backend.runtime import Runtime

# XLA fuses and plans the whole partition in every mode, so they all mean the same here.
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Backend(Protocol):
    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str = "default",
        name: str | None = None,
    ) -> Callable[..., Any]: ...


def make_backend(
    runtime: Runtime, *, decompositions: Decompositions | None = None, passes: Sequence[GraphPass] = ()
) -> Backend:
    """A `torch.compile` backend that runs on `runtime`.

    `decompositions` apply while tracing. Each of `passes` then edits the ATen graph in place, before it is partitioned.
    """
    return _backend(lambda device: Pipeline(runtime, device, decompositions or {}, passes))


def builtin_pipeline(device: torch.device) -> Pipeline:
    # Imported here, since neither runtime may load the other's libraries.
    if device.type in ("cpu", "cuda"):
        from xla_backend import pjrt

        return pjrt.pipeline(device)
    if device.type == "xla":
        from xla_backend import lazy

        return lazy.pipeline(device)
    raise ValueError(
        f"The xla backend takes cpu, cuda and xla tensors, not {device.type} ones. "
        "Move the tensors, or give that device a runtime with xla_backend.make_backend."
    )


def _backend(pipeline_for: Callable[[torch.device], Pipeline]) -> Backend:
    @collecting_later()
    def xla(
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str = "default",
        name: str | None = None,
    ) -> Callable[..., Any]:
        if mode not in MODES:
            raise ValueError(f"Unknown mode {mode!r} for the xla backend. Valid modes: {', '.join(MODES)}.")
        parsed = Options.parse(options)
        values = [example_inputs, [node.meta.get("example_value") for node in module.graph.nodes]]
        pipeline = pipeline_for(accelerator_of(values))
        # A forced operator must reach the partitioner whole.
        decompositions = keeping_floats_dynamic(pipeline.decompositions)
        table = {op: rule for op, rule in decompositions.items() if not matches_op(op, parsed.fallback_ops)}
        check_one_hot_classes(module)
        return pipeline.trace(module, example_inputs, lambda graph: compile_graph(graph, pipeline, parsed), table)

    return xla


def accelerator_of(values: Any) -> torch.device:
    """The one device besides the CPU that these tensors are on, or else the CPU."""
    devices = {leaf.device for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}
    accelerators = {device for device in devices if device.type != "cpu"}
    # A device without an index is the current one of its type.
    accelerators -= {torch.device(device.type) for device in accelerators if device.index is not None}
    if len(accelerators) > 1:
        accelerators = {device for device in accelerators if device.type != "meta"}
    if len(accelerators) > 1:
        names = " and ".join(sorted(map(str, accelerators)))
        raise ValueError(
            f"The xla backend runs a graph on one device, but this one uses {names}. "
            "Move its tensors to one device, or compile each device's part by itself."
        )
    return accelerators.pop() if accelerators else torch.device("cpu")


_xla = _backend(builtin_pipeline)


def __getattr__(name: str) -> Backend:
    """`torch.compile` reads `xla` through the entry point: our one chance to act before Dynamo traces."""
    if name != "xla":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if sys.modules.get("torch_xla"):
        from xla_backend.lazy.capture import allow_symbolic_norms

        allow_symbolic_norms()
    return _xla
