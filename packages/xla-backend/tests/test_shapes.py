"""Which shapes are compiled, when, and on which thread."""

import logging
import threading

import pytest
import torch
import transformers
import xla_backend
from helpers import run_script, strictly
from xla_backend import wait_for_compiles, warm
from xla_backend.execution.stage import _stages
from xla_backend.graph.symbols import Valuation
from xla_backend.padding.bucket_sizes import BucketSizes
from xla_backend.runtimes.pjrt.pjrt_runtime import PjrtRuntime
from xla_backend.testing import assert_matches_eager


def paddable(x):
    return x.softmax(0)


def unpaddable(x):
    return x.flip(0)


def vectors(*lengths):
    return [(torch.randn(length),) for length in lengths]


def counts():
    stats = xla_backend.stats()
    return stats.compiles, stats.eager_runs


def call(compiled, function, *lengths):
    for args in vectors(*lengths):
        torch.testing.assert_close(compiled(*args), function(*args))


def compile_dynamic(function, backend="xla", **options):
    return torch.compile(function, backend=backend, dynamic=True, options=options)


def stage_of_latest_graph(before):
    (stage,) = set(_stages) - before
    return stage


def test_the_first_shapes_are_exact_and_the_rest_share_a_bucket():
    compiled = compile_dynamic(paddable, zero_copy=True)
    call(compiled, paddable, 20, 21, 22, 20)
    assert (counts(), xla_backend.stats().bytes_copied) == ((3, 0), 0)
    call(compiled, paddable, *range(17, 65))
    assert counts() == (4, 0)


def test_default_buckets_waste_at_most_a_quarter_where_the_size_carries_the_work():
    before, layer = set(_stages), torch.nn.Linear(1024, 1024).requires_grad_(False)
    compile_dynamic(lambda x: layer(x))(torch.randn(2, 64, 1024))
    template = stage_of_latest_graph(before).template
    batch, length = sorted(template.symbols, key=template.names.get)
    ladder = BucketSizes(template, frozenset([batch]), None)
    for size in range(1, 600):
        assert 0.75 <= size / ladder.round_up(Valuation({batch: size, length: 64}))(batch) <= 1


def test_a_shape_without_a_bucket_runs_in_eager_until_it_recurs():
    compiled = compile_dynamic(unpaddable)
    call(compiled, unpaddable, *range(2, 12))
    wait_for_compiles()
    assert counts() == (3, 7)
    call(compiled, unpaddable, 11)
    wait_for_compiles()
    call(compiled, unpaddable, 11, 11)
    assert counts() == (4, 8)


def test_more_shapes_than_the_cache_holds_do_not_compile_for_ever():
    compiled = compile_dynamic(unpaddable, max_executables=1)
    call(compiled, unpaddable, 2, 3, 4)
    for length in [5, 6] * 30:
        call(compiled, unpaddable, length)
        wait_for_compiles()
    assert counts()[0] <= 3 + 2 * 4


def test_strict_compiles_at_once():
    assert assert_matches_eager(unpaddable, vectors(2, 3, 4, 5), dynamic=True).compiles == 4


def test_a_size_may_be_a_rounded_float():
    def upsampled(x):
        y = torch.nn.functional.interpolate(x[None, None], scale_factor=1.7)
        return y.flatten() * y.shape[2]

    assert assert_matches_eager(upsampled, vectors(5, 6), dynamic=True).compiles == 2


def test_buckets_can_be_turned_off():
    call(compile_dynamic(paddable, buckets=False), paddable, 2, 3, 4, 5)
    assert counts() == (3, 1)


def test_deterministic_mode_compiles_at_once():
    torch.use_deterministic_algorithms(True)
    try:
        call(compile_dynamic(unpaddable), unpaddable, 2, 3, 4, 5)
    finally:
        torch.use_deterministic_algorithms(False)
    assert counts() == (4, 0)


def test_a_seed_gives_the_same_numbers_whichever_shapes_came_before():
    compiled = compile_dynamic(lambda x: x + torch.rand_like(x))

    def draw(length):
        torch.manual_seed(1)
        return compiled(torch.zeros(length, 2))

    as_fourth = [draw(length) for length in (3, 4, 5, 6)][-1]
    assert counts() == (4, 0)
    xla_backend.clear_caches()
    assert torch.equal(draw(6), as_fourth)


class EagerRuntime:
    """Not persistent, and so never asked to compile in the background."""

    def refusal(self, node):
        return "no masks here" if node.target is torch.ops.aten.where.self else None

    def compile(self, program):
        assert threading.current_thread() is threading.main_thread()
        return lambda tensors: program.module(*tensors)


