"""The private names of torch, jax and Accelerate, one module for each library."""
