"""Seeing into the backend: `explain` and the profiler."""

import json
from html.parser import HTMLParser

import pytest
import torch
import xla_backend


@torch.library.custom_op("explain_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)
total = torch.zeros(3)


def troubled(x, strided):
    y = opaque(x.sin() + strided).cos()  # <script>alert("[bold]")</script>
    print(end="")
    total.add_(torch.rand(3))
    return y * 2


@pytest.fixture
def report():
    return xla_backend.explain(troubled, torch.randn(3), torch.randn(6)[::2])


def test_the_report_gives_each_cause_its_line(report):
    (graph_break,) = report.graph_breaks
    assert 'print(end="")' in graph_break.source
    assert [[(step.kind, step.after) for step in graph] for graph in report.graphs] == [
        [("partition", []), ("fallback", [0]), ("partition", [1])],
        [("partition", [])],
    ]
    (fallback,) = report.fallbacks
    assert (fallback.name, fallback.device) == ("explain_tests.opaque.default", "cpu")
    assert fallback.reasons == ["it has no lowering"]
    assert "y = opaque(" in fallback.source
    assert all(len(step.compile_seconds) == 1 and step.outputs[0] == "float32[3]" for step in report.partitions)
    strided, results, write_back = report.copies
    assert (strided.bytes, write_back.bytes) == (12, 12)
    assert "strides" in strided.reason
    assert "torch's own memory" in results.reason
    assert "y = opaque(" in strided.tensor
    assert json.loads(report.to_json())["graphs"][0][1]["name"] == fallback.name
    assert "it has no lowering" in str(report)


def test_source_text_stays_text(report, tmp_path):
    class Collector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            tags.update(name for name, _ in attributes)

        def handle_data(self, data):
            texts.append(data)

    tags, texts = set(), []
    report.name = "<img src=x>"
    report.save_html(tmp_path / "report.html")
    Collector().feed((tmp_path / "report.html").read_text())
    assert "svg" in tags
    assert not tags & {"script", "img", "link", "src", "href"}
    assert any('<script>alert("[bold]")</script>' in text for text in texts)
    report.fallbacks[0].source = "[bold]"
    assert "[bold]" in str(report)


def test_tensors_gradients_and_random_state_are_left_as_they_were():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        total.add_(x.mul_(2).sum(0))
        model(x).sum().backward()
        optimizer.step()

    x = torch.randn(4, 3)
    tensors = [x, total, *model.state_dict().values()]
    before, versions, state = [t.clone() for t in tensors], [t._version for t in tensors], torch.get_rng_state()
    assert len(xla_backend.explain(step, x).partitions) >= 3
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    assert [tensor._version for tensor in tensors] == versions
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_compiled_function_is_explained_with_its_options():
    compiled = torch.compile(lambda x: x.sin().cos(), backend="xla", options={"fallback_ops": ["sin"]})
    compiled(torch.ones(2))
    assert [step.name for step in xla_backend.explain(compiled, torch.ones(2)).fallbacks] == ["aten.sin.default"]


def test_the_profiler_names_partitions_fallbacks_and_copies():
    compiled = torch.compile(lambda x: opaque(x.sin()), backend="xla")
    x = torch.randn(6)[::2]
    compiled(x)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(compiled(x), x.sin() + 1)
    names = {event.name.partition(" (")[0] for event in profile.events()}
    assert {"xla::partition_0", "xla::fallback explain_tests.opaque.default", "xla::copy"} <= names
