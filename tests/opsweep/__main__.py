"""Sweep torch's operator database through the "xla" backend, against eager. Exits with 1 if it finds a fault."""

import argparse
import contextlib
import fnmatch
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from .outcomes import Sweep, Verdict, load, record
from .table import summary, write_tables
from .worker import Worker

_OTHER_DTYPES = ("bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool", "complex64")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tests.opsweep", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", default=["*"], help="names or patterns, such as 'linalg.*' (default: all)")
    add("--device", choices=["cpu", "cuda", "xla"], default="cpu")
    add("--dtypes", default="float32", help=f"separated by commas; 'others' is {','.join(_OTHER_DTYPES)}")
    add("--samples", type=int, default=Sweep.samples, help="for each operator and dtype (default: %(default)s)")
    add("--seed", type=int, default=0, help="picks the samples and their values")
    add("--gradients", action="store_true", help="compare gradients too")
    add("--dynamic", action="store_true", help="compile with dynamic=True")
    add("--special", action="store_true", help="NaN, infinities and limits, for elementwise and reducing operators")
    add("--all", action="store_true", help="float32, the other dtypes, and each of the three modes above, in turn")
    add("--every", type=int, default=1, metavar="N", help="only every Nth operator, starting from the seed")
    add("--results", type=Path, help="a file that collects the outcomes of several runs")
    add("--resume", action="store_true", help="run only what has a fault, or no outcome yet, in --results")
    add("--table", type=Path, nargs="?", const=Path("docs/operators.md"), help="write the support tables")
    return parser.parse_args()


def _sweeps(args: argparse.Namespace) -> list[Sweep]:
    common = {"device": args.device, "samples": args.samples, "seed": args.seed}
    modes = ("gradients", "dynamic", "special")
    if args.all:
        return [Sweep(**common), Sweep(**common, dtypes=_OTHER_DTYPES), *(Sweep(**common, **{m: True}) for m in modes)]
    dtypes = _OTHER_DTYPES if args.dtypes == "others" else tuple(args.dtypes.split(","))
    return [Sweep(**common, dtypes=dtypes, **{mode: getattr(args, mode) for mode in modes})]


def _run(worker: Worker, sweep: Sweep, args: argparse.Namespace, results: Path) -> bool:
    """Whether the sweep is free of faults."""
    versions = ", ".join(f"{package} {version(package).partition('+')[0]}" for package in ("torch", "jax"))
    names = [name for name in worker.operators(sweep) if any(fnmatch.fnmatchcase(name, given) for given in args.ops)]
    names = names[args.seed % args.every :: args.every]
    known = load(results).get((versions, sweep), {}) if args.resume else {}
    pending = [name for name in names if name not in known or known[name].verdict.is_fault]
    for name, outcome in worker.outcomes(pending, sweep):
        record(results, versions, sweep, name, outcome)
        known[name] = outcome
        if outcome.verdict is not Verdict.XLA:
            separator = "\n    " if outcome.verdict.is_fault else " "
            print(f"{name}: {outcome.verdict}:", *outcome.details, sep=separator, flush=True)
    print(f"{sweep}: {summary(known)}", flush=True)
    return not any(outcome.verdict.is_fault for outcome in known.values())


def main() -> int:
    args = _parse()
    os.environ["XLA_BACKEND_CACHE_DIR"] = ""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Worker()) as worker:
        results = args.results or Path(folder, "results.jsonl")
        passed = [_run(worker, sweep, args, results) for sweep in _sweeps(args)]
        if args.table:
            write_tables(args.table, load(results))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
