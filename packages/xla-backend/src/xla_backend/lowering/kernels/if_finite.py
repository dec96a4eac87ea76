"""Faster formulas that hold only for finite numbers."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


def if_finite(witness: Array, quick: Array, exact: Callable[[], Array]) -> Array:
    """`quick`, unless an infinity or a NaN shows in `witness`. Only then is `exact` run."""
    return lax.cond(jnp.isfinite(jnp.sum(witness)), lambda: quick, exact)  # type: ignore[no-any-return]
