"""The in-memory cache, with threads, background compiles, forks and exits."""

import gc
import random
import subprocess
import sys
import textwrap
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from xla_shapecache import CacheStats, ShapeCache, ShapeKey, Tally

PATIENCE = 30  # Seconds after which a test counts as hung.


class Executable:
    pass


def fail():
    raise RuntimeError("no lowering")


@contextmanager
def compiling(cache, key):
    """Keep the background worker inside the compile of `key`."""
    started, release = threading.Event(), threading.Event()
    future = cache.compile_in_background(key, lambda: started.set() or (release.wait(PATIENCE) and "slow"))
    assert started.wait(PATIENCE)
    try:
        yield future
    finally:
        release.set()
    assert cache.wait(PATIENCE)


def run(code):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_it_behaves_as_a_textbook_lru():
    rng, cache, model = random.Random(0), ShapeCache(4), OrderedDict()
    for step in range(3000):
        key = rng.randrange(8)
        if rng.random() < 0.5:
            assert cache.get(key) == model.get(key)
        else:
            assert cache.get_or_compile(key, lambda step=step: step) == model.setdefault(key, step)
        if key in model:
            model.move_to_end(key)
        if len(model) > 4:
            model.popitem(last=False)
        assert len(cache) == len(model)


def test_eviction_and_clear_free_executables():
    cache = ShapeCache(1)
    first = weakref.ref(cache.get_or_compile("a", Executable))
    second = weakref.ref(cache.get_or_compile("b", Executable))
    assert first() is None
    assert cache.get("b") is second()
    cache.clear()
    assert (second(), len(cache)) == (None, 0)
    assert cache.stats() == CacheStats(hits=1, misses=2, compiles=2, failures=0, evictions=1)


def test_threads_compile_a_key_once():
    cache, ready = ShapeCache(4), threading.Barrier(8)

    def compile():
        while cache.stats().misses < 8:  # Until all have missed.
            threading.Event().wait(0.001)
        return Executable()

    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(lambda _: (ready.wait(), cache.get_or_compile("a", compile))[1], range(8)))
    assert (len(results), cache.stats().compiles) == (1, 1)


def test_different_keys_compile_in_parallel():
    cache, both = ShapeCache(4), threading.Barrier(2, timeout=PATIENCE)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda key: cache.get_or_compile(key, both.wait), "ab")) == {0, 1}


