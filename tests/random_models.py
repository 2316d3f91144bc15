"""Seeded random programs of the supported operators, with shared inputs, writes in place, views and several results."""

import math
import random
import re

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WIDTHS = 1, 3, 4, 8, 15, 16, 17, 24, 33, 48
BATCHES = 1, 1, 2, 2, 4, 4, 9, 17, 33
UNARY = (
    "F.relu({})", "F.relu6({})", "F.silu({})", "F.gelu({})", "F.hardswish({})", "F.hardsigmoid({})", "F.mish({})",
    "F.leaky_relu({}, 0.2)", "F.elu({})", "{}.tanh()", "{0} * {0}.sigmoid()", "{}.abs()", "1.5 - {}", "{} / 3",
    "{}.clamp(-1, 0.5)", "torch.where({0} > 0, {0}, {0} * 0.5)", "{}.clone()", "{}.contiguous()",
)  # fmt: skip
BINARY = "{} + {}", "{} - {}", "{} * {}.tanh()", "torch.maximum({}, {})", "{} / ({}.abs() + 1)"
MASKED = (
    "{0} * {1}", "{0}.masked_fill({1}, -1)", "torch.where(~{1}, {0}, {0}.tanh())", "{0} + ({1} | ({0} > 1e6))",
    "{0} - {1}.to({0}.dtype)", "{0} * {1}.sum(1, keepdim=True, dtype=torch.bool)",
)  # fmt: skip
LARGE = 2 << 20
"""The bytes from which results and workspaces are reused."""


def in_order(tensor, order):
    """A copy whose axes lie in this order in memory."""
    return torch.empty_permuted(tensor.shape, tuple(order), dtype=tensor.dtype).copy_(tensor)


