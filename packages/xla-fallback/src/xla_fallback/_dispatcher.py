"""The dispatcher: it places, runs and counts."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import compress
from typing import Any, Literal

import torch
import torch.fx

from xla_fallback._arguments import accelerators_in, parse_device
from xla_fallback._catch_all import Registration, require_movable
from xla_fallback._operator import Op, device_positions, is_torch_op, name_of, placed_mask, wrapped_position
from xla_fallback._placement import CPU, DEFAULT_CPU_OPS, Placement, Policy
from xla_fallback._round_trip import RoundTrip


class Dispatcher:
    """Runs operators on the best device that has a kernel, and counts them. Threads may share it.

    Args:
        device: "auto" runs an operator where its tensors are, if torch can. "cpu" runs it on the CPU.
            None means "cpu" if `XLA_FALLBACK_CPU=1`, else "auto".
        cpu_ops: Operators, or their names, that always run on the CPU. "aten.sin" and "sin" cover every overload.
        on_run: Called before each run, with the operator's name and the device that it runs on.
    """

    def __init__(
        self,
        *,
        device: Literal["auto", "cpu"] | None = None,
        cpu_ops: Iterable[str | Op] = DEFAULT_CPU_OPS,
        on_run: Callable[[str, torch.device], None] | None = None,
    ) -> None:
        self._policy = Policy(device, cpu_ops)
        self._on_run = on_run
        self._bound: dict[Op, Op] = {}
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._counting = threading.Lock()

    def run(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        """Call `op(*args, **kwargs)`. Results and writes end up where eager would have put them."""
        return self.bind(op)(*args, **kwargs)

    def bind(self, op: Op) -> Op:
        """A function that does `run(op, ...)`, with the operator analysed once."""
        if bound := self._bound.get(op):
            return bound
        if not callable(op):
            raise TypeError(f"Expected an operator or another callable, such as torch.ops.aten.sin.default: {op!r}.")
        position = wrapped_position(op)
        bound = self._bind(op, op) if position is None else self._bind_wrapper(op, position)
        # FX writes this name into the code that it generates.
        bound.__name__ = bound.__qualname__ = "fallback_" + re.sub(r"\W", "_", name_of(op))
        bound.dispatcher = self  # type: ignore[attr-defined]
        # Operators live for ever. Remembering a closure would keep what it holds alive.
        return self._bound.setdefault(op, bound) if is_torch_op(op) else bound

    def placement(self, op: Op, device: torch.device | str) -> Placement:
        """Where `op` runs when its tensors are on `device`, and why. The device need not exist."""
        return self._policy.place(op, torch.device(device))

    def rewrite(self, node: torch.fx.Node) -> None:
        """Make a `call_function` node run through this dispatcher. Recompile its module afterwards."""
        if node.op != "call_function" or not callable(node.target):
            raise ValueError(f"Only a call_function node can be rewritten, and {node.name} is a {node.op} node.")
        if getattr(node.target, "dispatcher", None) is self:
            return
        bound = self.bind(node.target)
        if node.is_impure():
            torch.fx.node.has_side_effect(bound)
        node.target = bound

    def register(self, dispatch_key: str) -> Registration:
        """Run on the CPU every operator that has no kernel for a dispatch key, such as "PrivateUse1"."""

        @cache
        def round_trip(op: Op) -> RoundTrip:
            require_movable(op, dispatch_key)
            return RoundTrip(op)

        def kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
            on_cpu = round_trip(op)
            self._record(str(op), CPU)
            return on_cpu(args, kwargs)

        return Registration(dispatch_key, kernel)

    def counts(self) -> dict[str, int]:
        """How many times each operator has run, by name."""
        with self._counting:
            return dict(self._counts)

    def reset(self) -> None:
        """Set the counts to zero."""
        with self._counting:
            self._counts.clear()

    def _record(self, name: str, device: torch.device) -> None:
        with self._counting:
            self._counts[name] += 1
        if self._on_run is not None:
            self._on_run(name, device)

    def _bind(self, op: Op, subject: Op) -> Op:
        """Run `op`, counted and placed as `subject`."""
        name, record, on_cpu = name_of(subject), self._record, RoundTrip(op)
        devices_at, mask = device_positions(op), placed_mask(op)
        stays_on = cache(lambda device: self._policy.place(subject, device).device == device)

        def bound(*args: Any, **kwargs: Any) -> Any:
            if devices_at:
                args = tuple(parse_device(arg) if at in devices_at else arg for at, arg in enumerate(args))
            accelerators = accelerators_in(args if mask is None else compress(args, mask))
            if kwargs:
                if "device" in kwargs:
                    kwargs["device"] = parse_device(kwargs["device"])
                accelerators += accelerators_in(kwargs.values())
            if accelerators and not all(map(stays_on, accelerators)):
                record(name, CPU)
                return on_cpu(args, kwargs)
            record(name, accelerators[0] if accelerators else CPU)
            return op(*args, **kwargs)

        return bound

    def _bind_wrapper(self, wrapper: Op, position: int) -> Op:
        bound_for = cache(partial(self._bind, wrapper))
        return lambda *args, **kwargs: bound_for(args[position])(*args, **kwargs)
