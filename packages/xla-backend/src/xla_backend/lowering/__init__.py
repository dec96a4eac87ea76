"""ATen to `jax.lax`, and so to StableHLO."""
