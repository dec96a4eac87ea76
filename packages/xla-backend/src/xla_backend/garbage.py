"""Holds Python's garbage collector back while we compile."""

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collecting_later() -> Iterator[None]:
    """Tracing makes so many objects that the collector would scan all of torch's again and again, to free few."""
    # A compile in the background runs beside the user's code, whose garbage may be large.
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
