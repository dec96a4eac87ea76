"""What the backend raises and warns of."""


class FallbackError(RuntimeError):
    """Part of a graph cannot run on XLA, and `strict` forbids running it in eager."""


class FallbackWarning(UserWarning):
    """XLA rejected a partition, which now runs in eager."""
