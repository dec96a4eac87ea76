"""Move tensors between torch and another array runtime, without a copy where that is safe."""
