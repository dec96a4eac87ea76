"""Living in a real process: threads, forks, interrupts, JAX beside us, and memory over time."""

import ctypes.util
import gc
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import xla_backend
from helpers import run_script
from torch.multiprocessing.reductions import StorageWeakRef
from xla_backend.execution.background import background
from xla_backend.execution.stage import Stage

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("strict", [False, True])
def test_eight_threads_share_one_compiled_function(strict):
    layer = torch.nn.Linear(16, 16).requires_grad_(False)
    step = torch.compile(lambda x: layer(x).tanh(), backend="xla", dynamic=True, options={"strict": strict})
    step(torch.randn(4, 16))

    def work(thread):
        for call in range(200):
            x = torch.randn(4 + (thread + call) % 3, 16)
            torch.testing.assert_close(step(x), layer(x).tanh())

    # In torch 2.9, threads that enter and leave `dynamic=True` together leave it on for the whole process.
    with torch._dynamo.config.patch(assume_static_by_default=True), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    stats = xla_backend.stats()
    assert stats.executions + stats.eager_runs == 1601
    assert (stats.compiles, stats.eager_runs) == (3, 0) if strict else stats.executions > 500


def test_forked_workers_run_in_eager_and_exit():
    finished = run_script("""
        import os, sys, torch, xla_backend

        double = torch.compile(lambda x: x * 2, backend="xla")
        halve = torch.compile(lambda x: x / 2, backend="xla")

        def load(collate):
            items = torch.arange(8.0)
            workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 100}
            return list(torch.utils.data.DataLoader(items, 4, collate_fn=collate, **workers))

        def compiled_collate(items):
            return halve(double(torch.stack(items))), xla_backend.stats().eager_runs

        assert torch.equal(torch.cat(load(torch.stack)), torch.arange(8.0))
        assert double(torch.ones(4)).sum() == 8
        batches, eager_runs = zip(*load(compiled_collate))
        assert torch.equal(torch.cat(batches), torch.arange(8.0)) and eager_runs == (2, 2)
        if not os.fork():
            sys.exit(int(double(torch.ones(4)).sum() != 8))
        assert os.wait()[1] == 0
        assert double(torch.ones(4)).sum() == 8 and xla_backend.stats().executions == 2
        assert "torch_xla" not in sys.modules
    """)
    assert "JAX" not in finished.stderr


@pytest.mark.parametrize(
    "during", ["xla_backend._compat._jax.compile_module", "xla_backend.lowering.program.interpret"]
)
def test_a_good_call_follows_an_interrupted_compile(monkeypatch, during):
    def interrupt(*_):
        raise KeyboardInterrupt

    step, x = torch.compile(lambda x: x.add_(1) * 2, backend="xla"), torch.zeros(2)
    with monkeypatch.context() as patch:
        patch.setattr(during, interrupt)
        with pytest.raises(KeyboardInterrupt):
            step(x)
    assert step(x).tolist() == [2, 2]
    assert xla_backend.stats().executions == 1


def test_a_program_that_uses_jax_keeps_its_own_settings():
    run_script("""
        import os, jax, torch
        from jax._src import xla_bridge

        jax.config.update("jax_numpy_rank_promotion", "raise")
        jax.config.update("jax_numpy_dtype_promotion", "strict")
        jax.config.update("jax_default_matmul_precision", "bfloat16")
        jax.config.update("jax_disable_jit", True)
        settings, environment = dict(jax.config.values), dict(os.environ)

        def function(x, w, index):
            return torch.nn.functional.layer_norm(x @ w + w[0], (64,))[index], index * 2**40

        arguments = torch.randn(8, 64), torch.randn(64, 64), torch.tensor([1, 5])
        step = torch.compile(function, backend="xla", options={"strict": True})
        torch.testing.assert_close(step(*arguments), function(*arguments))
        assert not xla_bridge._backends and "PJRT_NPROC" not in os.environ
        assert {name: jax.config.values[name] for name in settings} == settings
        assert jax.numpy.arange(3).dtype == "int32"
        torch.testing.assert_close(step(*arguments), function(*arguments))
    """)


@pytest.mark.parametrize("trains", [False, True])
def test_deleting_a_model_frees_its_weights(trains):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)).requires_grad_(trains)
    step = torch.compile(model, backend="xla")
    for _ in range(3):
        result = step(torch.randn(2, 8))
        if trains:
            result.sum().backward()
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (*model.parameters(), result)]
    del model, step, result
    gc.collect()
    assert all(storage.expired() for storage in storages)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's memory statistics")
def test_memory_is_flat_over_ten_thousand_calls():
    def resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    step = torch.compile(lambda total, x, index: total.add_(x[index].sum()) * x, backend="xla")
    total, index = torch.zeros(()), torch.tensor([1])
    pages = []
    for calls in (2_000, 10_000):
        for _ in range(calls):
            step(total, torch.ones(1024), index)
        pages.append(resident_pages())
    assert total == 12_000
    assert pages[1] - pages[0] < 256