class RandomModel(nn.Module):
    """It is written a line at a time, and each line is run at once, so that the next can suit its shapes.

    It takes x and a mask. A `resizable` one names no length of x, and branches on them. A `large` one has tensors
    whose memory is reused.
    """

    def __init__(self, seed, dtype=torch.float32, resizable=False, large=False):
        super().__init__()
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype, self.narrowest, self.resizable = dtype, dtype, resizable
        self.rank = rng.choice([1, 2, 2, 2, 3])
        self.shape = self.draw_shape(resizable, large)
        axes = range(self.rank + 2)
        self.orders = [rng.choice([axes, (0, *axes[2:], 1), rng.sample(axes, len(axes))]) for _ in range(2)]
        self.scope = dict(zip(("x", "mask"), self.inputs(), strict=True), F=functional, torch=torch, np=np, self=self)
        self.lines, self.names, self.computed = [], ["x"], set()
        self.has_open_formats = False
        """Whether an axis of one element leaves a format open, which the tracer may settle otherwise than eager."""
        moves = [self.conv] * 4 + [self.unary, self.binary] * 3 + [self.gate, self.extreme, self.mixed, self.softmax]
        if resizable:
            moves += [self.branch] * 3
        else:
            moves += [self.norm, self.view, self.cat] * 2 + [self.masked, self.several, self.one_channel]
            moves += [self.pool, self.pad, self.linear, self.resize, self.shuffle, self.write]
        with torch.no_grad():
            for _ in range(rng.randint(4, 8) if resizable or large else rng.randint(6, 16)):
                name = self.names[-1] if rng.random() < 0.75 else rng.choice(self.names)
                if self.scope[name].nbytes < 4 * LARGE:
                    rng.choice(moves)(name, self.scope[name].shape)
            if self.names[-1] not in self.computed:
                self.conv(self.names[-1], self.scope[self.names[-1]].shape)
        results = {self.names[-1], *rng.sample(self.names, min(len(self.names), rng.randint(0, 2)))}
        lines = "def forward(self, x, mask):", *self.lines, f"return {', '.join(sorted(results))},"
        self.source, scope = "\n    ".join(lines), {"F": functional, "torch": torch, "np": np}
        exec(self.source, scope)
        self.run = scope["forward"]
        self.has_open_formats |= any([self.scope[name].shape[1] == 1 for name in self.names])
        del self.scope

    def draw_shape(self, resizable, large):
        rng = self.rng
        batch, channels = 1 if resizable else rng.choice(BATCHES), rng.choice(WIDTHS)
        if large:
            side = math.ceil((LARGE / self.dtype.itemsize / batch / channels) ** (1 / self.rank))
            return batch, channels, *[side + rng.randint(1, 3) for _ in range(self.rank)]
        longest = (40, 18, 7)[self.rank - 1] // (1 if batch < 9 else 2)
        return batch, channels, *[rng.randint(2, longest) for _ in range(self.rank)]

    def inputs(self, lengths=None):
        """The mask's true bytes are not all 1."""
        shape = self.shape if lengths is None else (*self.shape[:2], *lengths)
        mask = in_order(torch.tensor([0, 0, 1, 255], dtype=torch.uint8)[torch.randint(4, shape)], self.orders[1])
        return in_order(torch.randn(shape, dtype=self.dtype), self.orders[0]), mask.view(torch.bool)

    def forward(self, x, mask):
        return self.run(self, x, mask)

    def say(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def let(self, expression):
        self.names.append(f"v{len(self.lines)}")
        self.say(f"{self.names[-1]} = {expression}")
        if self.computed.intersection(re.findall(r"v\d+", expression)):
            self.computed.add(self.names[-1])
        return self.names[-1]

    def layer(self, module):
        for tensor in module.state_dict().values():
            if tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5)
        name = f"layer{len(self._modules)}"
        self.add_module(name, module.to(self.dtype).eval())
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
        self.computed.add(self.let(f"{self.layer(conv)}({name})"))

    def unary(self, name, shape):
        self.let(self.rng.choice(UNARY).format(name))

    def binary(self, name, shape):
        others = [name] if self.resizable else [each for each in self.names if self.scope[each].shape == shape]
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
            f"{name}.transpose({dim}, -1)" if shape[-1] < 100 else f"{name}.transpose(2, -1)",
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
        dim = self.rng.choice([1, -1]) if shape[-1] < 100 else 1
        linear = self.layer(nn.Linear(shape[dim], self.rng.choice(WIDTHS), bias=self.rng.random() < 0.7))
        self.let(f"{linear}({name}.movedim({dim}, -1)).movedim(-1, {dim})")

    def resize(self, name, shape):
        mode = self.rng.choice(["nearest", ("linear", "bilinear", "trilinear")[self.rank - 1]])
        self.let(f"F.interpolate({name}, {[self.rng.randint(2, 12) for _ in shape[2:]]}, mode={mode!r})")

    def shuffle(self, name, shape):
        self.has_open_formats |= shape[0] == 1
        self.let(f"{name}.unflatten(1, ({math.gcd(shape[1], 6)}, -1)).transpose(1, 2).flatten(1, 2)")

    def write(self, name, shape):
        """To a copy, since whether some of the views above share memory depends on the layout."""
        copy = self.let(f"{name} * 2")
        self.say(self.rng.choice([f"{copy}.relu_()", f"{copy} += {name}", f"{copy}[:, :1] *= 3", f"{copy}[0] = 1"]))

    def softmax(self, name, shape):
        self.let(f"{name}.{'softmax' if shape[1] % 2 else 'log_softmax'}(1)")

    def extreme(self, name, shape):
        dims = self.rng.sample(range(len(shape)), self.rng.randint(1, 2))
        activated = self.let(self.rng.choice(["F.gelu({})", "F.silu({}) ** 2", "{} * 1.5"]).format(name))
        self.let(f"{name} - {activated}.{self.rng.choice(['amax', 'amin'])}({dims}, keepdim=True)")

    def mixed(self, name, shape):
        """A value takes a turn through another type."""
        other = torch.float64 if self.dtype == torch.float32 else torch.float32
        self.narrowest = torch.float32
        turns = [
            f"(({name}.double() + 1e6) - 1e6).to({self.dtype})",
            f"({name}.to({other}).tanh() * {name}).to({self.dtype})",
            f"({name}.to({other}) * np.float64(0.3)).to({self.dtype})",
            f"{name} * x.to({self.rng.choice([torch.float16, torch.bfloat16])}).flatten().amax().detach()",
        ]
        self.let(self.rng.choice(turns))

    def masked(self, name, shape):
        mask = "mask" if shape == self.shape else f"mask.flatten()[:1].expand({tuple(shape)})"
        if shape[1] <= self.shape[1] and shape != self.shape:
            mask = f"mask[:1, :{shape[1]}{', :1' * self.rank}]"
        self.let(self.rng.choice(MASKED).format(name, mask))

    def several(self, name, shape):
        """A norm's statistics are read before its result is."""
        if math.prod(shape[2:]) < 8:
            return
        sizes, groups = f"{shape[0]}, {shape[1]}, {math.prod(shape[2:])}", math.gcd(shape[1], 4)
        norm = self.rng.choice([
            f"torch.native_group_norm({name}.contiguous(), None, None, {sizes}, {groups}, 0.01)",
            f"torch.native_layer_norm({name}, {list(shape[2:])}, None, None, 0.01)",
        ])  # fmt: skip
        self.say(f"y, *statistics = {norm}")
        self.say(f"statistic = (statistics[{self.rng.randrange(2)}].detach() + 1).flatten().mean()")
        self.let(f"{self.let('y.relu()')} + statistic")

    def one_channel(self, name, shape):
        """The channels become samples."""
        planes = self.let(f"{name}.reshape(-1, 1, *{tuple(shape[2:])})")
        if self.scope[planes].nbytes < LARGE // 16:
            self.conv(planes, self.scope[planes].shape)

    def branch(self, name, shape):
        """At one of the sizes at which PyTorch changes to another convolution."""
        threshold = 20480 // self.scope[self.rng.choice(self.names)].shape[1]
        self.let(f"{name}.tanh() if {name}[0, 0].numel() > {threshold} else -{name}")