def test_a_runtime_that_cannot_mask_or_wait_compiles_each_shape():
    before = set(_stages)
    call(compile_dynamic(paddable, xla_backend.make_backend(EagerRuntime())), paddable, *range(2, 8))
    assert counts() == (6, 0)
    assert "no masks here" in stage_of_latest_graph(before).bucketing.forecast().reason


def test_the_cause_of_exact_shapes_is_known_after_one_call():
    before = set(_stages)
    call(compile_dynamic(unpaddable), unpaddable, 5)
    assert stage_of_latest_graph(before).bucketing.forecast().node.target is torch.ops.aten.flip.default


def test_a_background_compile_runs_while_dynamo_traces(monkeypatch):
    compiled = compile_dynamic(unpaddable)
    call(compiled, unpaddable, 2, 3, 4, 5)
    tracing, compile_now = threading.Event(), PjrtRuntime.compile
    monkeypatch.setattr(PjrtRuntime, "compile", lambda *args: tracing.wait(60) and compile_now(*args))
    call(compiled, unpaddable, 5)

    def decompose_slowly(x):
        tracing.set()
        wait_for_compiles()
        return x * 2

    backend = xla_backend.make_backend(EagerRuntime(), decompositions={torch.ops.aten.sin.default: decompose_slowly})
    assert torch.compile(torch.sin, backend=backend)(torch.ones(1)) == 2
    xla_backend.reset_stats()
    call(compiled, unpaddable, 5)
    assert counts() == (0, 0)


IN_FLIGHT = """
import threading, torch
from xla_backend.runtimes.pjrt.pjrt_runtime import PjrtRuntime

compiled = torch.compile(lambda x: x.flip(0), backend="xla", dynamic=True)
for length in (2, 3, 4, 5, 6):
    compiled(torch.ones(length))
started, compile_now = threading.Event(), PjrtRuntime.compile

def compile_during_exit(*args):
    started.set()
    threading.main_thread().join()
    executable = compile_now(*args)
    print("compiled")
    return executable

PjrtRuntime.compile = compile_during_exit
for length in (5, 6):
    compiled(torch.ones(length))
started.wait()
"""


def test_the_process_exits_cleanly_with_a_compile_in_flight():
    finished = run_script(IN_FLIGHT)
    assert finished.stdout.startswith("compiled")
    assert "Traceback" not in finished.stderr


def test_a_recompile_logs_which_size_changed(caplog):
    with caplog.at_level(logging.INFO, "xla_backend"):
        call(compile_dynamic(paddable), paddable, 5, 7)
    assert "x.size()[0] changed from 5 to 7" in caplog.text


@pytest.mark.parametrize(("function", "later"), [(paddable, range(2, 33)), (unpaddable, [8, 16, 20, 24, 32])])
def test_nothing_compiles_after_warming(function, later):
    compiled = torch.compile(function, backend="xla", options={"buckets": [8, 16, 32]})
    warm(compiled, [torch.ones(8), (torch.ones(16),), {"x": torch.ones(32)}, *vectors(20, 24)])
    xla_backend.reset_stats()
    call(compiled, function, *later)
    assert counts() == (0, 0)


def test_what_a_stage_remembers_is_bounded():
    before, compiled = set(_stages), compile_dynamic(paddable, buckets=[2000])
    call(compiled, paddable, *range(2, 1002))
    stage = stage_of_latest_graph(before)
    assert len(stage.executables) == 4
    assert len(stage.bucketing.padded_calls) <= 256


def assert_generates_with_few_compiles(model, prompt):
    mask, outputs = torch.ones_like(prompt), {"output_logits": True, "return_dict_in_generate": True}
    mask[0, :2] = 0  # The first prompt is shorter.

    def generate():
        options = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
        return model.generate(prompt, attention_mask=mask, **options, **outputs).logits

    expected = generate()
    model.forward = strictly(model.forward)
    for ours, theirs in zip(generate(), expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * float(theirs.abs().max()))
    assert xla_backend.stats().compiles <= 10


def test_generate_with_a_growing_cache():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    assert_generates_with_few_compiles(model.eval(), torch.randint(3, 50, (2, 5)))


@pytest.mark.pretrained
def test_distilgpt2_generates_with_few_compiles():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert_generates_with_few_compiles(model, torch.randint(100, 20_000, (2, 7)))
