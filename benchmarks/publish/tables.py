"""Each table, as rows of text with the headings first. A loss is in bold."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import geometric_mean, median
from typing import Any

from benchmarks.architectures import ARCHITECTURES, CATALOGUE, QUANTISED
from benchmarks.report import cell, first_seconds, peak_mib, three_digits, warm_ms
from benchmarks.results import Metric, Results, from_json, ratios
from benchmarks.traffic.serving import SETTINGS
from benchmarks.traffic.streams import STREAMS
from benchmarks.workloads import WORKLOADS

Saved = dict[str, dict[str, Any]]
Rows = Iterator[list[str]]
TABLES: dict[str, Callable[[Saved], Rows]] = {}

NAMES = {
    "inductor": "Inductor",
    "openxla": "`openxla`",
    "xla-on-torch_xla": "xla, `xla` tensors",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-int8": "ONNX Runtime",
    "openvino": "OpenVINO",
    "xla-frozen": "xla, frozen",
}
PEERS = ("onnxruntime", "openvino")


def table(rows: Callable[[Saved], Rows]) -> Callable[[Saved], Rows]:
    TABLES[rows.__name__] = rows
    return rows


def speedup(values: Sequence[float], digits: int = 2) -> str:
    """Their geometric mean."""
    if not values:
        return ""
    text = f"{geometric_mean(values):.{digits}f}"
    return f"**{text}x**" if float(text) < 1 else f"{text}x"


def over_the_best(results: Results, metric: Metric, ours: str, rivals: Sequence[str]) -> list[float]:
    by_workload = ([ratios(results, metric, ours, rival, [workload]) for rival in rivals] for workload in results)
    return [min(filter(None, each))[0] for each in by_workload if any(each)]


def compared(
    results: Results,
    metric: Metric,
    shown: Sequence[str],
    contests: Mapping[str, tuple[str, Sequence[str]]],
) -> Rows:
    """Each contest is one of our contenders against the best of some rivals."""

    def speedups(part: Results) -> list[str]:
        return [speedup(over_the_best(part, metric, *contest)) for contest in contests.values()]

    yield ["workload", *(NAMES.get(name, name) for name in shown), *contests]
    for workload, row in results.items():
        yield [CATALOGUE[workload].__doc__, *(cell(row[name], metric) for name in shown), *speedups({workload: row})]
    yield ["geometric mean", *[""] * len(shown), *speedups(results)]


def against(*rivals: str) -> dict[str, tuple[str, Sequence[str]]]:
    return {f"vs {NAMES.get(rival, rival)}": ("xla", [rival]) for rival in rivals}


def models(saved: Saved, names: Any = WORKLOADS) -> Results:
    return from_json({name: saved["models"][name] for name in names})


@table
def headline(saved: Saved) -> Rows:
    rivals = ("eager", "inductor", "openxla")
    yield ["", *(f"over {NAMES.get(rival, rival)}" for rival in rivals)]
    for label, metric, met in [("warm call", warm_ms, rivals), ("first call", first_seconds, rivals[1:])]:
        by_rival = {rival: over_the_best(models(saved), metric, "xla", [rival]) for rival in met}
        yield [label, *(speedup(by_rival.get(rival, ()), digits=1) for rival in rivals)]


@table
def warm(saved: Saved) -> Rows:
    rivals = ("eager", "inductor", "openxla")
    return compared(models(saved), warm_ms, [*rivals, "xla"], against(*rivals))


@table
def on_xla_tensors(saved: Saved) -> Rows:
    ours = "xla-on-torch_xla"
    return compared(models(saved), warm_ms, ["openxla", ours], {"speed-up": (ours, ["openxla"])})


@table
def first_calls(saved: Saved) -> Rows:
    results = models(saved)
    times = compared(results, first_seconds, ["inductor", "openxla", "xla"], against("inductor"))
    peaks = [[cell(row[name], peak_mib) for name in ("eager", "xla")] for row in results.values()]
    for cells, more in zip(times, [["eager's peak, MiB", "ours"], *peaks, ["", ""]], strict=True):
        yield [*cells, *more]


@table
def frozen(saved: Saved) -> Rows:
    results = {workload: row for workload, row in models(saved).items() if "xla-frozen" in row}
    return compared(results, warm_ms, [*PEERS, "xla-frozen"], {"vs the faster": ("xla-frozen", PEERS)})


@table
def architectures(saved: Saved) -> Rows:
    results = models(saved, [f"{kind}-small" for kind in ARCHITECTURES])
    return compared(results, warm_ms, ["eager", "xla"], against("eager"))


@table
def generation(saved: Saved) -> Rows:
    results = models(saved, [name for name in saved["models"] if name.startswith("generate")])
    rivals = ("eager", "inductor")
    return compared(results, warm_ms, [*rivals, "xla"], {"vs the faster": ("xla", rivals)})


@table
def quantised(saved: Saved) -> Rows:
    rival, ours = "onnxruntime-int8", "xla-frozen"
    contests = {"vs eager": (ours, ["eager"]), "vs ONNX Runtime": (ours, [rival])}
    return compared(models(saved, QUANTISED), warm_ms, ["eager", rival, ours], contests)


@table
def traffic(saved: Saved) -> Rows:
    yield ["stream", "requests", "total, s", "median, ms", "worst, ms", "on XLA", "compiles"]
    for name, parts in saved["traffic"].items():
        for part, by_contender in parts.items():
            ours = by_contender["xla"]
            times = (
                " / ".join(
                    three_digits(by_contender[each][figure]) if each in by_contender else "-" for each in SETTINGS
                )
                for figure in ("total_s", "median_ms", "worst_ms")
            )
            label = STREAMS[name].__doc__ if part == "all" else ""
            yield [label, part, *times, f"{ours['share_on_xla']:.0%}", str(ours["compiles"])]


@table
def startup(saved: Saved) -> Rows:
    ways = {
        "eager": "`from_pretrained`, and eager",
        "compile": "`torch.compile`, with a warm disk cache",
        "load": "`xla_backend.load`, with its executable",
        "aot_inductor": "AOTInductor",
        "onnxruntime": "ONNX Runtime",
    }
    yield ["", "seconds"]
    yield from ([label, f"{median(saved['startup'][way]):.1f}"] for way, label in ways.items())


@table
def overheads(saved: Saved) -> Rows:
    yield ["what", "measured"]
    yield from ([name, three_digits(figure)] for name, figure in saved["overheads"].items())
