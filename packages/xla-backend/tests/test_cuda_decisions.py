"""What the backend decides for a GPU, checked without one: XLA's CPU client stands in for the card."""

import contextlib
import dataclasses
import functools
import math
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
import xla_backend
from jaxlib import xla_client
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from xla_backend import _jax, pjrt
from xla_backend._torch import static_fake_mode
from xla_backend.backend import accelerator_of
from xla_backend.lowering import cudnn
from xla_backend.lowering.cudnn import CudaTarget, supports_fused_attention
from xla_backend.lowering.stablehlo import Convention, emit_stablehlo, trace_program
from xla_backend.options import Options
from xla_backend.pjrt import cuda
from xla_backend.pjrt.cpu import CpuDevice
from xla_backend.pjrt.runtime import CudaRuntime
from xla_backend.planning import plan_graph
from xla_fallback import Dispatcher

aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
READY = 77


class Stream:
    def __init__(self, log, cuda_stream):
        self.log, self.cuda_stream = log, cuda_stream

    def wait_stream(self, other):
        self.log.append(("wait", self.cuda_stream, other.cuda_stream))

    def synchronize(self):
        self.log.append(("synchronize", self.cuda_stream))


class Card:
    """A `CudaDevice` that computes on the CPU, and logs what it asks of torch's streams and of XLA."""

    def __init__(self, monkeypatch):
        self.log, self.failures, self.guards = [], [], []
        self.default = self.current = Stream(self.log, 0)
        self.is_capturing = False
        real_import, real_export, real_compile = _jax.import_capsule, _jax.export_capsule, _jax.compile_module

        def import_capsule(capsule, handle, stream):
            self.record("import", stream)
            return real_import(capsule, handle, None)

        def export_capsule(array, stream):
            self.record("export", stream)
            return real_export(array)

        def compile_module(handle, module, flags):
            assert self.guards
            self.text, self.flags = str(module), flags
            loaded = real_compile(handle, module, flags)
            return SimpleNamespace(execute_sharded=functools.partial(self.execute, loaded))

        for function in (import_capsule, export_capsule, compile_module):
            monkeypatch.setattr(_jax, function.__name__, function)
        streams = SimpleNamespace(
            device=self.guard,
            ExternalStream=lambda handle, index: Stream(self.log, handle),
            default_stream=lambda index: self.default,
            current_stream=lambda index: self.current,
            is_current_stream_capturing=lambda: self.is_capturing,
            empty_cache=lambda: self.log.append(("empty_cache",)),
        )
        monkeypatch.setattr(cuda, "torch", SimpleNamespace(**{**vars(torch), "cuda": streams}))
        self.device = cuda.CudaDevice(0, self.handle(0))
        self.device.handle, self.device.has_fused_attention = CpuDevice.get().handle, False
        self.device.importer = dataclasses.replace(self.device.importer, devices=("cpu",), alignment=64)

    @staticmethod
    def handle(index):
        return SimpleNamespace(local_hardware_id=index, get_stream_for_external_ready_events=lambda: READY)

    @contextlib.contextmanager
    def guard(self, index):
        self.guards.append(index)
        try:
            yield
        finally:
            self.guards.pop()

    def record(self, *event):
        assert self.guards, "XLA would change torch's current device"
        self.log.append(event)

    def execute(self, loaded, operands):
        self.record("execute")
        if self.failures:
            raise jax.errors.JaxRuntimeError(self.failures.pop())
        return loaded.execute_sharded(operands)

    def compile(self, function, dynamic=None, **options):
        pipeline = pjrt.pipeline(CPU)
        runtime = CudaRuntime(self.device)
        backend = xla_backend.make_backend(runtime, decompositions=pipeline.decompositions, passes=pipeline.passes)
        options = {"strict": True, **options}
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic, options=options)

    def events_of(self, function, *args):
        self.log.clear()
        function(*args)
        return list(self.log)


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


def add(x, y):
    return x + y


# Streams and memory


def test_xla_waits_for_torch_and_torch_for_xla_even_when_every_operand_stays_borrowed(card):
    compiled, x, y = card.compile(add), torch.ones(4), torch.ones(4)
    for _ in range(2):
        compiled(x, y)
    legacy_stream = 1
    assert card.events_of(compiled, x, y) == [
        ("wait", READY, 0),
        ("import", READY),
        ("execute",),
        *[("export", legacy_stream)] * 2,
    ]
    assert "tensor<i64>" in card.text.partition("->")[0], "the fence is a parameter, though nothing reads it"
    assert xla_backend.stats().bytes_copied == 0


