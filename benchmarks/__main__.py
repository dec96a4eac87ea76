"""Time each workload with each contender, one process at a time, and check every answer against eager's."""

import argparse
import fnmatch
import sys
from itertools import chain, product
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks.architectures import ARCHITECTURES, CATALOGUE, GENERATION, QUANTISED
from benchmarks.contenders import CONTENDERS, DEFAULT_CONTENDERS
from benchmarks.isolation import hatch_python, measure_in
from benchmarks.measure import measure
from benchmarks.report import print_report, summary
from benchmarks.results import Outcome, Results, failures, record
from benchmarks.workloads import WORKLOADS

WORKLOAD_HELP = f"""of {", ".join(WORKLOADS)} (the default), {", ".join(GENERATION | QUANTISED)}, or of
{", ".join(ARCHITECTURES)}
with -small or -large, and then perhaps -bf16. Patterns such as '*-small' work too."""


def matching(pattern: str) -> list[str]:
    if not (found := fnmatch.filter(CATALOGUE, pattern)):
        raise argparse.ArgumentTypeError(f"no workload matches {pattern!r}; --help lists them")
    return found


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = {"nargs": "+", "metavar": "NAME"}
    add("-w", "--workloads", type=matching, default=[list(WORKLOADS)], help=WORKLOAD_HELP, **names)
    add("-c", "--contenders", choices=CONTENDERS, default=DEFAULT_CONTENDERS, help="of %(choices)s", **names)
    add("--seconds", type=float, default=1.5, help="time to spend on warm calls (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="add the results to this file")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--here", action="store_true", help="run in this process, to debug or profile: only warm times are fair")
    for environment in ("latest", "floor", "peers"):
        add(f"--{environment}", metavar="PYTHON", help=f"an interpreter to use in place of hatch's {environment}")
    options = parser.parse_args(arguments)
    options.workloads = list(dict.fromkeys(chain.from_iterable(options.workloads)))
    return options


def run(options: argparse.Namespace) -> Results:
    environments = () if options.here else {CONTENDERS[name].environment for name in options.contenders}
    pythons = {name: getattr(options, name) or hatch_python(name) for name in environments}

    def outcome_of(workload: str, contender: str) -> Outcome:
        if options.here:
            return measure(CATALOGUE[workload], CONTENDERS[contender], options.seconds)
        return measure_in(pythons[CONTENDERS[contender].environment], workload, contender, options.seconds)

    results: Results = {workload: {} for workload in options.workloads}
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    # Redrawn rarely, so that it takes no processor time from the contenders.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1, transient=True) as progress:
        task = progress.add_task("", total=len(options.workloads) * len(options.contenders))
        for workload, contender in product(options.workloads, options.contenders):
            progress.update(task, description=f"{workload}, {contender}")
            outcome = results[workload][contender] = outcome_of(workload, contender)
            progress.console.print(f"{workload}, {contender}: {summary(outcome)}", highlight=False)
            record(options.json, "models", workload, results[workload])
            progress.advance(task)
    return results


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit status: 1 if one of our own contenders failed."""
    options = parse_arguments(arguments)
    results = run(options)
    print_report(results, markdown=options.markdown)
    return int(any(CONTENDERS[contender].is_ours for _, contender, _ in failures(results)))


if __name__ == "__main__":
    sys.exit(main())
