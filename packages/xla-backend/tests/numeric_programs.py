"""Random programs of inexact arithmetic, and an oracle that tells rounding from a change of meaning.

A step marks each operator whose last bits may differ from eager's: `r(...)` for a relative error, and `s(...)` for that
of a sum, which is relative to its terms. The oracle runs the program in eager with those results nudged either way.
A line is kept only if no nudge changes a decision, a zero or a NaN. Everything else must come out as in eager.
"""

import functools
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

ARITHMETIC = [
    *("{a} * {b}", "{a} * {a} - {b} * {b}", "{a} * {b} + {c}", "{a} * v1 - {a} * v2", "{a} - {b}", "{a} + {b}"),
    *("{a} * 0.3", "{a} * 1e9", "{a} / 7", "{a} / ({b}.abs() + 1)", "{a} - 0.3", "({a} + 1e4) - 1e4", "{a} + 0.0"),
    *("-{a}", "{a}.abs()", "{a}.relu()", "{a}.clamp(-1, 1)", "{a}.square()", "torch.maximum({a}, {b})"),
    *("{a} * ({b} > 0)", "{a}.masked_fill({b} > 0, -1e12)", "{a}.masked_fill({b} > 1, -torch.inf)"),
    *("({a} * 4).floor()", "{a}.sign()", "{a}.bfloat16().to({a}.dtype) - {a}", "F.leaky_relu({a}, 0.25)"),
    *("{a} / {b}.abs().amax(-1, True).expand_as({b})", "{a} + torch.full_like({a}, 1e4) - 1e4"),
]
FUNCTIONS = [
    *("r({a}.sqrt())", "r({a}.abs().sqrt())", "r({a}.log())", "r({a}.abs().log2())", "r({a}.exp())", "r({a}.tanh())"),
    *(
        "r({a}.sigmoid())",
        "s(F.gelu({a}.clamp(-9, 9)))",
        "r(F.silu({a}))",
        "r(({a} * {a} + 1).rsqrt())",
        "s({a}.sin())",
    ),
    *(
        "r(({a} * v1 - {a} * v2).sqrt())",
        "s(F.hardswish(v1.nan_to_num(0, 0, 0))) - s(F.hardswish(v2.nan_to_num(0, 0, 0)))",
        "r(v1.softmax(-1)) - r(v2.softmax(-1))",
    ),
    *("r(({a} * 0.7).softmax({d}))", "r(({a}.detach() * 1e9).softmax(-1))", "s(({a} * 0.7).log_softmax({d}))"),
    *("s(({a} * 1e10).logsumexp(-1, True))", "s(layer_norm({a}))", "r({a}.std({d}, keepdim=True))"),
    "r(F.normalize({a}, dim={d}))",
]
DECISIONS = [
    *("{a}.amax({d}, True)", "({a} * {b} + {c}).amax({d}, True)", "r({a}.exp() * {b}).amin({d}, True)", "{a}.max()"),
    *("{a}.argmax({d}, True)", "{a}.min({d}, True).values", "{a} == {a}.amax({d}, True)", "{a} == {b}", "{a} > 0"),
    *(
        "{a} == 0",
        "{a}.abs() >= 0",
        "{a}.isfinite()",
        "torch.where({a} > {b}, {a}, {c})",
        "{a}.sort(dim={d}, stable=True)[0]",
    ),
    *("{a}.detach().topk(2).values", "r(F.normalize({a}, dim={d})).amax({d}, True)"),
]
SUMS = [
    *("s({a}.sum({d}, True))", "s(({a} * {b}).sum({d}))", "s({a}.relu().sum())", "s({a}.mean({d}, True))"),
    *("s({a}.cumsum({d}))", "s({a}.abs().sum(-1, True))", "s({a}.square().sum({d}, True))"),
    "s((({a} * 50).nan_to_num(0, 0, 0).clamp(-99, 99).char() * 3).byte().to({a}.dtype).sum(-1, True))",
    "({a}.nan_to_num(0, 0, 0).clamp(-1e3, 1e3).mul(50).long().int().square().square() % 16).to({a}.dtype)",
]
MOVES = [
    *("{a}.flip({d})", "{a}.roll(1, {d})", "{a}.mT.contiguous().mT", "{a}[..., :1].expand_as({a})", "{a}.detach()"),
    *("shifted({a})", "F.pad({a}, (-1, 1))", "torch.cat([{a}[..., 1:], {b}[..., :1]], -1)", "{a}[None][0] + 1"),
]
PRODUCTS = [
    *("s({a} @ w({n}, {n}))", "s(F.linear({a}, w({n}, {n}), w({n})))", "s(F.linear({a}, w(256, {n})))"),
    *(
        "s(s(w({n}, {n}) @ {a}.mT).square().sum(-2))",
        "s({a}[..., :1] @ w(1, {n}))",
        "s(shifted({a} + 1) @ w({n}, {n}))",
    ),
]
EDGES = [
    *("s({a}.index_add(0, edges({a}, 1), {b}[edges({b}, 3) - 1]))", "s(passed({a}, {b}[edges({b}, 5)]))"),
    *(
        "s(passed({a}, {b}.index_select(0, edges({b}, 3)) * {c}[edges({c}, 1), :1]))",
        "s(passed({a}, {a}[edges({a}, 1)]))",
    ),
]
STATE = [
    *("{a} * (state * 0.1)", "s({a} @ (state * 0.1).mT)", "s(v2 @ v2.mT)", "{a} * (state + 1)", "{a} * v2.abs()"),
    *("state.mul_(0.5) * 1", "state.add_(1) * 1", "state.add_({a}.detach().sign()) * 1", "state[:1].neg_() * 1"),
]
CONVOLUTIONS = [
    *("s(F.conv2d({a}, w({k}, {k}, 3, 3), padding=1))", "s(F.conv2d({a} * {a}, w({k}, {k}, 3, 3).abs(), padding=1))"),
    *("s(F.conv2d({a}, w(8, {k}, 3, 3), w(8), padding=1))", "s(F.conv2d({a}, w({k}, 1, 3, 3), padding=1, groups={k}))"),
    *("s(F.conv2d({a}, w(96, {k}, 3, 3), padding=1))", "s(F.conv2d({a}, w({k}, 4, 3, 3), groups={k} // 4))"),
    *("s(F.conv2d({a}, w({k}, {k}, 1, 1)))", "s(F.conv_transpose2d({a}[..., :8, :8], w({k}, 8, 3, 3), stride=2))"),
    *("s(F.conv2d({a}, w(32, {k}, 3, 3), stride=2))", "F.max_pool2d({a}, 3, 1, 1)", "s(F.avg_pool2d({a}, 3, 1, 1))"),
    *("s(F.batch_norm({a}, None, None, w({k}), w({k}), True)).relu()", "s(F.group_norm({a}, 1))"),
]
ATTENTION = [
    "s(F.scaled_dot_product_attention({a}, {b}, {c}))",
    "s(F.scaled_dot_product_attention({a}, {b}, {c}, is_causal=True))",
    "s(F.scaled_dot_product_attention({a}[:, :, :1], {b}, {c}))",
    "s(F.scaled_dot_product_attention({a}, {b}[:, :2], {c}[:, :2], {a}[:1, :1, None, :, 0] > 0, enable_gqa=True))",
]
GENERAL = ARITHMETIC + FUNCTIONS + DECISIONS + SUMS + MOVES