def test_the_fence_follows_the_copies_of_operands(card):
    events = card.events_of(card.compile(add), torch.ones(8)[::2], torch.ones(4))
    assert events[:4] == [("import", None), ("import", None), ("wait", READY, 0), ("import", READY)]


def test_a_change_of_stream_is_followed_and_the_old_stream_is_still_waited_for(card):
    compiled, x = card.compile(add), torch.ones(4)
    for handle in (5, 6):
        card.current = Stream(card.log, handle)
        events = card.events_of(compiled, x, x)
    before = events[: events.index(("import", READY))]
    assert {event[2] for event in before if event[0] == "wait"} == {0, 5, 6}
    assert {event[1] for event in events if event[0] == "export"} == {6}


@pytest.mark.parametrize("is_compiling", [False, True])
def test_a_dropped_result_returns_to_xla_only_behind_a_fence(card, is_compiling):
    compiled, x = card.compile(add), torch.ones(4)
    view = compiled(x, x)[1:]
    assert (4,) not in [array.shape for array in card.device._dropped], "a view keeps it in use"
    del view
    _jax.collect_garbage()
    watch = weakref.ref(card.device._dropped[-1], lambda _: card.log.append(("freed",)))
    with card.device.compiling() if is_compiling else contextlib.nullcontext():
        events = card.events_of(compiled, x, x)
    assert watch() is None
    assert events.index(("import", READY)) < events.index(("freed",))
    assert (events.index(("freed",)) > events.index(("execute",))) == is_compiling


def test_running_out_of_memory_empties_torchs_cache_then_raises_and_the_next_call_works(card):
    compiled, x = card.compile(add), torch.ones(4)
    shortage = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes."
    card.failures = [shortage]
    assert ("empty_cache",) in card.events_of(compiled, x, x)
    card.failures = [shortage] * 2
    with pytest.raises(torch.OutOfMemoryError):
        compiled(x, x)
    assert compiled(x, x).tolist() == [2] * 4


