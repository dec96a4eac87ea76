"""Sharing the cores with torch's OpenMP threads."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator

import torch

from xla_backend._compat._torch import native_library

# Looked up through torch's own library, to get the OpenMP that it was linked with.
_openmp = native_library()
_HAS_OPENMP = hasattr(_openmp, "omp_pause_resource_all")
_PAUSE_SOFT = 1
_set_mkl_threads: Callable[[int], int] = getattr(_openmp, "MKL_Set_Num_Threads_Local", int)


def release_idle_threads() -> None:
    """After a parallel operator they spin for several milliseconds, in case another one follows."""
    if _HAS_OPENMP:
        _openmp.omp_pause_resource_all(_PAUSE_SOFT)


@contextlib.contextmanager
def sparing_a_core() -> Iterator[None]:
    """For torch's operators on this thread, while another thread is busy.

    Each operator ends when the last of its threads does, so one that shares a core makes all the others wait.
    """
    threads = torch.get_num_threads()
    if not (_HAS_OPENMP and threads > 1 and threads >= len(os.sched_getaffinity(0))):
        yield
        return
    # Both are settings of this thread alone, which torch.set_num_threads is not.
    _openmp.omp_set_num_threads(threads - 1)
    of_mkl = _set_mkl_threads(threads - 1)
    try:
        yield
    finally:
        _openmp.omp_set_num_threads(threads)
        _set_mkl_threads(of_mkl)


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
