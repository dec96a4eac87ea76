"""What the backend tells whoever is listening, as `explain` does."""

from typing import Protocol

from torch import fx


class Listener(Protocol):
    def planned(self, host: fx.GraphModule) -> None:
        """A graph was partitioned. Its partitions are still submodules, and its refused nodes are untouched."""

    def compiled(self, partition: fx.GraphModule, specialised: fx.GraphModule, seconds: float) -> None: ...

    def copied(self, reason: str, size: int, node: fx.Node | None) -> None: ...


listeners: list[Listener] = []
