"""For a vendor's runtime that compiles our StableHLO: what lowers, and how to get the rest into that form.

    backend = make_backend(MyRuntime(), decompositions=stablehlo.decompositions())

The runtime answers `refusal` with the function here, and gives each `Program` to `xla_backend.lower`.
"""

from xla_backend.lowering.context import Context
from xla_backend.lowering.decomposing import decompositions
from xla_backend.lowering.interpreter import refusal

__all__ = ["Context", "decompositions", "refusal"]