# Each theme's shapes, and the steps that make up half of its lines.
THEMES = [
    ([(16, 64), (64, 40), (5,), (64, 1000)], DECISIONS),
    ([(16, 10), (256,), (4, 8, 64), (1, 8, 16)], FUNCTIONS),
    ([(256, 256), (16, 16)], STATE),
    ([(2, 64, 32, 32), (2, 64, 32, 32), (2, 3, 40, 40), (1, 16, 4, 4)], CONVOLUTIONS),
    ([(2, 1, 3, 4, 8, 8, 8), (2, 2, 1, 3, 4, 4, 4, 8), (5000,), (64, 128), (4, 300, 5)], SUMS),
    ([(16385, 3), (1, 192), (8, 256), (2048, 24), (1, 8, 16), (3, 90, 256)], PRODUCTS),
    ([(1, 4, 512, 16), (2, 4, 24, 8)], ATTENTION),
    ([(7, 33), (3, 4, 5, 6, 2), (64, 64, 3, 3)], ARITHMETIC),
    ([(1500, 64), (700, 4, 32)], EDGES),
]
FILLINGS = ("normal", "normal", "integers", "holes", "flat rows", "not finite")
CALLS = 4


def shifted(x):
    y = x.clone()
    y[..., 1:, :] = y[..., :-1, :].clone()
    return y


def edges(x, step):
    return torch.arange(3 * len(x), device=x.device) * step % len(x)


def passed(x, messages):
    return x.scatter_add(0, edges(x, 7).view(-1, *[1] * (x.ndim - 1)).expand_as(messages), messages)


