"""The C heap, from which XLA takes its workspace and results on every call.

glibc maps a block of 32 MiB or more afresh, and gives back the top of its heap, so a large program would fault all its
pages in again each time. But it serves any size from a free stretch below a live block, and so we leave it one. No
setting of the allocator changes.
"""

import ctypes
import threading
import weakref
from typing import Any

from xla_backend._compat._jax import collect_garbage

_BLOCK = 30 * 2**20
_MIN_NEED = 16 * 2**20
_MAX_BYTES = 2**30
# Aligning a block to 64 bytes cuts a small free block, of one of these sizes, off each of its ends.
_OFFCUT_SIZES = range(24, 104, 16)
# glibc keeps this many free blocks of each small size in a cache for each thread.
_CACHED_OFFCUTS = 7

_libc = ctypes.CDLL(None)
_libc.malloc.restype = _libc.realloc.restype = ctypes.c_void_p
_libc.malloc.argtypes = [ctypes.c_size_t]
_libc.realloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]


def _malloc_is_glibcs() -> bool:
    """A preloaded jemalloc or tcmalloc takes over `malloc`, though glibc's other functions are still there."""
    if not hasattr(_libc, "gnu_get_libc_version"):
        return False
    used, glibcs = (ctypes.cast(library.malloc, ctypes.c_void_p) for library in (_libc, ctypes.CDLL("libc.so.6")))
    return used.value == glibcs.value


_IS_GLIBC = _malloc_is_glibcs()


def return_free_pages() -> None:
    collect_garbage()
    if _IS_GLIBC:
        _libc.malloc_trim(0)


def _merge_offcuts() -> None:
    """Before 2.39, glibc caches the offcuts of an aligned block, which then leaves a hole too small to use again."""
    blocks = [_libc.malloc(size) for size in _OFFCUT_SIZES for _ in range(2 * _CACHED_OFFCUTS)]
    # Those took the offcuts out of the cache. Freed last, they find it full, and so merge with their neighbours.
    for block in reversed(blocks):
        _libc.free(block)


class Reserve:
    """Its pages cost nothing until they are used, and go back to the system with the last executable that holds it."""

    _current: "weakref.ref[Reserve] | None" = None

    def __init__(self) -> None:
        self._size = 0
        self._anchors: list[int] = []
        """Tiny live blocks, each at the top of a free stretch, which keep glibc from giving it back."""
        weakref.finalize(self, _release, self._anchors).atexit = False

    @classmethod
    def covering(cls, need: int) -> "Reserve | None":
        """The process's reserve, with room for a program that allocates `need` bytes, or None where none helps."""
        # Other threads have heaps of their own, in pieces of 64 MiB.
        is_main = threading.current_thread() is threading.main_thread()
        if not (_MIN_NEED <= need <= _MAX_BYTES and is_main and _IS_GLIBC):
            return None
        reserve = (cls._current and cls._current()) or cls()
        cls._current = weakref.ref(reserve)
        _merge_offcuts()
        if reserve._size < _MAX_BYTES and not reserve._has_room(need):
            # The last call's results, or the forward pass's, are often still alive.
            reserve._grow(min(2 * need, _MAX_BYTES - reserve._size))
        return reserve

    def _has_room(self, need: int) -> bool:
        """Asked on every call, since any small block that lives on can split a stretch."""
        _libc.free(trial := _libc.malloc(need + _OFFCUT_SIZES.stop))
        return bool(trial) and trial < max(self._anchors, default=0)

    def _grow(self, size: int) -> None:
        # The first blocks land in earlier stretches and other holes.
        count = (self._size + size) // _BLOCK + 2
        # Once one of these has been mapped and freed, glibc takes blocks of that size from its heap.
        _release([_libc.malloc(_BLOCK + 2**20) for _ in range(count + 2)])
        blocks = sorted(filter(None, (_libc.malloc(_BLOCK) for _ in range(count))))
        self._anchors += [_libc.realloc(block, 1) for block in blocks[-1:]]
        _release(blocks[:-1])
        self._size += size


def _release(blocks: list[Any]) -> None:
    for block in blocks:
        _libc.free(block)
    return_free_pages()
