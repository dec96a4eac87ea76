"""The disk tier, with damaged files, unsafe folders and other processes."""

import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from xla_shapecache import DiskCache

PATIENCE = 30  # Seconds after which a test counts as hung.


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "parent" / "cache", max_bytes=3500)


def start(cache, code):
    setup = f"import os, sys, time, xla_shapecache\ncache = xla_shapecache.DiskCache({str(cache.directory)!r}, 10**6)\n"
    command = [sys.executable, "-W", "ignore", "-c", setup + textwrap.dedent(code)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def keys(cache):
    return [entry.key for entry in cache.entries()]


def stored(cache, key="a"):
    cache.put(key, b"program")
    return next(entry.path for entry in cache.entries() if entry.key == key)


def test_entries_outlive_the_object_and_are_private(cache, caplog):
    assert (cache.get("a/../b"), cache.entries(), cache.directory.exists()) == (None, [], False)
    assert cache.get_or_create("a/../b", lambda: b"") == b""
    assert DiskCache(cache.directory, 100).get_or_create("a/../b", pytest.fail) == b""
    [entry] = cache.entries()
    assert list(cache.directory.iterdir()) == [entry.path]
    paths = entry.path, cache.directory, cache.directory.parent
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o700, 0o700]
    cache.discard("a/../b")
    assert (cache.entries(), caplog.records) == ([], [])


def test_nothing_is_stored_when_create_declines_or_fails(cache):
    def fail():
        raise OSError("the compiler's own error")

    assert cache.get_or_create("a", lambda: None) is None
    with pytest.raises(OSError, match="compiler's own"):
        cache.get_or_create("a", fail)
    assert list(cache.directory.iterdir()) == []


def test_the_least_recently_used_entry_is_evicted(cache):
    for key in "abc":
        cache.put(key, bytes(1000))
    cache.get("a")
    cache.put("d", bytes(1000))
    assert keys(cache) == ["c", "a", "d"]
    assert cache.get_or_create("huge", lambda: bytes(4000)) == bytes(4000)
    assert keys(cache) == ["c", "a", "d"]


def test_other_files_survive_eviction_and_clear(cache):
    stored(cache)
    others = {cache.directory / name for name in ("notes.txt", "mine.xsc", "0" * 64)}
    for path in others:
        path.write_bytes(bytes(5000))
    for key in "abcde":
        cache.put(key, bytes(1000))
    assert keys(cache) == ["c", "d", "e"]
    cache.clear()
    assert set(cache.directory.iterdir()) == others


def test_every_truncation_and_changed_byte_is_a_miss(cache):
    path = stored(cache)
    intact = path.read_bytes()
    for index in range(len(intact)):
        for damaged in (intact[:index], intact[:index] + bytes([intact[index] ^ 0x80]) + intact[index + 1 :]):
            path.write_bytes(damaged)
            assert cache.get("a") is None
            assert len(cache.entries()) <= 1
    assert cache.get_or_create("a", lambda: b"new") == cache.get("a") == b"new"


def test_another_keys_entry_is_a_miss(cache):
    stored(cache, "b").replace(stored(cache, "a"))
    assert cache.get("a") is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("../moved")])
def test_an_entry_that_is_not_a_regular_file_is_a_miss(cache, make):
    path = stored(cache)
    path.rename(cache.directory.parent / "moved")
    make(path)
    assert (cache.get("a"), cache.entries()) == (None, [])
    assert cache.get_or_create("a", lambda: b"new") == b"new"


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_what_others_can_write_is_never_read(cache, mode, caplog):
    path = stored(cache)
    path.chmod(mode)
    assert cache.get("a") is None
    path.chmod(0o600)
    cache.directory.chmod(mode)
    assert cache.get_or_create("a", lambda: b"new") == b"new"
    cache.clear()
    assert ["chmod go-w" in record.message for record in caplog.records] == [True]
    cache.directory.chmod(0o755)
    assert cache.get("a") == b"program"


def test_what_another_user_owns_is_never_read(cache, monkeypatch):
    path = stored(cache)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert (cache.get("a"), cache.entries()) == (None, [])
    cache.clear()
    assert path.exists()


def test_a_read_only_folder_serves_hits_and_stores_nothing(cache, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    stored(cache)
    # Permissions alone would not stop root.
    real_open = os.open
    monkeypatch.setattr(
        os, "open", lambda path, flags, *a, **k: refuse() if flags & os.O_CREAT else real_open(path, flags, *a, **k)
    )
    monkeypatch.setattr(os, "utime", refuse)
    assert cache.get_or_create("a", pytest.fail) == b"program"
    assert cache.get_or_create("b", lambda: b"new") == b"new"
    assert keys(cache) == ["a"]


def test_a_file_in_place_of_the_folder_costs_a_miss():
    with tempfile.NamedTemporaryFile() as file:
        cache = DiskCache(file.name, 1000)
        assert (cache.get_or_create("a", lambda: b"new"), cache.entries()) == (b"new", [])


def test_a_write_that_runs_out_of_room_leaves_nothing(cache):
    process = start(cache, """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(len(cache.get_or_create("a", lambda: bytes(1000))))
    """)  # fmt: skip
    assert process.communicate(timeout=PATIENCE)[0] == "1000\n"
    assert list(cache.directory.iterdir()) == []


def test_a_kill_in_mid_write_blocks_nobody_and_is_swept_up(cache):
    process = start(cache, """
        os.replace = lambda *_: os.kill(os.getpid(), 9)
        cache.get_or_create("a", lambda: b"lost")
    """)  # fmt: skip
    process.communicate(timeout=PATIENCE)
    assert process.returncode == -signal.SIGKILL
    assert (cache.get("a"), cache.entries()) == (None, [])
    for leftover in cache.directory.iterdir():
        os.utime(leftover, (0, 0))
    assert cache.get_or_create("a", lambda: b"new") == b"new"
    assert list(cache.directory.iterdir()) == [entry.path for entry in cache.entries()]


def test_eight_processes_create_a_key_once(cache):
    code = """
        print("ready", flush=True)
        sys.stdin.read()
        print(cache.get_or_create("a", lambda: time.sleep(0.3) or str(os.getpid()).encode()))
    """
    processes = [start(cache, code) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    with ThreadPoolExecutor(8) as pool:
        outputs = set(pool.map(lambda process: process.communicate(timeout=PATIENCE)[0], processes))
    assert outputs == {f"{cache.get('a')}\n"}


def test_a_child_forked_during_create_does_not_keep_the_lock(cache, caplog):
    process = start(cache, """
        def create():
            if os.fork() == 0:
                sys.stdin.read()
            os._exit(0)
        cache.get_or_create("a", create)
    """)  # fmt: skip
    with process:
        process.wait(PATIENCE)
        cache.lock_timeout = 5
        assert cache.get_or_create("a", lambda: b"new") == b"new"
    assert caplog.records == []


def test_a_stuck_holder_is_waited_for_only_so_long(cache):
    cache.lock_timeout = 0.05
    started, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.get_or_create, "a", lambda: started.set() or (release.wait(PATIENCE) and None))
        assert started.wait(PATIENCE)
        assert cache.get_or_create("a", lambda: b"mine") == b"mine"
        release.set()