def test_running_out_of_memory_while_compiling_is_not_remembered(card, monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    compiled, x = card.compile(add, strict=False), torch.ones(4)
    with monkeypatch.context() as patch:
        patch.setattr(_jax, "compile_module", fail)
        with pytest.raises(torch.OutOfMemoryError):
            compiled(x, x)
    compiled(x, x)
    assert (xla_backend.stats().executions, xla_backend.stats().eager_runs) == (1, 0)


def test_a_bad_index_is_asserted_on_the_device(card):
    with pytest.raises(RuntimeError, match="failed its operator's check"):
        card.compile(lambda x, index: x[index])(torch.ones(4), torch.tensor([9]))


def test_a_cuda_graph_captures_eager_kernels_and_that_is_counted(card):
    compiled, x = card.compile(add, strict=False), torch.ones(4)
    compiled(x, x)
    card.is_capturing = True
    assert ("execute",) not in card.events_of(compiled, x, x)
    assert xla_backend.stats().eager_runs == 1


# Devices and errors


@pytest.fixture
def no_client(card, monkeypatch):
    monkeypatch.setattr(cuda.CudaDevice, "_client", None)
    monkeypatch.setattr(cuda.CudaDevice, "_instances", {})


@pytest.mark.usefixtures("no_client")
def test_gpus_share_a_client_and_are_found_by_ordinal(monkeypatch):
    clients = [SimpleNamespace(local_devices=lambda: [Card.handle(1), Card.handle(3)])]
    monkeypatch.setattr(_jax, "make_cuda_client", clients.pop)
    assert [cuda.CudaDevice.get(index).handle.local_hardware_id for index in (3, 1)] == [3, 1]
    with pytest.raises(RuntimeError, match="on cuda:0, but XLA sees only cuda:1, cuda:3"):
        cuda.CudaDevice.get(0)


@pytest.mark.usefixtures("no_client")
@pytest.mark.parametrize(("is_installed", "state"), [(False, "is not installed"), (True, "did not load")])
def test_a_missing_plugin_is_an_error_that_says_what_to_install(monkeypatch, is_installed, state):
    monkeypatch.setattr(_jax, "make_cuda_client", lambda: None)
    monkeypatch.setattr(_jax, "has_cuda_plugin", lambda: is_installed)
    with pytest.raises(ImportError, match=rf'{state}.*pip install "jax\[cuda1[23]\]'):
        pjrt.pipeline(GPU)


def test_two_gpus_are_an_error_that_names_both():
    with FakeTensorMode():
        first, second, scalar = (torch.empty((), device=device) for device in ("cuda:0", "cuda:1", "cpu"))
    assert accelerator_of([second, scalar]) == torch.device("cuda:1")
    with pytest.raises(ValueError, match="cuda:0 and cuda:1"):
        accelerator_of([first, second])


def test_a_program_is_compiled_and_reloaded_for_the_device_given_and_not_the_clients_first():
    second = xla_client.make_cpu_client(asynchronous=False, num_devices=2).local_devices()[1]
    with jax.default_device(second):
        module = jax.jit(jnp.negative).trace(jax.ShapeDtypeStruct((4,), "float32")).lower().compiler_ir()
    compiled = _jax.compile_module(second, module, {})
    for loaded in (compiled, _jax.load_executable(second, compiled.serialize(), {})):
        operand = _jax.import_capsule(torch.ones(4).__dlpack__(), second, None)
        ((result,),) = loaded.execute_sharded([operand]).disassemble_into_single_device_arrays()
        assert result.devices() == {second}


def test_the_card_is_not_reserved_and_no_gpu_is_hidden_unless_the_user_says_so(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    assert _jax.cuda_client_options()["preallocate"] is False
    assert "visible_devices" not in _jax.cuda_client_options()
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    monkeypatch.setattr(_jax.xla_bridge.CUDA_VISIBLE_DEVICES, "value", "1")
    assert _jax.cuda_client_options().items() >= {"preallocate": True, "visible_devices": [1]}.items()


# Precision


@pytest.fixture
def settings():
    def restore():
        torch.use_deterministic_algorithms(False)
        torch.backends.fp32_precision = "none"
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.cudnn.allow_tf32 = True

    yield
    restore()


def precision_of(text, operation):
    (line,) = (line for line in text.splitlines() if f"stablehlo.{operation}" in line)
    return "full" if "HIGHEST" in line else "tf32"


@pytest.mark.usefixtures("settings")
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: torch.set_float32_matmul_precision("high"), ("tf32", "tf32")),
        (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), ("tf32", "tf32")),
        (lambda: setattr(torch.backends.cudnn, "allow_tf32", False), ("full", "full")),
        (lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"), ("full", "full")),
        (lambda: setattr(torch.backends, "fp32_precision", "tf32"), ("tf32", "tf32")),
    ],
    ids=["high", "old matmul", "old cudnn", "new cudnn", "inherited"],
)
def test_precision_follows_torch_and_is_in_the_key(card, change, expected):
    program = fake_program(lambda x, w: F.conv2d(x, w).flatten(1) @ w.flatten(1), (1, 4, 3, 3), (4, 4, 3, 3))
    runtime = CudaRuntime(card.device)
    before = runtime.variant([])
    change()
    for target, wanted in ((before, ("full", "tf32")), (runtime.variant([]), expected)):
        text = stablehlo(program, target)
        assert (precision_of(text, "dot_general"), precision_of(text, "convolution")) == wanted
    assert runtime.variant([]) != before
    assert repr(runtime.variant([])) != repr(before), "the disk tier goes by the text"


@pytest.mark.usefixtures("settings")
def test_deterministic_mode_reaches_xla_and_turns_off_fused_attention(card):
    torch.use_deterministic_algorithms(True)
    card.compile(add)(torch.ones(4), torch.ones(4))
    assert card.flags["xla_gpu_deterministic_ops"]
    assert not CudaTarget.current(has_fused_attention=True).fuses_attention


# Lowering fake CUDA tensors


def fake_graph(function, *shapes, dtype=torch.float32, **options):
    pipeline = dataclasses.replace(pjrt.pipeline(CPU), device=GPU)
    with static_fake_mode():
        fakes = [torch.empty(shape, dtype=dtype, device=GPU) for shape in shapes]
        captured, traced = make_fx(lambda *args: [function(*args)], pre_dispatch=True)(*fakes), []
    pipeline.trace(captured, fakes, lambda graph: traced.append(graph) or graph, pipeline.decompositions)
    (module,) = traced
    return module, plan_graph(module, pipeline, Options(**options))


