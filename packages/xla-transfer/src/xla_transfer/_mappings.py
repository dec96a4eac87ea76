"""Which of this process's addresses lie in a private mapping of a file."""

from functools import cached_property
from pathlib import Path


class PrivateFileMappings:
    """A snapshot, read on first use (about a millisecond). Addresses are reused, so do not keep it for long."""

    def __contains__(self, address: int) -> bool:
        return any(address in addresses for addresses in self._ranges)

    @cached_property
    def _ranges(self) -> list[range]:
        try:
            lines = Path("/proc/self/maps").read_bytes().splitlines()
        except OSError:  # Not Linux: nothing is known to be safe to move.
            return []
        ranges = []
        for line in lines:
            addresses, permissions, _offset, _device, inode, *_path = line.split(maxsplit=5)
            if permissions.endswith(b"p") and inode != b"0":
                start, end = addresses.split(b"-")
                ranges.append(range(int(start, 16), int(end, 16)))
        return ranges
