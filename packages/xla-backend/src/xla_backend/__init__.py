"""The "xla" backend for torch.compile."""
