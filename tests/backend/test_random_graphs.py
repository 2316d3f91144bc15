"""Seeded random programs of the supported operators, with shared inputs, writes in place, views and several results."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

WIDTHS = 1, 3, 4, 8, 15, 16, 17, 24, 33, 48
UNARY = (
    "F.relu({})", "F.relu6({})", "F.silu({})", "F.gelu({})", "F.hardswish({})", "F.hardsigmoid({})", "F.mish({})",
    "F.leaky_relu({}, 0.2)", "F.elu({})", "{}.tanh()", "{0} * {0}.sigmoid()", "{}.abs()", "1.5 - {}", "{} / 3",
    "{}.clamp(-1, 0.5)", "torch.where({0} > 0, {0}, {0} * 0.5)", "{}.clone()", "{}.contiguous()",
)  # fmt: skip
BINARY = "{} + {}", "{} - {}", "{} * {}.tanh()", "torch.maximum({}, {})", "{} / ({}.abs() + 1)"


class RandomModel(nn.Module):
    """It is written a line at a time, and each line is run at once, so that the next can suit its shapes."""

    def __init__(self, seed):
        super().__init__()
        self.rng = rng = random.Random(seed)
        self.rank = rng.choice([1, 2, 2, 2, 3])
        sizes = [rng.randint(2, (40, 18, 7)[self.rank - 1]) for _ in range(self.rank)]
        self.x = torch.randn(rng.choice([1, 2, 4]), rng.choice(WIDTHS), *sizes)
        if rng.random() < 0.4:
            self.x = self.x.movedim(1, -1).contiguous().movedim(-1, 1)
        self.scope = {"F": functional, "torch": torch, "self": self, "x": self.x.clone()}
        self.lines, self.names = [], ["x"]
        moves = [self.conv] * 4 + [self.unary, self.binary] * 3 + [self.norm, self.view, self.cat] * 2
        moves += [self.pool, self.pad, self.gate, self.linear, self.resize, self.shuffle, self.write, self.softmax]
        with torch.no_grad():
            for _ in range(rng.randint(6, 16)):
                name = self.names[-1] if rng.random() < 0.75 else rng.choice(self.names)
                rng.choice(moves)(name, self.scope[name].shape)
        results = {self.names[-1], *rng.sample(self.names, min(len(self.names), rng.randint(0, 2)))}
        self.source = "\n    ".join(["def forward(self, x):", *self.lines, f"return {', '.join(sorted(results))},"])
        scope = {"F": functional, "torch": torch}
        exec(self.source, scope)
        self.run = scope["forward"]

    def forward(self, x):
        return self.run(self, x)

    def say(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def let(self, expression):
        self.names.append(f"v{len(self.lines)}")
        self.say(f"{self.names[-1]} = {expression}")
        return self.names[-1]

    def layer(self, module):
        for tensor in module.state_dict().values():
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5)
        name = f"layer{len(self._modules)}"
        self.add_module(name, module.eval())
        return f"self.{name}"

    def of_rank(self, name):
        return getattr(nn, f"{name}{self.rank}d")

    def conv(self, name, shape):
        rng, channels = self.rng, shape[1]
        groups = rng.choice([1, 1, channels, math.gcd(channels, 4)])
        outputs = groups * rng.choice(WIDTHS if groups == 1 else (1, 1, 1, 2, 9) if channels < 50 else (1,))
        size, stride = rng.choice([1, 1, 3, 3, 5]), rng.choice([1, 1, 1, 2])
        kind = "ConvTranspose" if rng.random() < 0.15 and max(shape[2:]) < 20 else "Conv"
        conv = self.of_rank(kind)(channels, outputs, size, stride, size // 2, groups=groups, bias=rng.random() < 0.5)
        self.let(f"{self.layer(conv)}({name})")

    def unary(self, name, shape):
        self.let(self.rng.choice(UNARY).format(name))

    def binary(self, name, shape):
        others = [each for each in self.names if self.scope[each].shape == shape]
        others.append(f"{name}.mean({self.rng.randrange(len(shape))}, keepdim=True)")
        self.let(self.rng.choice(BINARY).format(*self.rng.sample([name, self.rng.choice(others)], 2)))

    def norm(self, name, shape):
        kind = self.rng.randrange(4)
        if kind == 0 and shape[1] > 7:
            self.let(f"{self.layer(nn.LayerNorm(shape[1], eps=0.01))}({name}.movedim(1, -1)).movedim(-1, 1)")
        elif kind == 1 and math.prod(shape[2:]) > 7:
            self.let(f"{self.layer(nn.GroupNorm(math.gcd(shape[1], 4), shape[1], eps=0.01))}({name})")
        elif shape[0] * math.prod(shape[2:]) > 1:
            self.let(f"{self.layer(self.of_rank('BatchNorm')(shape[1], eps=0.01))}({name})")

    def view(self, name, shape):
        rng, dim = self.rng, self.rng.randrange(len(shape))
        views = [
            f"{name}.transpose({dim}, -1)",
            f"{name}.chunk(2, {dim})[{rng.choice([0, -1])}]",
            f"{name}[..., {rng.randrange(shape[-1])}::{rng.randint(1, 2)}]",
            f"{name}.flatten(2).unflatten(2, {tuple(shape[:1:-1])})",
            f"{name}.roll({rng.randint(-3, 3)}, {dim})",
        ]
        self.let(rng.choice(views))

    def cat(self, name, shape):
        dim = self.rng.choice([1, 1, 1, 0, len(shape) - 1])
        rest = shape[:dim] + shape[dim + 1 :]
        fitting = [each for each in self.names if (own := self.scope[each].shape)[:dim] + own[dim + 1 :] == rest]
        self.let(f"torch.cat([{', '.join([*self.rng.choices(fitting, k=self.rng.randint(1, 2)), name])}], {dim})")

    def pool(self, name, shape):
        rng = self.rng
        pools = [self.of_rank("MaxPool")(3, rng.randint(1, 2), 1, ceil_mode=rng.random() < 0.5)]
        pools += [self.of_rank(kind)(rng.randint(1, 3)) for kind in ("AdaptiveAvgPool", "AdaptiveMaxPool")]
        if min(shape[2:]) > 2:
            pools += [self.of_rank("AvgPool")(3, 2, 1, rng.random() < 0.5, rng.random() < 0.5)] * 2
        self.let(f"{self.layer(rng.choice(pools))}({name})")

    def pad(self, name, shape):
        rng = self.rng
        mode = rng.choice(["value=0", "value=0", "value=0.5", "mode='replicate'", "mode='reflect'"])
        pads = [rng.randint(0, min(2, size - 1)) for size in shape[:1:-1] for _ in range(2)]
        padded = self.let(f"F.pad({name}, {pads}, {mode})")
        rng.choice([self.conv, self.pool, self.unary])(padded, self.scope[padded].shape)

    def gate(self, name, shape):
        squeezed = f"{name}.mean({list(range(2, len(shape)))}, keepdim=True)"
        gated = self.let(f"{name} * {self.layer(self.of_rank('Conv')(shape[1], shape[1], 1))}({squeezed}).sigmoid()")
        self.conv(gated, shape)

    def linear(self, name, shape):
        dim = self.rng.choice([1, -1])
        linear = self.layer(nn.Linear(shape[dim], self.rng.choice(WIDTHS), bias=self.rng.random() < 0.7))
        self.let(f"{linear}({name}.movedim({dim}, -1)).movedim(-1, {dim})")

    def resize(self, name, shape):
        mode = self.rng.choice(["nearest", ("linear", "bilinear", "trilinear")[self.rank - 1]])
        self.let(f"F.interpolate({name}, {[self.rng.randint(2, 12) for _ in shape[2:]]}, mode={mode!r})")

    def shuffle(self, name, shape):
        self.let(f"{name}.unflatten(1, ({math.gcd(shape[1], 6)}, -1)).transpose(1, 2).flatten(1, 2)")

    def write(self, name, shape):
        """To a copy, since whether some of the views above share memory depends on the layout."""
        copy = self.let(f"{name} * 2")
        self.say(self.rng.choice([f"{copy}.relu_()", f"{copy} += {name}", f"{copy}[:, :1] *= 3", f"{copy}[0] = 1"]))

    def softmax(self, name, shape):
        self.let(f"{name}.softmax(1)")


@pytest.mark.parametrize("seed", [*range(8), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 40)]])
def test_agrees_with_eager(seed, backend):
    model = RandomModel(seed)
    print(model.source)
    backend.check(model, model.x, left=None, freeze=seed % 2 == 0, fullgraph=True)
    declined = {name for name, reason in backend.left if reason != "a tensor is empty"}
    assert declined <= {"softmax", "select_scatter", "lift_fresh_copy", "fill"}


@pytest.mark.parametrize("seed", [100, 101, *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(102, 112)]])
def test_trains_as_eager_does(seed, backend, small_turns):
    """In float64, since in float32 rounding may carry a value across a kink."""
    model = RandomModel(seed).double().train()
    del model.scope
    print(model.source)
    # PyTorch's gradient of hardsigmoid has a float32 constant.
    backend.check_training(model, model.x.double(), left=None, scale=1e5, fullgraph=True)
