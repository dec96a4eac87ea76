"""What a sweep is asked to do, and what it finds. Importing this does not import torch."""

import enum
import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Sweep:
    device: str = "cpu"
    dtypes: tuple[str, ...] = ("float32",)
    samples: int = 4
    """For each operator and dtype."""
    seed: int = 0
    gradients: bool = False
    dynamic: bool = False
    special: bool = False

    def __str__(self) -> str:
        modes = [mode for mode in ("gradients", "dynamic", "special") if getattr(self, mode)]
        return ", ".join([*self.dtypes, *modes])


class Verdict(enum.StrEnum):
    """From best to worst. An operator gets the worst of its samples' verdicts."""

    LEFT_OUT = "left out"
    XLA = "wholly on XLA"
    FALLS_BACK = "falls back"
    RAN_EAGERLY = "partition ran in eager"
    RAISES = "raises"
    WRONG = "wrong"
    CRASHES = "crashes"

    @property
    def severity(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_fault(self) -> bool:
        return self.severity > Verdict.FALLS_BACK.severity


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    details: tuple[str, ...] = ()
    """The operators that fell back, or what went wrong."""


def worst(outcomes: list[Outcome]) -> Outcome:
    verdict = max((outcome.verdict for outcome in outcomes), key=lambda v: v.severity, default=Verdict.LEFT_OUT)
    shown = [o for o in outcomes if o.verdict is verdict or o.verdict.is_fault]
    return Outcome(verdict, tuple(dict.fromkeys(detail for outcome in shown for detail in outcome.details)))


Results = dict[tuple[str, Sweep], dict[str, Outcome]]
"""By the versions of torch and jax and the sweep, then by operator."""


def record(path: Path, versions: str, sweep: Sweep, name: str, outcome: Outcome) -> None:
    with path.open("a") as file:
        print(json.dumps([versions, asdict(sweep), name, outcome.verdict, outcome.details]), file=file)


def load(path: Path) -> Results:
    """The latest outcome of each operator in each sweep."""
    results: Results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        versions, fields, name, verdict, details = json.loads(line)
        sweep = Sweep(**{**fields, "dtypes": tuple(fields["dtypes"])})
        results.setdefault((versions, sweep), {})[name] = Outcome(Verdict(verdict), tuple(details))
    return results