def fake_program(function, *shapes, dtype=torch.float32):
    module, plan = fake_graph(function, *shapes, dtype=dtype)
    assert not plan.refusals
    return xla_backend.Program("main", module, GPU)


def stablehlo(program, target):
    convention, backends = Convention.of(program), dict(_jax.xla_bridge._backends)
    with jax.default_device(CpuDevice.get().handle):
        text = str(emit_stablehlo(trace_program(program, convention, target), convention, target))
    assert _jax.xla_bridge._backends == backends, "it started JAX's global backends"
    return text


@pytest.mark.parametrize(
    ("function", "shapes", "operation"),
    [
        (lambda x, w: F.conv2d(x, w, padding=1), [(8, 64, 32, 32), (64, 64, 3, 3)], "convolution"),
        pytest.param(
            lambda x, w: F.conv2d(x, w, groups=8),
            [(1, 8, 9, 9), (8, 1, 3, 3)],
            "convolution",
            marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="torch asks the driver, even for fake tensors"),
        ),
        (F.conv2d, [(1, 8, 9, 9), (8, 8, 1, 1)], "convolution"),
        (F.linear, [(4, 256), (256, 256)], "dot_general"),
    ],
    ids=["winograd", "depthwise", "patches", "few rows"],
)
def test_the_cpus_rewrites_are_not_applied(function, shapes, operation):
    text = stablehlo(fake_program(function, *shapes), CudaTarget.current(has_fused_attention=True))
    assert text.count(f"stablehlo.{operation}") == 1
    assert "optimization_barrier" not in text


def test_a_fallback_stays_on_the_gpu_unless_the_cpu_is_asked_for():
    _, plan = fake_graph(lambda x: x.sin().exp().cos(), (8,), fallback_ops=["aten.exp"])
    (node,) = plan.refusals
    assert Dispatcher(device="auto").placement(node.target, GPU).device == GPU
    assert Dispatcher(device="cpu").placement(node.target, GPU).device == CPU


# Attention

KERNELS = {
    "flash": lambda q, k, v, mask, p, causal: aten._scaled_dot_product_flash_attention(q, k, v, p, causal)[0],
    "efficient": lambda *args: aten._scaled_dot_product_efficient_attention(*args[:4], True, *args[4:])[0],
    "cudnn": lambda *args: aten._scaled_dot_product_cudnn_attention(*args[:4], True, *args[4:])[0],
}


@pytest.mark.parametrize(
    ("query", "key", "dtype", "is_fused"),
    [
        ((2, 4, 16, 64), (2, 2, 16, 64), torch.bfloat16, True),
        ((2, 4, 16, 128), (2, 4, 32, 128), torch.float16, True),
        ((2, 4, 16, 64), (2, 4, 16, 64), torch.float32, False),
        ((2, 4, 16, 12), (2, 4, 16, 12), torch.bfloat16, False),
        ((2, 4, 16, 256), (2, 4, 16, 256), torch.bfloat16, False),
        ((2, 4, 1, 64), (2, 4, 16, 64), torch.bfloat16, False),
    ],
)
def test_cudnn_attention_is_used_where_it_applies(query, key, dtype, is_fused):
    def forward_and_backward(q, k):
        output, log_total, *sizes, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, k)
        args = (output, q, k, k, output, log_total, *sizes, 0.0, False, seed, offset)
        return aten._scaled_dot_product_flash_attention_backward(*args)[0]

    text = stablehlo(fake_program(forward_and_backward, query, key, dtype=dtype), CudaTarget.current(True))
    assert [f"__cudnn$fmhaSoftmax{name}(" in text.replace('"', "") for name in ("", "Backward")] == [is_fused] * 2


@pytest.mark.parametrize(
    ("capability", "version", "expected"),
    [("7.5", 92000, False), ("8.0", 91002, True), ("9.0", 0, False), ("10.3", 91002, False), ("12.0", 91200, True)],
)
def test_cudnn_attention_needs_a_recent_card_and_library(capability, version, expected):
    assert supports_fused_attention(capability, version) == expected


