"""Split an FX graph into the fewest partitions that an accelerator supports."""

from ._names import matches_op, op_name
from ._plan import Plan, partition
from ._types import Capability, Partition, Refusal, RefusalKind

__all__ = ["Capability", "Partition", "Plan", "Refusal", "RefusalKind", "matches_op", "op_name", "partition"]
