"""The kinds of program that break backends, on every device that is here, and on a runtime that is wrong."""

import pytest
import xla_backend
from xla_backend.conformance import CHECKS, Subject, check_backend


@pytest.mark.filterwarnings("error::xla_backend.FallbackWarning")
@pytest.mark.parametrize("name", CHECKS)
def test_conforms(name, device):
    CHECKS[name](Subject("xla", device))


def test_a_runtime_that_remembers_its_first_answer_fails(monkeypatch):
    class Stale:
        def refusal(self, node):
            return None

        def compile(self, program):
            answers = []
            return lambda tensors: (answers.append(program.module(*tensors)), answers[0])[1]

    monkeypatch.setattr("xla_backend.conformance.CHECKS", dict(list(CHECKS.items())[1:2]))
    with pytest.raises(ExceptionGroup, match="1 of 1 conformance checks failed"):
        check_backend(xla_backend.make_backend(Stale()))
