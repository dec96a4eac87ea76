"""Sharing the cores with torch's OpenMP threads."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from xla_backend._compat._torch import native_library

# Looked up through torch's own library, to get the OpenMP that it was linked with.
_openmp = native_library()
_HAS_OPENMP = hasattr(_openmp, "omp_pause_resource_all")
_PAUSE_SOFT = 1


def release_idle_threads() -> None:
    """After a parallel operator they spin for several milliseconds, in case another one follows."""
    if _HAS_OPENMP:
        _openmp.omp_pause_resource_all(_PAUSE_SOFT)


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """For starting threads. Under `OMP_PROC_BIND` this thread is pinned to one core, and they would inherit that."""
    if not (cores := _cores_of_openmp()):
        yield
        return
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, pinned)


def _cores_of_openmp() -> set[int]:
    """Empty unless it binds its threads."""
    cores: set[int] = set()
    for place in range(_openmp.omp_get_num_places() if _HAS_OPENMP and _openmp.omp_get_proc_bind() else 0):
        listed = (ctypes.c_int * _openmp.omp_get_place_num_procs(place))()
        _openmp.omp_get_place_proc_ids(place, listed)
        cores.update(listed)
    return cores
