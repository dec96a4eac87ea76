"""What each parameter and result of a lowered program is."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal, TypeAlias

FORMAT_VERSION = 1

Role: TypeAlias = Literal["input", "parameter", "buffer", "constant", "rng_state"]


@dataclass(frozen=True)
class Input:
    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Output:
    """A `result` of the function, an `update` that is the next value of the input that it names, or `checks_passed`."""

    name: str
    role: Literal["result", "update", "checks_passed"]
    shape: tuple[int, ...]
    dtype: str
    updates: str | None = None


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[Input, ...]
    """In the order of the program's parameters."""
    outputs: tuple[Output, ...]
    unused_inputs: tuple[Input, ...]
    """What the function takes or holds, but the program does not read."""

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2) + "\n"
