"""Time the backend beside eager PyTorch, Inductor and openxla. See `python -m benchmarks --help`."""