def operands(dtype=torch.float32, length=6, key_heads=4, width=8):
    """As a model has them: views of arrays in which positions come before heads."""
    shapes = [(2, length, heads, width) for heads in (4, key_heads, key_heads)]
    return [torch.randn(shape, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def hiding_a_row(dtype=torch.float32):
    mask = torch.randn(2, 1, 6, 6, dtype=dtype)
    mask[0, 0, 2] = mask[1, 0, :, 4] = -math.inf
    return mask


def reference(q, k, v, mask=None, causal=False, kept=1):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT / math.sqrt(q.shape[-1]) + (0 if mask is None else mask)
    if causal:
        scores = scores + torch.full(scores.shape[2:], -math.inf).triu(1)
    return ((aten._safe_softmax(scores, -1) * kept) @ v).to(q.dtype)


def assert_same_with_gradients(actual, expected, inputs, tolerance=1e-4):
    weights = torch.randn_like(expected)
    results = [(output, torch.autograd.grad(output, inputs, weights)) for output in (actual, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("kernel", "has_mask"), [("flash", False), ("efficient", True), ("cudnn", True)])
def test_cuda_attention_and_its_gradients(card, kernel, has_mask):
    inputs, mask = operands(key_heads=2 if kernel == "flash" else 4), hiding_a_row() if has_mask else None
    actual = card.compile(KERNELS[kernel])(*inputs, mask, 0.0, not has_mask)
    assert_same_with_gradients(actual, reference(*inputs, mask, not has_mask), inputs)


def test_the_sizes_that_attention_returns_may_be_symbolic(card):
    def attend(kernel, q, k, v):
        return kernel(q, torch.cat([k, q], 2), torch.cat([v, q], 2))

    compiled = card.compile(lambda *args: attend(lambda *qkv: KERNELS["flash"](*qkv, None, 0.0, False), *args), True)
    inputs = operands(length=5)
    assert_same_with_gradients(compiled(*inputs), attend(reference, *inputs), inputs)


def test_dropout_with_symbolic_sizes_that_drops_nearly_nothing(card):
    inputs = operands(length=5)
    compiled = card.compile(lambda *qkv: KERNELS["flash"](*qkv, None, 1e-9, True), dynamic=True)
    assert_same_with_gradients(compiled(*inputs), reference(*inputs, causal=True), inputs)


def test_a_trained_bias_gets_its_gradient(card):
    inputs = [*operands(), torch.randn(2, 4, 6, 6, requires_grad=True)]
    actual = card.compile(KERNELS["efficient"])(*inputs, 0.0, False)
    assert_same_with_gradients(actual, reference(*inputs), inputs)


@pytest.mark.parametrize(("kernel", "eager_pass"), [("flash", None), ("efficient", "forward"), ("cudnn", "backward")])
def test_dropout_uses_one_mask_for_both_passes_wherever_each_runs(card, kernel, eager_pass):
    q, k, _ = operands(length=8, key_heads=2 if kernel == "flash" else 4)
    # With the identity for values, the output shows which weights were kept.
    inputs = [q, k, torch.eye(8).repeat(*k.shape[:2], 1, 1).requires_grad_()]
    card.is_capturing = eager_pass == "forward"
    actual = card.compile(KERNELS[kernel], strict=False)(*inputs, None, 0.25, False)
    kept = actual.detach() != 0
    assert 0.65 < kept.float().mean() < 0.85
    assert actual.stride() == q.stride()
    card.is_capturing = eager_pass == "backward"
    assert_same_with_gradients(actual, reference(*inputs, kept=kept / 0.75), inputs)
    stats = xla_backend.stats()
    assert (stats.executions + stats.eager_runs, stats.eager_runs, stats.fallback_ops) == (2, bool(eager_pass), {})


def cudnn_in_jax(operands, bias, saved, *, scale, causal, layout, wants_log_total):
    """The contract of cuDNN's kernel, which takes no infinite bias."""

    def attend(query, key, value):
        scores = jnp.einsum(f"{layout},{layout.replace('T', 'S')}->BNTS", query, key) * scale
        scores += 0 if bias is None else jnp.where(jnp.isinf(bias), jnp.nan, bias)
        scores = jnp.where(jnp.tri(scores.shape[2], dtype=bool), scores, -jnp.inf) if causal else scores
        output = jnp.einsum(f"BNTS,{layout.replace('T', 'S')}->{layout}", jax.nn.softmax(scores), value)
        return output, jax.nn.logsumexp(scores, -1)

    (output, log_total), pull_back = jax.vjp(attend, *(x.astype("float32") for x in operands))
    if saved:
        # Zero, unless the saved arrays are not the forward pass's.
        error = abs(saved[0] - log_total).max() + abs(saved[1] - output).max()
        return [x + error for x in pull_back((saved[2].astype("float32"), jnp.zeros_like(log_total)))]
    return [output, log_total][: 1 + wants_log_total]


@pytest.mark.parametrize("heads_inside", [True, False])
def test_cudnn_is_given_what_it_expects(card, monkeypatch, heads_inside):
    layouts = []
    monkeypatch.setattr(
        cudnn, "cudnn_attention", lambda *args, **kw: layouts.append(kw["layout"]) or cudnn_in_jax(*args, **kw)
    )
    card.device.has_fused_attention = True
    inputs = [x if heads_inside else x.detach().contiguous().requires_grad_() for x in operands(torch.float16)]
    actual = card.compile(KERNELS["efficient"])(*inputs, None, 0.0, True)
    assert_same_with_gradients(actual, reference(*inputs, causal=True), inputs, 1e-2)
    with torch.no_grad():
        mask = hiding_a_row(torch.float16).expand(2, 4, 6, 6)
        actual = card.compile(KERNELS["cudnn"])(*inputs, mask, 0.0, False)
        torch.testing.assert_close(actual, reference(*inputs, mask), atol=1e-2, rtol=1e-2)
    assert layouts == ["BTNH" if heads_inside else "BNTH"] * 3


def test_attention_that_cudnn_cannot_compile_is_lowered_plainly(card, caplog):
    card.device.has_fused_attention = True
    inputs = [x.detach() for x in operands(torch.float16)]
    actual = card.compile(KERNELS["flash"])(*inputs, None, 0.0, False)
    torch.testing.assert_close(actual, reference(*inputs), atol=1e-2, rtol=1e-2)
    assert "tried without" in caplog.text


# CUDA's other operators


@pytest.mark.parametrize(("name", "gates", "has_bias"), [("lstm", 4, True), ("lstm", 4, False), ("gru", 3, True)])
def test_fused_recurrent_cells(card, name, gates, has_bias):
    fused = getattr(aten, f"_thnn_fused_{name}_cell").default
    if not fused.has_kernel_for_dispatch_key(torch.DispatchKey.Meta) or (torch.__version__ < "2.10" and not has_bias):
        pytest.skip("this torch cannot trace the operator")
    shapes = [(3, 5), (3, 4), (4 * gates, 5), (4 * gates, 4), *[(4 * gates,)] * (2 * has_bias)]
    x, state, *weights = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def cell(x, state, input_weight, hidden_weight, *biases):
        return torch.cat(fused(x @ input_weight.T, state @ hidden_weight.T, state, *biases)[:-1])

    expected = torch.cat(torch.lstm_cell(x, (state, state), *weights)) if name == "lstm" else torch.gru_cell(*inputs)
    assert_same_with_gradients(card.compile(cell)(*inputs), expected, inputs)


def test_cudnn_batch_norm(card):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(4, 3, 2, 2), (3,), (3,)]]
    ours, theirs = ([torch.zeros(3), torch.ones(3)] for _ in range(2))
    actual = card.compile(lambda *args: aten.cudnn_batch_norm(*args, True, 0.1, 1e-5)[0])(*inputs, *ours)
    assert_same_with_gradients(actual, F.batch_norm(inputs[0], *theirs, *inputs[1:], training=True), inputs)
    torch.testing.assert_close(ours, theirs)


def test_fused_dropout(card):
    x = (torch.rand(1000) + 1).requires_grad_()
    actual = card.compile(lambda x: aten._fused_dropout(x, 0.75)[0])(x)
    kept = actual.detach() != 0
    assert 0.65 < kept.float().mean() < 0.85
    assert_same_with_gradients(actual, x * kept / 0.75, [x])


def test_fused_rms_norm(card):
    def both_passes(grad, x, weight):
        y, scale = aten._fused_rms_norm(x, [8], weight, None)
        return y, aten._fused_rms_norm_backward(grad, x, [8], scale, weight, [True, True])

    fake_program(lambda x, weight: aten._fused_rms_norm(x, [8], weight, None)[0], (3, 8), (8,))
    grad, x, weight = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8)
    y, pull_back = torch.func.vjp(lambda x, weight: F.rms_norm(x, [8], weight), x, weight)
    torch.testing.assert_close(card.compile(both_passes)(grad, x, weight), (y, pull_back(grad)))
