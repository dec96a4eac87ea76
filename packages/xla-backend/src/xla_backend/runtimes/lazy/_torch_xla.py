"""Every private torch_xla name that the backend uses, and the private torch names that only this runtime needs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy
import torch
import torch_xla
from torch import Tensor
from torch._functorch import config as functorch_config
from torch._ops import resolve_key
from torch.utils._python_dispatch import TorchDispatchMode
from torch_xla.core import xla_builder
from torch_xla.distributed.spmd import ShardingType

from xla_backend._compat._torch import OpOverload, get_decompositions, tree_leaves
from xla_backend.graph.nodes import SYMBOLIC

aten = torch.ops.aten
_C = torch_xla._XLAC
_Key = torch._C.DispatchKey

placeholder: Callable[[Sequence[int], torch.dtype], Tensor] = xla_builder.create_placeholder_tensor
is_donor: Callable[[Tensor], bool] = _C._get_buffer_donation
set_donor: Callable[[Tensor, bool], bool] = _C._set_buffer_donation
sharding_texts: Callable[[Sequence[Tensor]], list[str]] = _C._get_xla_sharding_specs
sharding_of: Callable[[Tensor], Any] = _C._get_xla_op_sharding
annotate_sharding: Callable[[Tensor, Any], None] = _C._xla_annotate_custom_sharding
get_seed: Callable[[str], int] = _C._xla_get_rng_seed
set_seed: Callable[[int, str], None] = _C._xla_set_rng_seed
matmul_precision: Callable[[], str] = _C._xla_get_mat_mul_precision
build_hlo: Callable[[Sequence[Tensor]], bytes] = _C._get_xla_tensors_hlo_proto

_XLA_TYPES: dict[torch.dtype, str] = xla_builder._PT_XLA_TYPE_MAP
# A cached graph labels the wider unsigned types as signed.
DTYPES = frozenset(_XLA_TYPES) - {torch.uint16, torch.uint32, torch.uint64}

# The tensor ids of graph parameters that belong to no tensor.
SEED_ID: int = _C._get_seed_info_id()
SCALAR_ID = -1

# Stands in for a size that only the data decides.
_UNKNOWN_SIZE = 8

# The seed and the tracing switches belong to the whole process.
lock = threading.RLock()


class Evicted(Exception):
    """torch_xla's cache no longer holds the graph."""


class HostRead(Exception):
    """An operator asked for the values of a tensor that has none."""


def upload(tensor: Tensor, device: str) -> Tensor:
    """Unlike `to`, this never makes a scalar 0 or 1 into a pending constant."""
    return _C._xla_tensors_from_aten([tensor], [device])[0]  # type: ignore[no-any-return]


def materialise(tensors: Sequence[Tensor]) -> None:
    """Run the pending work that these tensors stand for, and no other."""
    needed = _C._check_tensor_need_materialization(tensors)
    if any(needed):
        pending = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
        # With `sync_xla_data`, an updated tensor would donate its old buffer, which other pending work may still read.
        _C._xla_sync_multi(pending, devices=[], wait=True, sync_xla_data=False)


def sharded_placeholder(shape: Sequence[int], dtype: torch.dtype, sharding: Any) -> Tensor:
    """`mark_sharding` needs data. A tensor that is annotated and then assigned a placeholder passes its sharding on."""
    tensor = placeholder(shape, dtype)
    # Replication is stated too, or XLA would split a parameter to suit its readers.
    annotate_sharding(tensor, sharding or _C.OpSharding([], [], [], int(ShardingType.REPLICATED)))
    aten._copy_from(placeholder(shape, dtype), tensor)
    sharding_of(tensor)
    return tensor


