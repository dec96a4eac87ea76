"""Small programs of the kinds that break compiler backends, for any runtime.

    from xla_backend.conformance import check_backend

    check_backend(make_backend(MyRuntime()))

A runtime may refuse any operator but the simplest arithmetic. It must give eager's answers all the same.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xla_backend._compat._torch import capturing_data_dependent_sizes
from xla_backend.testing import assert_matches_eager


class Subject:
    """A backend, on the device that it takes tensors from."""

    def __init__(self, backend: Any, device: str) -> None:
        self.backend = backend
        self.device = device

    def matches(self, function: Callable[..., Any], calls: list[list[Any]], **settings: Any) -> None:
        assert_matches_eager(function, calls, backend=self.backend, device=self.device, options={}, **settings)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        torch.compiler.reset()
        return torch.compile(function, backend=self.backend)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.device)


CHECKS: dict[str, Callable[[Subject], None]] = {}


def check_backend(backend: Any, device: str = "cpu") -> None:
    """Run every check, and raise all that fail as one `ExceptionGroup`."""
    failures = []
    for name, check in CHECKS.items():
        try:
            with torch.random.fork_rng([]):
                torch.manual_seed(0)
                check(Subject(backend, device))
        except Exception as failure:
            failure.add_note(f"in the conformance check {name}")
            failures.append(failure)
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(CHECKS)} conformance checks failed", failures)


def _check(check: Callable[[Subject], None]) -> None:
    CHECKS[check.__name__] = check


def _calls(*shapes: tuple[int, ...], grad: bool = False) -> list[list[Any]]:
    return [[torch.randn(shape, requires_grad=grad) for shape in shapes] for _ in range(3)]


@torch.library.custom_op("xla_backend_conformance::running_total", mutates_args=("total",))
def _running_total(total: Tensor, sample: Tensor) -> Tensor:
    return total.add_(sample).clone()


_running_total.register_fake(lambda total, sample: torch.empty_like(total))


@_check
def gradients_with_a_weight_used_twice(subject: Subject) -> None:
    subject.matches(lambda x, w: ((x @ w).tanh() @ w.t() + x).sum(0), _calls((4, 3), (3, 5), grad=True))


@_check
def inputs_are_updated_once(subject: Subject) -> None:
    def update(a: Tensor, b: Tensor) -> Tensor:
        before = a + b
        a.mul_(b)
        b.t()[1].add_(1)
        return before * b

    subject.matches(update, _calls((3, 3), (3, 3)))


@_check
def an_unsupported_operator_in_the_middle(subject: Subject) -> None:
    calls = [[torch.randn(rows, 2), torch.randn(rows, 2)] for rows in (3, 3, 5, 3)]
    subject.matches(lambda total, x: _running_total(total, x * x) * x + total, calls, dynamic=True)


@_check
def branches_that_cross_unsupported_operators(subject: Subject) -> None:
    def braid(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(2):
            x, y = x + y.median(), y * x.cummax(0).values
        return x + y

    subject.matches(braid, _calls((5,), (5,)))


@_check
def results_share_memory_only_where_eagers_do(subject: Subject) -> None:
    step, x = subject.compile(lambda x: (x + x, x + x, x.clone(), x[1:])), subject.randn(4)
    doubled = x.cpu() * 2
    first, twin, copy, view = step(x)
    later = step(x)[0]
    first.zero_()
    copy.zero_()
    torch.testing.assert_close([twin.cpu(), later.cpu(), x.cpu() * 2], [doubled] * 3)
    view.fill_(7)
    assert x[1:].eq(7).all(), "a view of an input no longer writes through to it"


@_check
def outputs_that_are_not_new_tensors(subject: Subject) -> None:
    calls = [[torch.randn(rows, 2)] for rows in (3, 6, 3)]
    subject.matches(lambda x: (x * x, None, x.shape[0] + 1, x, x.new_zeros(0) + 1), calls, dynamic=True)


@_check
def strided_and_unaligned_inputs(subject: Subject) -> None:
    base = torch.randn(40)
    views = [base[:6].view(2, 3), base[1:7].view(3, 2).t(), base.view(2, 20)[:, 1:7:2], base[5:8].expand(2, 3)]
    subject.matches(lambda x: (x + x).flatten().cumsum(0), [[view] for view in views])


@_check
def weights_may_change_behind_torchs_back(subject: Subject) -> None:
    step, weight, x = subject.compile(torch.mul), subject.randn(4, 4), subject.randn(4, 4)
    for change in (Tensor.neg_, Tensor.neg_, Tensor.neg_, Tensor.t, Tensor.exp):
        weight.data = change(weight.data)
        torch.testing.assert_close(step(weight, x).cpu(), weight.cpu() * x.cpu())


@_check
def dtypes_promote_and_keep_their_width(subject: Subject) -> None:
    def mix(small: Tensor, large: Tensor, precise: Tensor) -> tuple[Tensor, ...]:
        return small + large[0].remainder(9), large + large, small / 4, precise * precise, small > precise

    calls = [
        [torch.randint(99, (4,), dtype=torch.int32), torch.randint(2**50, (4,)), torch.randn(4, dtype=torch.float64)]
        for _ in range(2)
    ]
    subject.matches(mix, calls, rtol=0, atol=0)


@_check
def python_numbers_change(subject: Subject) -> None:
    calls = [[torch.randn(3), rate, count] for rate, count in ((0.5, 2), (0.25, 3), (-1.0, 1), (0.0, 7), (0.1, 4))]
    subject.matches(lambda x, rate, count: x * x * rate + count, calls)


@_check
def a_size_depends_on_the_data(subject: Subject) -> None:
    calls = [[torch.randn(6), torch.tensor(limit)] for limit in (0.0, -9.0, 9.0, 0.3)]
    with capturing_data_dependent_sizes():
        subject.matches(lambda x, limit: (x + x)[x > limit] * limit, calls)


@_check
def a_bad_index_raises_and_updates_nothing(subject: Subject) -> None:
    step = subject.compile(lambda total, table, index: total.add_(table[index]))
    total, table = torch.zeros(2).to(subject.device), subject.randn(3)
    if total.is_cuda:
        return  # There, as in eager, a bad index ends the whole CUDA context.
    try:
        step(total, table, torch.tensor([0, 3]).to(subject.device))
    except (IndexError, RuntimeError):
        assert not total.any(), "the input was updated before the error"
    else:
        raise AssertionError("an index out of range raised nothing")


@_check
def random_numbers_are_fresh_and_replay_in_a_checkpoint(subject: Subject) -> None:
    step, masks = subject.compile(lambda x: checkpoint(F.dropout, x + x, use_reentrant=False)), list[Tensor]()
    for _ in range(3):
        x = torch.ones(256, device=subject.device, requires_grad=True)
        dropped = step(x)
        (grad,) = torch.autograd.grad(dropped.sum(), x)
        torch.testing.assert_close(grad.cpu(), dropped.detach().cpu())
        assert not any(torch.equal(grad.cpu(), mask) for mask in masks), "a dropout mask came twice"
        masks.append(grad.cpu())


@_check
def batch_norm_trains_and_keeps_statistics(subject: Subject) -> None:
    def normalise(x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return F.batch_norm(x + x, mean, variance, training=True) * x

    calls = [[torch.randn(6, 3, requires_grad=True), torch.randn(3), torch.rand(3)] for _ in range(2)]
    subject.matches(normalise, calls, rtol=1e-4, atol=1e-4)
