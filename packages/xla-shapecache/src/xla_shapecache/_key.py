"""Describe a call by everything that an executable is specialised on."""

import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

_Part = tuple[str, str, object]
_NUMBER = "number"


@dataclass(frozen=True, slots=True)
class ShapeKey:
    """A hashable description of a call's arguments. It holds none of the arrays."""

    parts: tuple[_Part, ...]
    """Each is an argument's name, an aspect of it such as `shape`, and that aspect's value."""

    @classmethod
    def of(cls, /, *args: object, **named: object) -> Self:
        """Key arrays on shape, dtype, layout, strides and device, and anything else on type and value.

        An array is whatever has `shape` and `dtype`. Lists, tuples and mappings are searched for them.
        """
        arguments = [(f"args[{index}]", arg) for index, arg in enumerate(args)] + sorted(named.items())
        return cls(tuple(part for name, argument in arguments for part in _describe(name, argument)))

    @classmethod
    def of_numbers(cls, named: Iterable[tuple[str, object]]) -> Self:
        """Key on named sizes or other numbers. A difference reads `length changed from 5 to 7`."""
        return cls(tuple((name, _NUMBER, repr(number)) for name, number in named))

    def differences(self, earlier: "ShapeKey") -> list[str]:
        """One line for each way in which this key differs, such as `x: shape (2, 3) -> (4, 3)`."""
        old, new = earlier._by_argument(), self._by_argument()
        lines = [f"{name}: no longer passed" for name in old if name not in new]
        for name, aspects in new.items():
            if name not in old:
                lines.append(f"{name}: newly passed")
                continue
            lines += [
                _change(name, aspect, old[name].get(aspect), value)
                for aspect, value in aspects.items()
                if old[name].get(aspect) != value
            ]
        return lines

    def _by_argument(self) -> dict[str, dict[str, object]]:
        arguments: dict[str, dict[str, object]] = {}
        for name, aspect, value in self.parts:
            arguments.setdefault(name, {})[aspect] = value
        return arguments


def _change(name: str, aspect: str, old: object, new: object) -> str:
    return f"{name} changed from {old} to {new}" if aspect == _NUMBER else f"{name}: {aspect} {old} -> {new}"


def differences(key: object, earlier: object) -> list[str]:
    """How any two unequal keys differ, in as much detail as their type allows."""
    if isinstance(key, ShapeKey) and isinstance(earlier, ShapeKey):
        return key.differences(earlier)
    if isinstance(key, tuple) and isinstance(earlier, tuple) and len(key) == len(earlier):
        pairs = enumerate(zip(earlier, key, strict=True))
        return [f"key[{index}]: {old!r} -> {new!r}" for index, (old, new) in pairs if old != new]
    return [f"key: {earlier!r} -> {key!r}"]


def _describe(name: str, argument: Any) -> Iterator[_Part]:
    # NumPy's scalars have a shape and a dtype, but it is their value that matters.
    is_number = isinstance(argument, numbers.Number) or (
        type(argument).__module__ == "numpy" and hasattr(argument, "item") and not hasattr(argument, "__len__")
    )
    if not is_number and hasattr(argument, "shape") and hasattr(argument, "dtype"):
        yield name, "shape", tuple(argument.shape)
        yield name, "dtype", argument.dtype
        yield name, "layout", getattr(argument, "layout", None)
        yield name, "strides", _strides(argument)
        yield name, "device", getattr(argument, "device", None)
        return
    yield name, "type", type(argument)
    if is_number:
        yield name, "value", repr(argument)  # As text, NaN equals itself and -0.0 differs from 0.0.
    elif isinstance(argument, Mapping):
        yield name, "keys", tuple(map(repr, argument))
        for key, item in argument.items():
            yield from _describe(f"{name}[{key!r}]", item)
    elif isinstance(argument, list | tuple):
        for index, item in enumerate(argument):
            yield from _describe(f"{name}[{index}]", item)
    elif isinstance(argument, Hashable):
        yield name, "value", argument
    else:
        raise TypeError(
            f"Cannot key on {name}: a {type(argument).__name__} is neither an array nor hashable. "
            "Pass the arrays and sizes in it instead."
        )


def _strides(array: Any) -> tuple[int, ...] | None:
    try:
        strides = array.stride() if hasattr(array, "stride") else getattr(array, "strides", None)
    except RuntimeError:  # Sparse layouts have none.
        return None
    return None if strides is None else tuple(strides)
