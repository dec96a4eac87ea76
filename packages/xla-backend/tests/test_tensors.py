"""How tensors cross into XLA and back: every way that a borrowed buffer could be stale, misread or misused."""

import io
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import xla_backend
from helpers import strictly, without_copies
from xla_backend.testing import assert_matches_eager


def test_sixty_four_bit_values_keep_every_bit():
    calls = [[torch.tensor([2**40, -(2**62)]), torch.tensor([1 + 1e-13], dtype=torch.float64)]]
    assert_matches_eager(lambda large, precise: (large + 1, precise * 2), calls, rtol=0, atol=0)


def test_lazy_negation_and_conjugation_are_resolved():
    step, z = strictly(lambda x: x * 2), torch.randn(1, dtype=torch.complex64)
    for x in (z, z, z.conj(), z.imag, z.conj().imag):
        torch.testing.assert_close(step(x), x * 2)
    assert_matches_eager(lambda z: ((z * 2).conj(), z.conj().imag + 1), [[z]])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_crosses_both_ways(dtype):
    x = torch.randn(3, 4)
    wide, narrow = strictly(lambda a, b: (a.float(), b.t().to(dtype)))(x.to(dtype), x)
    assert torch.equal(wide, x.to(dtype).float())
    assert torch.equal(narrow.view(torch.uint8), x.t().to(dtype).view(torch.uint8))


def test_a_narrowing_cast_really_rounds():
    assert_matches_eager(lambda x: x.bfloat16().float() - x, [[torch.randn(100)]], rtol=0, atol=0)


def test_results_have_eagers_strides_and_permuted_inputs_are_borrowed():
    def function(x):
        return x * 2, x.permute(3, 1, 0, 2).exp(), x.contiguous() + 1, x[:, :1] + 1, x.sin()[:, ::2]

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(without_copies(function)(x), function(x), check_stride=True)
    assert xla_backend.stats().bytes_copied == 0
    torch.testing.assert_close(strictly(function)(x), function(x), check_stride=True)


def test_writes_that_torch_does_not_track_are_seen():
    layer, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
    step = strictly(layer)
    for _ in range(4):
        layer.weight.data.mul_(2)
        layer.bias.numpy()[0] += 1
        torch.testing.assert_close(step(x), layer(x))
    layer.weight.data = layer.weight.data.t()
    torch.testing.assert_close(step(x), layer(x))


def test_a_storage_may_be_freed_and_come_back_elsewhere():
    weight, step = torch.randn(64), strictly(torch.sin)
    for _ in range(4):
        weight.untyped_storage().resize_(0)
        _in_its_place = torch.zeros(64)
        weight.untyped_storage().resize_(256)
        torch.testing.assert_close(step(weight.normal_()), weight.sin())


def test_a_misaligned_tensor_is_copied_on_every_call_and_counted():
    array = np.zeros(17, np.float32)
    array = array[1:] if array.ctypes.data % 64 == 0 else array[:-1]
    weight, step = torch.nn.Parameter(torch.from_numpy(array), requires_grad=False), without_copies(torch.exp)
    for _ in range(3):
        array += 1
        torch.testing.assert_close(step(weight), torch.from_numpy(np.exp(array)))
    assert xla_backend.stats().bytes_copied == 3 * array.nbytes


def test_weights_mapped_from_a_checkpoint_are_copied_once(tmp_path):
    layer, x = torch.nn.Linear(5, 3), torch.randn(2, 5)
    expected = layer(x)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "weights")
    layer.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    assert any(weight.data_ptr() % 64 for weight in layer.parameters())
    step = without_copies(layer)
    step(x)
    xla_backend.reset_stats()
    torch.testing.assert_close(step(x), expected)
    assert xla_backend.stats().bytes_copied == 0


def test_borrowing_a_weight_takes_no_reference_that_would_stop_a_swap():
    def references(backend):
        weight, step = (
            torch.nn.Parameter(torch.randn(4), requires_grad=False),
            torch.compile(torch.sin, backend=backend),
        )
        for _ in range(3):
            step(weight)
        return weakref.getweakrefcount(weight), weight._use_count()

    assert references("xla") == references("aot_eager")
    assert xla_backend.stats().executions == 3


def test_a_result_in_xlas_memory_behaves_as_any_tensor_but_cannot_grow():
    step, x = without_copies(lambda x: x.t() * 2), torch.randn(2, 3, requires_grad=True)
    step(x).mul_(3).sum().backward()
    assert (x.grad == 6).all()
    with torch.no_grad():
        assert torch.equal(torch.neg(x.t(), out=step(x)), -x.t())
        assert torch.equal(step(x).share_memory_(), x.t() * 2)
        torch.save(step(x), saved := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(saved.getvalue())), x.t() * 2)
        with pytest.raises(RuntimeError, match="not resizable"):
            step(x).resize_(100)


def test_results_gradients_and_state_can_be_resized_and_freed():
    model, x = torch.nn.Linear(256, 256), torch.randn(2, 256)
    optimizer = torch.optim.Adam(model.parameters())
    forward, step = strictly(lambda x: (y := model(x).tanh(), y[1:], y.argmax())), strictly(optimizer.step)
    address = model.weight.data_ptr()
    for _ in range(3):
        results = forward(x)
        results[0].sum().backward()
        step()
    assert model.weight.data_ptr() == address
    assert results[1].data_ptr() == results[0][1:].data_ptr()
    with torch.no_grad():
        grown = forward(x)[0]
        torch.testing.assert_close(grown.resize_(3, 256)[:2], model(x).tanh())
    for tensor in (*results, model.weight, model.weight.grad, *optimizer.state[model.weight].values()):
        assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_a_gradient_that_was_saved_in_the_forward_pass_is_ordinary_too():
    class Precomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x @ w)
            return x.sum()

        @staticmethod
        def backward(ctx, _grad):
            return *ctx.saved_tensors, None

    x, w = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)
    (gradient,) = torch.autograd.grad(strictly(lambda x, w: Precomputed.apply(x, w))(x, w), x)
    torch.testing.assert_close(gradient, x @ w)
    assert gradient.untyped_storage().resizable()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_only_what_the_caller_gets_is_copied(mode):
    def loss(x, w):
        return torch.special.airy_ai((x @ x).tanh()).abs().sum() + (x @ w.sin()).sigmoid().sum()

    x, w = torch.randn(32, 32), torch.randn(32, 32, requires_grad=True)
    result = torch.compile(loss, backend="xla", mode=mode)(x, w)
    assert xla_backend.stats().executions == 2
    assert xla_backend.stats().bytes_copied == (result.nbytes if mode == "default" else 0)
    assert result.untyped_storage().resizable() == (mode == "default")


def test_inference_mode_and_autocast():
    layer, x = torch.nn.Linear(8, 8), torch.randn(2, 8)
    step = strictly(lambda x: layer(x.mul_(2)).softmax(-1))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            expected = layer(x * 2).softmax(-1)
            torch.testing.assert_close(step(x.clone()), expected)
    assert xla_backend.stats().executions == 2