def test_a_second_process_loads_a_program_that_calls_lapack(tmp_path):
    for disk_hits in (0, 1):
        run_script(f"""
            import torch, xla_backend

            matrix = torch.eye(3) + torch.rand(3, 3) / 4
            options = {{"cache_dir": {str(tmp_path)!r}}}
            solve = torch.compile(lambda a: torch.linalg.inv(a), backend="xla", options=options)
            torch.testing.assert_close(solve(matrix), matrix.inverse())
            assert xla_backend.stats().disk_hits == {disk_hits} and not xla_backend.stats().fallback_ops
        """)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="depends on glibc's allocator")
@pytest.mark.parametrize("hole_mib", [0, 40])
def test_a_large_result_reuses_its_pages_until_the_caches_are_cleared(hole_mib):
    run_script(f"""
        import gc, resource, statistics, torch, xla_backend

        def resident_pages():
            return int(open("/proc/self/statm").read().split()[1])

        outer, x = torch.compile(lambda x: (x[:, None] * x).exp(), backend="xla"), torch.rand(4096)
        pages = 4 * 4096 * 4096 // resource.getpagesize()
        faults = []
        outer(x)
        # A free stretch of the heap that is too small for the result.
        neighbour = [bytes(2**16) for _ in range({hole_mib} * 16 + 1)][-1]
        # The first calls touch the reserve's pages for the first time.
        for _ in range(32):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            corner = outer(x)[-1, -1].item()
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        assert statistics.median(faults) < pages / 10, faults
        torch.testing.assert_close(corner, (x[-1] ** 2).exp().item(), rtol=1e-6, atol=0)
        held = resident_pages()
        xla_backend.clear_caches()
        gc.collect()
        assert held - resident_pages() > pages * 0.9
    """)


@pytest.mark.skipif(platform.system() != "Linux" or os.cpu_count() < 2, reason="sets OpenMP's threads on two cores")
def test_a_call_beside_a_compile_spares_it_a_core(monkeypatch):
    seen, earlier, cores = [], torch.get_num_threads(), len(os.sched_getaffinity(0))
    compiled = torch.compile(lambda x: x.sin().sum(), backend="xla", dynamic=True)
    compiled(torch.randn(5))
    monkeypatch.setattr(Stage, "_run_eagerly", lambda *_: [seen.append(torch.get_num_threads()) or torch.zeros(())])
    try:
        torch.set_num_threads(cores)
        compiled(torch.randn(5))
        for length, is_compiling in [(6, True), (7, False)]:
            monkeypatch.setattr(background, "is_compiling", is_compiling)
            compiled(torch.randn(length))
    finally:
        torch.set_num_threads(earlier)
    assert seen == [cores - 1, cores]


@pytest.mark.skipif(platform.system() != "Linux" or os.cpu_count() < 2, reason="watches Linux's threads on two cores")
def test_torchs_threads_leave_for_a_long_execution_and_come_back():
    run_script("""
        import os, time, torch

        def threads():
            time.sleep(0.1)
            return set(os.listdir("/proc/self/task"))

        torch.set_num_threads(2)
        step, x = torch.compile(lambda x: (x @ x).sum(), backend="xla"), torch.randn(1024, 1024)
        step(x), x.sin()
        before = threads()
        step(x)
        during = threads()
        torch.testing.assert_close(x.sin().double(), x.double().sin(), rtol=0, atol=1e-6)
        assert len(before - during) == 1 and len(threads() - during) == 1
    """)


@pytest.mark.skipif(platform.system() != "Linux" or os.cpu_count() < 2, reason="watches Linux's threads on two cores")
def test_xlas_threads_are_not_pinned_with_torchs():
    script = """
        import os
        cores = os.sched_getaffinity(0)
        import torch

        pinned = os.sched_getaffinity(0)
        torch.compile(lambda x: x @ x, backend="xla")(torch.ones(300, 300))
        tasks = [task for task in os.listdir("/proc/self/task") if "XLA" in open(f"/proc/self/task/{task}/comm").read()]
        assert tasks and all(os.sched_getaffinity(int(task)) == cores for task in tasks)
        assert os.sched_getaffinity(0) == pinned
    """
    run_script(script, OMP_PROC_BIND="true")


def test_the_first_compile_leaves_the_process_as_it_was():
    run_script("""
        import gc, importlib.util, os, sys, torch

        if importlib.util.find_spec("torch_xla"):
            import torch_xla
        import xla_backend
        assert torch.DispatchKey.AutogradXLA not in torch.ops.aten.native_layer_norm.default.py_kernels

        unset = []
        sys.addaudithook(lambda event, args: event == "os.unsetenv" and unset.append(args[0]))
        torch.compile(torch.neg, backend="xla")(torch.ones(2))
        assert b"PATH" not in unset and "PJRT_NPROC" not in os.environ

        def calls_jaxlib():
            return any(callback.__module__.startswith("jax") for callback in gc.callbacks)

        if not os.fork():
            os._exit(calls_jaxlib())
        assert os.wait()[1] == 0 and calls_jaxlib()
    """)


@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal"])
def test_another_allocator_is_not_taken_for_glibcs(name):
    if not (library := ctypes.util.find_library(name)):
        pytest.skip(f"{name} is not installed")
    script = "from xla_backend.runtimes.pjrt.heap import Reserve; assert Reserve.covering(2**26) is None"
    run_script(script, LD_PRELOAD=library)
