"""Running an operator on the CPU, for tensors that live elsewhere."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from xla_transfer import move

from xla_fallback._operator import FallbackError, Op, name_of
from xla_fallback._placement import CPU
from xla_fallback._torch import schema_of, tree_leaves, tree_map

# Batch and instance norm update these, and their schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")
# These may mix devices; the result is where this argument is.
_FOLLOWS_ARGUMENT = {"aten.copy.default": 0, "aten.copy_.default": 0, "aten.type_as.default": 1}
# Eager leaves this result on the CPU: batch sizes, and the token that orders effects.
_CPU_RESULT = {"aten._pack_padded_sequence.default": 1, "higher_order.with_effects": 0}


class RoundTrip:
    """Moves one operator's arguments to the CPU, and its results and writes back."""

    def __init__(self, op: Op) -> None:
        self._op, self._name, self._schema = op, name_of(op), schema_of(op)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves = tree_leaves((args, kwargs))
        home = self._result_device(args, leaves)
        # By identity, so that a tensor passed twice is still one tensor.
        originals = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        staged = {key: move(tensor, CPU).value for key, tensor in originals.items()}
        moved = {key for key in staged if staged[key] is not originals[key]}
        written, suspect = self._writes(args, kwargs) if self._schema else (set(), moved)
        before = {key: staged[key].detach().clone() for key in suspect & moved}

        cpu_args, cpu_kwargs = tree_map(lambda leaf: staged.get(id(leaf), self._for_cpu(leaf)), (args, kwargs))
        results = self._op(*cpu_args, **cpu_kwargs)

        original_of = {id(staged[key]): originals[key] for key in (written if self._schema else staged)}
        if not self._schema:
            self._refuse_views(results, [staged[key] for key in moved])
        changed = (written & moved) | {key for key in before if _differs(staged[key], before[key])}
        for key, tensor in originals.items():
            if key in changed:
                _write_back(tensor, staged[key])
        return self._send_home(results, home, original_of)

    def _send_home(self, results: Any, home: torch.device, original_of: dict[int, Tensor]) -> Any:
        """A result that is one of the moved arguments becomes the caller's own tensor again."""

        def send(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            return original_of[id(leaf)] if id(leaf) in original_of else move(leaf, home).value

        if (stays := _CPU_RESULT.get(self._name)) is not None:
            return tuple(result if at == stays else tree_map(send, result) for at, result in enumerate(results))
        return tree_map(send, results)

    def _result_device(self, args: Sequence[Any], leaves: list[Any]) -> torch.device:
        if (position := _FOLLOWS_ARGUMENT.get(self._name)) is not None:
            return torch.device(args[position].device)
        devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_cpu}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise FallbackError(f"{self._name} was given tensors on {names}. Move them to one device first.")
        return next((leaf for leaf in leaves if isinstance(leaf, torch.device)), next(iter(devices), CPU))

    def _writes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[set[int], set[int]]:
        """The identities of the tensors that the schema says are written, and of those that may be all the same."""
        written: set[int] = set()
        suspect: set[int] = set()
        for position, formal in enumerate(self._schema.arguments):
            declared = formal.alias_info is not None and formal.alias_info.is_write
            if declared or formal.name in _UNDECLARED_WRITES:
                value = args[position] if position < len(args) else kwargs.get(formal.name)
                (written if declared else suspect).update(id(t) for t in tree_leaves(value) if isinstance(t, Tensor))
        return written, suspect

    def _for_cpu(self, leaf: object) -> object:
        if isinstance(leaf, torch.device):
            return CPU
        if not isinstance(leaf, torch.Generator) or leaf.device.type == "cpu":
            return leaf
        if leaf.device.type != "cuda":
            raise FallbackError(
                f"{self._name} has to run on the CPU, which cannot use a generator on {leaf.device}. "
                "Pass a CPU generator, or none."
            )
        # Drawing the seed from the generator advances it, and keeps the results a function of its state.
        seed = torch.randint(2**62, (), generator=leaf, device=leaf.device)
        return torch.Generator().manual_seed(int(seed))

    def _refuse_views(self, results: object, staged: list[Tensor]) -> None:
        for result in tree_leaves(results):
            if isinstance(result, Tensor) and any(result is not t and _shares_storage(result, t) for t in staged):
                raise FallbackError(
                    f"{self._name} returns a view of its argument, and a view cannot survive the move from the CPU. "
                    "Call it directly, or return a clone."
                )


def _shares_storage(first: Tensor, second: Tensor) -> bool:
    return first.layout == second.layout == torch.strided and first.untyped_storage() is second.untyped_storage()


def _differs(first: Tensor, second: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        dense = tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
        return dense.view(-1).view(torch.uint8)

    return first.shape != second.shape or not torch.equal(bits(first), bits(second))


def _write_back(original: Tensor, updated: Tensor) -> None:
    if original.shape != updated.shape:
        original.resize_(updated.shape)
    original.copy_(updated)