def spelled_layer_norm(x):
    """Eager's kernel leaves noise where an element equals the mean. This shows the oracle when that matters."""
    return ((x.double() - x.double().mean(-1, True)) / (x.double().var(-1, False, True) + 1e-5).sqrt()).to(x.dtype)


def fill(filling, shape, dtype, generator):
    x = torch.randn(shape, generator=generator)
    if filling == "integers":
        x = (x * 2).round()
    elif filling == "holes":
        x[..., *(slice(size // 4, size * 3 // 4) for size in shape[-2:])] = 0
    elif filling == "flat rows":
        x = x[..., :1].expand(shape).contiguous()
    elif filling == "not finite":
        x.view(-1)[torch.randint(x.numel(), (3,), generator=generator)] = torch.tensor([1, -1, torch.nan]) * torch.inf
    elif filling == "ones":
        x = torch.ones(shape)
    return x.to(dtype)


class Nudge(torch.autograd.Function):
    """Moves each value, and each gradient, by a few roundings. Equal values move alike, and zeros stay."""

    @staticmethod
    def moved(x, direction, is_sum):
        wide = x.double()
        size = wide.abs()
        if is_sum:  # A sum of small integers is exact in any order.
            is_exact = (wide == 0) | ((wide == wide.round()) | ~wide.isfinite()).all() & (size < 256)
            size = torch.where(is_exact, 0, size + size.nan_to_num(0, 0).square().mean().sqrt())
        roundings, wave = {2: 1, 4: 8, 8: 64}[x.itemsize], (wide * 1e9).sin()
        step = direction * roundings * torch.finfo(x.dtype).eps * size * (wave.sign() + wave / 2)
        return (wide + step.nan_to_num(0, 0, 0)).to(x.dtype)

    @staticmethod
    def forward(ctx, x, direction, is_sum):
        ctx.direction = direction
        return Nudge.moved(x, direction, is_sum) if x.is_floating_point() else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return Nudge.moved(grad, ctx.direction, True), None, None


@dataclass
class Program:
    seed: int
    shape: tuple
    dtype: torch.dtype
    trains: bool
    lines: list = field(default_factory=list)
    results: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)

    @property
    def source(self):
        return "\n    ".join(["def program(v0, v1, v2, state):", *self.lines, f"return {', '.join(self.results)},"])

    def function(self, weights, direction=0):
        scope = {"torch": torch, "F": F, "shifted": shifted, "edges": edges, "passed": passed}
        scope["w"] = lambda *shape: weights[shape]
        scope["layer_norm"] = spelled_layer_norm if direction else lambda x: F.layer_norm(x, x.shape[-1:])
        for name in "rs":
            scope[name] = (lambda x, name=name: Nudge.apply(x, direction, name == "s")) if direction else lambda x: x
        exec(self.source, scope)
        return scope["program"]

    def weight(self, *shape):
        generator = torch.Generator().manual_seed(self.seed + len(self.weights))
        filling = random.Random(self.seed).choice(["normal", "normal", "integers", "ones"])
        scale = torch.Size(shape[1:]).numel() ** -0.5 if filling == "normal" else 1
        return self.weights.setdefault(shape, fill(filling, shape, self.dtype, generator) * scale)

    def observe(self, compiler=None, direction=0, device="cpu"):
        """Each call's results, state and gradients. `v2` often equals `v1`, and on the last call may be the state."""
        weights = {shape: w.detach().to(device).requires_grad_(self.trains) for shape, w in self.weights.items()}
        function = self.function(weights, direction)
        function = compiler(function) if compiler else function
        state, seen = fill("normal", self.shape, self.dtype, torch.Generator().manual_seed(self.seed)).to(device), {}
        for call in range(CALLS):
            chance, generator = random.Random(self.seed * CALLS + call), torch.Generator().manual_seed(call)
            v0, v1, v2 = (fill(chance.choice(FILLINGS), self.shape, self.dtype, generator) for _ in range(3))
            v2 = (v1.clone() if call % 2 == 0 else v2).to(device)
            if call == CALLS - 1 and any("state" in line for line in self.lines):
                if device == "xla":  # Tracing cannot see that two such tensors share memory.
                    break
                v2 = state[:] if self.trains else state.detach()
            leaves = {"v0": v0.to(device).requires_grad_(self.trains), "v1": v1.to(device).requires_grad_(self.trains)}
            results = function(*leaves.values(), v2, state)
            named = {**dict(zip(self.results, results, strict=True)), "state": state}
            if differentiable := [result for result in results if result.requires_grad]:
                sources = leaves | weights
                directions = [fill("normal", y.shape, y.dtype, generator).to(device) for y in differentiable]
                grads = torch.autograd.grad(differentiable, [*sources.values()], directions, materialize_grads=True)
                named |= {f"gradient of {name}": grad for name, grad in zip(sources, grads, strict=True)}
            seen |= {f"{name} in call {call}": value.detach().to("cpu", copy=True) for name, value in named.items()}
        return seen

    def expectations(self):
        """Eager's values, each with the error that rounding explains. Raises where a nudge changes the meaning."""
        expected = self.observe()
        with sdpa_kernel(SDPBackend.MATH):  # Eager's own kernels disagree on where a NaN goes.
            nudged = [self.observe(direction=direction) for direction in (1, -1)]
        bounded = {}
        for name, value in expected.items():
            others, error = [each[name] for each in nudged], 0.0
            if value.is_floating_point():
                scale, eps = float(_finite(value).abs().max()), torch.finfo(value.dtype).eps
                error = max(float(_finite(other.double() - value.double()).abs().max()) for other in others)
                assert error <= scale * max(1e-3, 8 * eps), "ill-conditioned"
                assert scale < 1e15, "a square would be near overflow"
                # Even an exact step's gradient adds several terms, in any order.
                error = 4 * error + (16 * eps * max(scale, 1) if "gradient" in name else 0)
            for other in others:
                compare(name, other, value, error)
            bounded[name] = value, error
        return bounded


def _finite(x):
    return x.nan_to_num(0, 0, 0)


def compare(name, actual, expected, error):
    if "gradient" in name and not expected.isfinite().all():
        # Whether infinities meet, and give a NaN, depends on the order of a formula's terms.
        actual, expected = (x.where(x.isfinite(), torch.nan) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=error, equal_nan=True, msg=lambda text: f"{name}: {text}")
    if "gradient" not in name and error < 1:
        # Beside a zero that the program made, a sum may also cancel by chance.
        filled = int(((expected == 0) & (actual != 0)).sum())
        by_chance = 0 if not error else 2 + expected.numel() // (20 if expected.itemsize == 2 else 10_000)
        assert filled <= by_chance, f"{name}: {filled} zeros are not zero"


@functools.lru_cache(1)
def random_program(seed, length=7):
    """Grown a line at a time, keeping each line that eager accepts and that rounding does not upset."""
    chance, (shapes, favoured) = random.Random(seed), THEMES[seed % len(THEMES)]
    dtype = chance.choice([torch.float32] * 4 + [torch.float64, torch.bfloat16])
    program = Program(seed, chance.choice(shapes), dtype, trains=chance.random() < 0.6)
    values = dict.fromkeys(["v0", "v1", "v2"], torch.empty(program.shape, dtype=dtype))
    for _ in range(3 * length):
        floats = [name for name, value in values.items() if value.is_floating_point() and value.ndim]
        a, b, c = chance.choice(floats[-3:]), chance.choice(floats), chance.choice(floats)
        sizes = {"d": chance.randrange(values[a].ndim), "n": values[a].shape[-1], "k": values[a].shape[:2][-1]}
        step, name = chance.choice(chance.choice([favoured, GENERAL])).format(a=a, b=b, c=c, **sizes), f"v{len(values)}"
        if "w(" in step and (sizes["n"] > 1024 or ("256" in step and values[a].numel() > 256 * sizes["n"])):
            continue
        if "attention" in step and {values[operand].shape for operand in (a, b, c)} != {program.shape}:
            continue  # Eager's kernel does not check these, and crashes.
        for weight in step.split("w(")[1:]:
            program.weight(*map(int, weight.partition(")")[0].split(",")))
        earlier = program.lines, program.results
        program.lines, program.results = [*program.lines, f"{name} = {step}"], [name]
        try:
            values[name] = program.expectations()[f"{name} in call 0"][0]
        except (AssertionError, IndexError, RuntimeError, ValueError):
            program.lines, program.results = earlier
        if len(program.lines) == length:
            break
    # Results that nothing else reads, so that most values stay inside the program, where XLA may fuse them.
    unread = [name for name in list(values)[3:] if sum(line.count(name) for line in program.lines) == 1]
    while True:
        program.results = unread
        try:
            return program, program.expectations()
        except (AssertionError, RuntimeError):
            unread = unread[1:]
