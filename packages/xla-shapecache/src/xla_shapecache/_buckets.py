"""Round sizes up, so that many share one executable."""

import bisect
import operator
from collections.abc import Iterable

_SMALLEST = 16
_EIGHTHS_OF_A_POWER_OF_TWO = (5, 6, 8)


class Buckets:
    """The sizes to pad to: those given, or else 16, 20, 24, 32, 40, 48, 64 and so on without end."""

    def __init__(self, sizes: Iterable[int] | None = None) -> None:
        self.sizes = None if sizes is None else tuple(sorted(set(map(operator.index, sizes))))
        if self.sizes and self.sizes[0] < 1:
            raise ValueError(f"Bucket sizes must be at least 1, not {self.sizes[0]}.")

    def round_up(self, n: int) -> int | None:
        """The smallest bucket that holds `n`, or None if none does."""
        if n < 0:
            raise ValueError(f"A size cannot be negative, but got {n}.")
        if self.sizes is not None:
            index = bisect.bisect_left(self.sizes, n)
            return self.sizes[index] if index < len(self.sizes) else None
        if n <= _SMALLEST:
            return _SMALLEST
        eighth = 1 << (operator.index(n) - 1).bit_length() - 3
        return next(count * eighth for count in _EIGHTHS_OF_A_POWER_OF_TWO if count * eighth >= n)

    def __repr__(self) -> str:
        return f"Buckets({self.sizes})"
