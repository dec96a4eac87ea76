"""The disk tier."""

import hashlib
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from . import _private, _record

_log = logging.getLogger("xla_shapecache")

_ENTRY, _LOCK, _PARTIAL = ".xsc", ".xsc-lock", ".xsc-partial"
_OUR_NAMES = re.compile(rf"[0-9a-f]{{64}}(\{_ENTRY}|\{_LOCK}|\.\w+\{_PARTIAL})")
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class DiskEntry:
    key: str
    path: Path
    size: int
    """Of the file, in bytes."""
    last_used: float
    """In seconds since the epoch."""


class DiskCache:
    """Bytes by key, in a private folder that threads and processes may share.

    Trouble with the folder or an entry is logged and costs a miss. It never raises.

    Args:
        directory: Created on the first write.
        max_bytes: The least recently used entries are deleted to stay within this.
        lock_timeout: Seconds to wait for a live process that is creating the same key, before doing so too.
    """

    def __init__(self, directory: str | os.PathLike[str], max_bytes: int, *, lock_timeout: float = 600) -> None:
        if max_bytes < 0:
            raise ValueError(f"max_bytes cannot be negative, but is {max_bytes}.")
        self.directory = Path(os.path.expanduser(directory)).absolute()
        self.max_bytes = max_bytes
        self.lock_timeout = lock_timeout
        self._has_warned = False

    def get(self, key: str) -> bytes | None:
        path = self._path(key, _ENTRY)
        with self._tolerating_trouble():
            _private.check_folder(self.directory)
            with _private.open_file(path) as file:
                data = _record.read_data(file, key)
                with suppress(OSError):  # A read-only cache still serves hits.
                    _mark_used(file.fileno())
            return data
        return None

    def get_or_create(self, key: str, create: Callable[[], bytes | None]) -> bytes | None:
        """The stored bytes, or else those from `create()`, which are stored unless it returns None.

        Other threads and processes that want the same key wait, and then read the result.
        """
        if (data := self.get(key)) is not None:
            return data
        with self._locked(key):
            if (data := self.get(key)) is None and (data := create()) is not None:
                self.put(key, data)
            return data

    def put(self, key: str, data: bytes) -> None:
        """Store `data` atomically, unless it alone exceeds `max_bytes`."""
        path, header = self._path(key, _ENTRY), _record.header(key, data)
        size = len(header) + len(data)
        with self._tolerating_trouble():
            if size > self.max_bytes:
                raise ValueError(f"an entry of {size} bytes does not fit; raise max_bytes from {self.max_bytes}")
            _private.make_folder(self.directory)
            descriptor, partial = tempfile.mkstemp(_PARTIAL, f"{path.stem}.", self.directory)
            try:
                # No fsync: an entry that a power cut damages fails its checksum.
                with open(descriptor, "wb") as file:
                    file.writelines((header, data))
                _mark_used(partial)
                os.replace(partial, path)
            finally:
                _remove(Path(partial))
            self._evict()

    def discard(self, key: str) -> None:
        """Delete an entry, such as one that is intact but no longer loads."""
        path = self._path(key, _ENTRY)
        for each, _ in self._our_files():
            if each == path:
                _remove(path)

    def entries(self) -> list[DiskEntry]:
        """What is stored, least recently used first. It reads only headers, and does not count as use."""
        entries = []
        for path, status in self._our_files():
            if path.suffix == _ENTRY:
                with suppress(OSError, ValueError), _private.open_file(path) as file:
                    entries.append(DiskEntry(_record.read_key(file), path, status.st_size, status.st_mtime))
        return entries

    def clear(self) -> None:
        """Delete every entry. Other files in the folder stay."""
        for path, _ in self._our_files():
            _remove(path)

    def _path(self, key: str, suffix: str) -> Path:
        return self.directory / (hashlib.sha256(_record.encode_key(key)).hexdigest() + suffix)

    def _our_files(self) -> list[tuple[Path, os.stat_result]]:
        """Entries, locks and partial writes, oldest first."""
        files = []
        with self._tolerating_trouble():
            _private.check_folder(self.directory)
            for name in filter(_OUR_NAMES.fullmatch, os.listdir(self.directory)):
                path = self.directory / name
                with suppress(FileNotFoundError):
                    if _private.is_own_file(status := path.lstat()):
                        files.append((path, status))
        return sorted(files, key=lambda file: file[1].st_mtime_ns)

    def _evict(self) -> None:
        files = self._our_files()
        excess = sum(status.st_size for _, status in files) - self.max_bytes
        for path, status in files:
            is_abandoned = path.suffix != _ENTRY and time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
            if is_abandoned or (excess > 0 and path.suffix != _LOCK):
                _remove(path)
                excess -= status.st_size

    @contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        """Hold the key's lock if it can be had. It only saves work, so going on without it is safe."""
        path = self._path(key, _LOCK)
        with ExitStack() as held:
            with self._tolerating_trouble():
                _private.make_folder(self.directory)
                held.enter_context(FileLock(path, timeout=self.lock_timeout, mode=0o600))
                # By then the entry is written, so whoever locks a new file of this name finds it.
                held.callback(_remove, path)
            yield

    @contextmanager
    def _tolerating_trouble(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except (OSError, ValueError, NotImplementedError) as error:  # The last, from a file system without locks.
            level = logging.DEBUG if self._has_warned else logging.WARNING
            self._has_warned = True
            _log.log(level, "Going on without the disk cache in %s for this entry: %s", self.directory, error)


def _mark_used(file: int | str) -> None:
    now = time.time_ns()  # Finer than the clock that the file system would use.
    os.utime(file, ns=(now, now))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