def test_threads_under_constant_eviction_get_their_own_values():
    cache = ShapeCache(3)

    def hammer(seed):
        for n in random.Random(seed).choices(range(6), k=1500):
            assert cache.get_or_compile(ShapeKey.of(n), lambda n=n: n) == n
            assert len(cache) <= 3

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(hammer, range(4)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_waiter_takes_over_from_a_failed_compile(error):
    cache, waiters = ShapeCache(4), []

    def compile():
        waiters.append(pool.submit(cache.get_or_compile, "a", lambda: "second try"))
        while cache.stats().misses < 2:
            threading.Event().wait(0.001)
        raise error

    with ThreadPoolExecutor(1) as pool, pytest.raises(error):
        cache.get_or_compile("a", compile)
    assert waiters[0].result(PATIENCE) == "second try"
    assert cache.stats().failures == 1


def test_a_miss_is_explained():
    cache = ShapeCache(2)
    assert cache.explain_miss((1, 2)) == "the cache is empty"
    for key in [(0, 0), (1, 2), (3, 4)]:
        cache.get_or_compile(key, Executable)
    assert cache.explain_miss((1, 5)) == "key[1]: 2 -> 5"
    assert cache.explain_miss((1, 2)) == "it is cached"
    assert "evicted" in cache.explain_miss((0, 0))
    cache.clear()
    cache.get_or_compile(ShapeKey.of(n=1, m=1), Executable)
    assert cache.explain_miss(ShapeKey.of(n=2, m=1)) == "n: value 1 -> 2"


def test_a_key_is_compiled_in_the_background_once():
    cache = ShapeCache(4)
    with compiling(cache, "a") as future:
        assert cache.compile_in_background("a", fail) is future
        assert (cache.get("a"), cache.wait(0), cache.explain_miss("a")) == (None, False, "it is being compiled")
    assert cache.get("a") == future.result() == cache.compile_in_background("a", fail).result() == "slow"


def test_a_caller_does_not_wait_behind_the_queue():
    cache = ShapeCache(4)
    with compiling(cache, "a"):
        queued = cache.compile_in_background("b", fail)
        assert cache.get_or_compile("b", lambda: "now") == "now"
    assert queued.result() == "now"


def test_a_background_failure_is_reported_once_and_keeps_no_arguments(caplog):
    cache, argument = ShapeCache(4), Executable()
    reference = weakref.ref(argument)
    future = cache.compile_in_background("a", lambda argument=argument: fail())
    del argument
    cache.compile_in_background("b", Executable)
    assert cache.wait(PATIENCE)
    gc.collect()
    assert reference() is None
    assert cache.compile_in_background("a", Executable) is future
    assert isinstance(future.exception(), RuntimeError)
    assert len(caplog.records) == 1
    assert "in fail" in caplog.text
    assert "no lowering" in cache.explain_miss("a")
    assert cache.get_or_compile("a", lambda: "fixed") == "fixed"


def test_clear_drops_queued_and_running_compiles():
    cache = ShapeCache(4)
    with compiling(cache, "a") as running:
        queued = cache.compile_in_background("b", Executable)
        cache.clear()
    assert (running.result(), queued.cancelled(), len(cache)) == ("slow", True, 0)


def test_exit_finishes_the_running_compile_and_drops_the_rest():
    assert run("""
        import atexit, threading
        from xla_shapecache import ShapeCache

        cache, started, exiting = ShapeCache(4), threading.Event(), threading.Event()
        atexit.register(lambda: print(cache.compile_in_background("late", print).cancelled(), cache.wait()))

        def compile():
            started.set()
            exiting.wait()
            threading.Event().wait(0.5)
            print("finished")

        cache.compile_in_background("a", compile)
        cache.compile_in_background("b", lambda: print("queued"))
        atexit.register(exiting.set)
        started.wait()
    """) == ["finished", "True", "True"]


def test_a_forked_child_can_compile_what_its_parent_was_compiling():
    assert run("""
        import os, sys, threading
        from xla_shapecache import ShapeCache

        cache, started, release = ShapeCache(4), threading.Event(), threading.Event()
        cache.get_or_compile("old", lambda: "inherited")
        cache.compile_in_background("a", lambda: started.set() or release.wait())
        cache.compile_in_background("b", lambda: "parent")
        started.wait()
        if os.fork() == 0:
            print(cache.get("old"), cache.get_or_compile("a", lambda: "child"))
            print(cache.compile_in_background("b", lambda: "child").result(), cache.wait())
            sys.exit()
        print(os.wait()[1])
        release.set()
        print(cache.wait(), cache.get("b"))
    """) == ["inherited", "child", "child", "True", "0", "True", "parent"]


def test_the_bound_must_be_positive():
    with pytest.raises(ValueError, match="at least 1"):
        ShapeCache(0)


def test_caches_that_share_a_tally_count_together():
    tally = Tally()
    first, second = ShapeCache(2, tally=tally), ShapeCache(2, tally=tally)
    for cache in (first, second, first):
        cache.get_or_compile("key", object)
    assert (tally.compiles, tally.hits) == (2, 1)
    assert first.stats() == second.stats()


def test_a_miss_is_explained_in_the_terms_that_describe_gives():
    cache = ShapeCache(2, describe=lambda sizes: ShapeKey.of_numbers(zip(("batch", "length"), sizes, strict=True)))
    cache.get_or_compile((2, 5), object)
    assert cache.explain_miss((2, 7)) == "length changed from 5 to 7"