def parameters_of(results: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    """The id and the tensor behind each parameter of the graph that computes `results`."""
    return list(zip(*_C._get_tensors_xla_device_data_node(results), strict=True))


def parameter_id(placeholder: Tensor) -> int:
    return parameters_of([placeholder])[0][0]


def compile_graph(results: Sequence[Tensor]) -> bytes:
    """Put the graph that computes `results` in torch_xla's cache, and return its key."""
    key: bytes = _C._get_graph_hash(results)
    _C._xla_warm_up_cache(results, [])
    return key


def hlo_of(results: Sequence[Tensor], name: str) -> tuple[str, bytes, str]:
    """The graph that computes `results`, as text, a serialized proto and JSON."""
    context = _C.lowering.LoweringContext(name)
    context.build(results)
    computation = xla_builder.computation_from_module_proto(name, context.hlo())
    return xla_builder.get_computation_hlo(computation), context.hlo(), context.hlo_json()


def stablehlo_of(results: Sequence[Tensor]) -> tuple[str, bytes]:
    """The graph that computes `results`, as text and as portable bytecode."""
    return _C._get_stablehlo(results, "", [], False).decode(), _C._get_stablehlo(results, "", [], True)


def run_graph(key: bytes, parameters: Sequence[Tensor], device: str) -> list[Tensor]:
    if _C._xla_get_default_device() != device:
        with _current_device(device):
            return _run_here(key, parameters)
    return _run_here(key, parameters)


def _run_here(key: bytes, parameters: Sequence[Tensor]) -> list[Tensor]:
    try:
        return _C._run_cached_graph(key, parameters)  # type: ignore[no-any-return]
    except RuntimeError as error:
        if "Failed to get computation by hash" in str(error):
            raise Evicted from None
        raise


def call_hlo(module_proto: bytes, operands: Sequence[Tensor]) -> list[Tensor]:
    """The results of an HLO module, as pending work."""
    computation = xla_builder.computation_from_module_proto("partition", module_proto)
    return list(map(functional, _C._xla_user_computation("xla::partition", operands, computation)))


def stored_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `to`, but also where a kernel reports one dtype and stores another, as for `int32 + 0-d int64`."""
    wanted = _XLA_TYPES[dtype]
    tensor = tensor if tensor.dtype == dtype else tensor.to(dtype)
    if _C._xla_op_tensor_shape(tensor, "")["type"] == wanted:
        return tensor
    cast = xla_builder.create_computation("cast", lambda op: op.cast(wanted), xla_builder.tensor_shape([tensor]))
    return _C._xla_user_computation("xla::_op_cast", [tensor], cast)[0]  # type: ignore[no-any-return]


def functional(tensor: Tensor) -> Tensor:
    """A tensor made under a dispatch mode lacks torch_xla's functional wrapper, without which its views go wrong."""
    return tensor if torch._is_functional_tensor(tensor) else torch._to_functional_tensor(tensor)


@contextlib.contextmanager
def _switched(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def _current_device(device: str) -> contextlib.AbstractContextManager[None]:
    return _switched(_C._xla_get_default_device, _C._xla_set_default_device, device)


@contextlib.contextmanager
def tracing(device: str) -> Iterator[None]:
    """Record operators without running them, and leave the user's settings and random state as they were."""
    with (
        lock,
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        torch.utils._python_dispatch._disable_current_modes(),
        _current_device(device),
        _switched(_C._get_use_eager_mode, _C._set_use_eager_mode, False),
        # Numbers become constants, which XLA can fold, and not parameters.
        _switched(_C._get_xla_all_numbers_special_scalars, _C._set_xla_all_numbers_special_scalars, True),
        _switched(
            _C._xla_get_enable_alias_with_buffer_donor_config, _C._xla_set_enable_alias_with_buffer_donor_config, True
        ),
        # A new seed, so that a traced random operator does not continue the chain of the user's pending ones.
        _switched(lambda: get_seed(device), lambda seed: set_seed(seed, device), 0),
    ):
        yield


@contextlib.contextmanager
def no_host_reads() -> Iterator[None]:
    """Raise `HostRead` wherever torch_xla would fall back to the CPU, however deep inside a kernel."""
    # Printing a tensor evades dispatch modes, and executing a graph of placeholders would crash the process.
    with _switched(_C._get_allow_execution, _C._set_allow_execution, False), _KernelWatcher():  # type: ignore[no-untyped-call]
        yield


class _KernelWatcher(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket is aten.result_type:
            return torch.result_type(*args)
        args, kwargs = _numbers_as_tensors(op, args), kwargs or {}
        devices = [leaf.device if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves((args, kwargs))]
        uses_xla = any(isinstance(device, torch.device) and device.type == "xla" for device in devices)
        if not uses_xla and op is not aten._to_cpu.default:
            return op(*args, **kwargs)
        key = resolve_key(op, _Key.XLA)
        if _reads_values(op, args, kwargs) or not op.has_kernel_for_dispatch_key(key):
            raise HostRead
        with self:
            return op._op_dk(key, *args, **kwargs)


def _numbers_as_tensors(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """A number that a kernel wrapped in a tensor reaches Python unwrapped, and few operators take it back like that."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args
    return [
        torch.as_tensor(numpy.array(arg)) if isinstance(arg, Number) and str(formal.type) == "Tensor" else arg
        for arg, formal in zip(args, op._schema.arguments, strict=False)
    ]


def _reads_values(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if op is aten._to_copy.default:
        return bool(kwargs.get("device") and kwargs["device"].type != "xla")
    if op in (aten.copy_.default, aten.copy.default):
        return not args[0].is_xla
    return op in (aten._to_cpu.default, aten._local_scalar_dense.default)


def example_of(size: Any) -> Any:
    """A symbolic number's value in the example call, read without adding a guard. Anything else passes through."""
    if not isinstance(size, SYMBOLIC):
        return size
    node: Any = size.node
    expression = node.expr.xreplace(node.shape_env.var_to_val)
    return node.pytype(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


def decompose_before_autograd(*ops: OpOverload) -> None:
    """While a graph is traced, use torch's decompositions in place of torch_xla's autograd kernels."""
    for op, decomposition in get_decompositions(ops).items():
        if _Key.AutogradXLA not in op.py_kernels:
            op.py_impl(_Key.AutogradXLA)(functools.partial(_with_plain_statistics, decomposition))


def _with_plain_statistics(norm: Callable[..., Sequence[Tensor]], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """As in eager, a norm's saved statistics carry no gradient."""
    result, *statistics = norm(*args, **kwargs)
    return result, *(statistic.detach() for statistic in statistics)


@contextlib.contextmanager
def torchs_own_autograd(*kept_whole: OpOverload) -> Iterator[None]:
    """For this trace, undo what torch_xla's kernels change in how autograd sees an operator.

    They hide the definition of a composite such as `selu` or `qr`, which then silently gets no gradient. And they take
    apart each of `kept_whole`, for which the lowering has a rule.
    """
    kernels = {op: op.decompose for op in _shadowed_composites() if _Key.AutogradXLA not in op.py_kernels}
    kernels |= {op: functools.partial(op._op_dk, _Key.Autograd) for op in kept_whole}
    before = {op: op.py_kernels.pop(_Key.AutogradXLA, None) for op in kernels}
    for op, kernel in kernels.items():
        op.py_impl(_Key.AutogradXLA)(kernel)
    try:
        yield
    finally:
        for op, earlier in before.items():
            del op.py_kernels[_Key.AutogradXLA]
            op._dispatch_cache.clear()
            if earlier:
                op.py_impl(_Key.AutogradXLA)(earlier)


@functools.cache
def _shadowed_composites() -> list[OpOverload]:
    with_kernels = torch._C._dispatch_get_registrations_for_dispatch_key
    shadowed = set(with_kernels("XLA")) & set(with_kernels("CompositeImplicitAutograd"))
    names = (name.removeprefix("aten::").partition(".") for name in sorted(shadowed) if "::_" not in name)
    return [getattr(getattr(aten, packet), overload or "default") for packet, _, overload in names]


def recomputing_views() -> contextlib.AbstractContextManager[None]:
    """A view of an xla tensor is a copy, so the backward pass should make it again, not have it saved."""
    return functorch_config.patch(recompute_views=True)  # type: ignore[no-any-return]
