"""ATen-to-ATen rewrites that every runtime gets before partitioning."""

from xla_backend.rewrites.bookkeeping import drop_bookkeeping
from xla_backend.rewrites.numbers import numbers_to_operands
from xla_backend.rewrites.sizes import sizes_from_symbols

SHARED_PASSES = (drop_bookkeeping, sizes_from_symbols, numbers_to_operands)
