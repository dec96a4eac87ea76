"""Says on a terminal that a long compile is under way."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 2.0


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()) or threading.current_thread() is not threading.main_thread():
        yield
        return
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        if done.wait(_PATIENCE_SECONDS):
            return
        from rich.console import Console  # Slow to import, and most compiles end before it is needed.

        with Console(stderr=True).status("") as status:
            while not done.wait(0.2):
                status.update(f"XLA is compiling {name}: {time.monotonic() - start:.0f} s")

    watcher = threading.Thread(target=show, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
