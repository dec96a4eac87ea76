"""The `Runtime` protocol on torch_xla."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch_xla.runtime as xr
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from xla_backend._compat._torch import OpOverload
from xla_backend.graph.nodes import packet_of, packets_named, tensors_at
from xla_backend.lowering.interpreter import refusal
from xla_backend.lowering.registry import rule_for, user_rules
from xla_backend.runtime import Executable, Program
from xla_backend.runtimes.lazy import _torch_xla
from xla_backend.runtimes.lazy.lazy_executable import LazyExecutable
from xla_backend.runtimes.lazy.probing import Prober
from xla_backend.runtimes.lazy.recording import Variant

_NEED_LAPACK = packets_named("_linalg_eigh _linalg_svd linalg_pinv")


class LazyRuntime:
    def __init__(self, device: torch.device) -> None:
        self._prober = Prober(device)
        self._shardings: dict[str, Any] = {}
        # torch_xla marks a buffer, and an update replaces it. The tensor stays a donor.
        self._donors = WeakIdKeyDictionary()
        self._arities_asked: set[int] = set()

    def refusal(self, node: fx.Node) -> str | None:
        if foreign := {tensor.dtype for tensor in tensors_at(node)} - _torch_xla.DTYPES:
            return f"torch_xla cannot compute in {foreign.pop()}"
        if packet_of(node) in _NEED_LAPACK and node.target not in user_rules:
            return "its lowering calls LAPACK, which torch_xla lacks"
        is_foreign_operator = isinstance(node.target, OpOverload) and node.target.namespace not in ("aten", "prims")
        return self._prober.refusal(node) if is_foreign_operator and not rule_for(node.target) else refusal(node)

    def variant(self, tensors: Sequence[Tensor]) -> Variant:
        shardings = self._shardings_of(tensors) if xr.is_spmd() else ()
        return Variant(_torch_xla.matmul_precision(), self._donors_among(tensors), shardings)

    def compile(self, program: Program) -> Executable:
        if program.compiler_options:
            warnings.warn("torch_xla ignores compiler_options. Give it XLA's flags in XLA_FLAGS.", stacklevel=2)
        return LazyExecutable(program)

    def _donors_among(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        # Asking every tensor on every call would slow small models by a tenth, so a graph without donors asks once.
        if not self._donors and len(tensors) in self._arities_asked:
            return ()
        self._arities_asked.add(len(tensors))
        self._donors.update({tensor: True for tensor in tensors if not tensor.is_cpu and _torch_xla.is_donor(tensor)})
        return tuple(position for position, tensor in enumerate(tensors) if tensor in self._donors)

    def _shardings_of(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """One object for each distinct sharding, so that keys can compare them by identity."""
        tensors = [tensor for tensor in tensors if not tensor.is_cpu]
        _torch_xla.materialise(tensors)  # Only its execution decides how a pending tensor is sharded.
        texts = _torch_xla.sharding_texts(tensors)
        for text, tensor in zip(texts, tensors, strict=True):
            if text not in self._shardings:
                is_split = text not in ("", "{replicated}", "{unknown}")
                self._shardings[text] = _torch_xla.sharding_of(tensor) if is_split else None
        return tuple(map(self._shardings.__getitem__, texts))
