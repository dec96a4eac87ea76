"""Choosing among several ways to compute one thing."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

log = logging.getLogger(__name__)

Problem = TypeVar("Problem")


class Method(NamedTuple, Generic[Problem]):
    name: str
    applies: Callable[[Problem], object]
    compute: Callable[[Problem], Any]


def always(_problem: object) -> bool:
    return True


def by_first_method(methods: Sequence[Method[Problem]], problem: Problem) -> Any:
    """The result of the first method that applies. The last of a table always does."""
    method = next(method for method in methods if method.applies(problem))
    log.debug("%s", method.name)
    return method.compute(problem)
