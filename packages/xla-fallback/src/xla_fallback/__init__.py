"""Run an ATen operator that an accelerator lacks on the best device that has a kernel."""
