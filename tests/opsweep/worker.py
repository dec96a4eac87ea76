"""A process that tries operators, and is replaced when one of them kills it."""

import atexit
import faulthandler
import gc
import logging
import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from .outcomes import Outcome, Sweep, Verdict

_SECONDS_FOR_AN_OPERATOR = 600


class Worker:
    def __init__(self) -> None:
        self._pool = _start()

    def operators(self, sweep: Sweep) -> list[str]:
        """The operators that the sweep applies to."""
        return self._pool.submit(_operators, sweep).result()

    def outcomes(self, names: Iterable[str], sweep: Sweep) -> Iterator[tuple[str, Outcome]]:
        for name in names:
            try:
                yield name, self._pool.submit(_try_in_time, name, sweep).result()
            except BrokenProcessPool:
                self._pool = _start()
                yield name, Outcome(Verdict.CRASHES, ("the process died or hung",))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _start() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)


def _prepare() -> None:
    from . import trial  # noqa: F401

    faulthandler.enable()
    logging.disable(logging.ERROR)
    # The database is large, and every collection would walk it.
    gc.freeze()
    atexit.register(gc.unfreeze)


def _operators(sweep: Sweep) -> list[str]:
    from .cases import OPERATORS, dtypes_of

    return [name for name, op in OPERATORS.items() if dtypes_of(op, sweep)]


def _try_in_time(name: str, sweep: Sweep) -> Outcome:
    from .trial import try_operator

    faulthandler.dump_traceback_later(_SECONDS_FOR_AN_OPERATOR, exit=True)
    try:
        return try_operator(name, sweep)
    except Exception as error:
        return Outcome(Verdict.RAISES, (f"the sweep itself failed with {error!r}",))
    finally:
        faulthandler.cancel_dump_traceback_later()
