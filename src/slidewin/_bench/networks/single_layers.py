"""The layer-sweep suite: one layer under the back end, not frozen and without Dynamo's guards, beside eager PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from slidewin._bench.case import Case, Shape, joined
from slidewin._bench.job import Job, Request
from slidewin._bench.results import OURS, ResultRow, require_right
from slidewin._bench.sweeps import conv_sweep_cases, rarer_conv_cases
from slidewin._bench.timing import Contender, duel
from slidewin._bench.trial import Storage, make_trial

if TYPE_CHECKING:
    from torch import Tensor

_ROUNDS = 7


class MatrixCase(NamedTuple):
    name: str
    function: str
    """It is a key of `_functions`."""
    shapes: tuple[Shape, ...]


def layer_sweep_cases(request: Request) -> list[Case | MatrixCase]:
    if request.device != "cpu" or set(request.dtypes) - {"float32"} or set(request.directions) - {"forward"}:
        raise ValueError("the layer-sweep suite runs PyTorch's float32 tensors forward")
    return [*conv_sweep_cases(request.seed), *rarer_conv_cases(request.seed), *_matrix_cases()]


def _matrix_cases() -> Iterator[MatrixCase]:
    attentions = {
        "vit": (1, 12, 197, 197, 64),
        "speech": (1, 6, 1500, 1500, 64),
        "windows": (64, 3, 49, 49, 32),
        "narrow": (4, 4, 256, 256, 16),
        "pooled-keys": (1, 1, 3136, 49, 32),
        "wide": (1, 1, 1024, 1024, 512),
        "one-query": (1, 12, 1, 1024, 64),
    }
    for name, (batch, heads, queries, keys, depth) in attentions.items():
        shapes = (batch, queries, heads, depth), *[(batch, keys, heads, depth)] * 2
        yield MatrixCase(f"attention-{name}", "attention", shapes)
        if name in ("vit", "narrow"):
            yield MatrixCase(f"causal-{name}", "causal attention", shapes)
            yield MatrixCase(f"masked-{name}", "attention", (*shapes, (heads, queries, keys)))
            yield MatrixCase(f"spelt-out-{name}", "spelt-out attention", shapes)
    for rows, terms, columns in (1, 4096, 4096), (1, 1280, 1000), (4, 2048, 1000), (16, 2048, 2048), (197, 768, 768):
        yield MatrixCase(f"matmul-{rows}x{terms}", "matmul", ((rows, terms), (terms, columns)))
        yield MatrixCase(f"linear-{rows}x{terms}", "linear", ((rows, terms), (columns, terms)))
    for batch, rows, terms, columns in (12, 197, 64, 197), (192, 49, 49, 32), (4, 12, 784, 12):
        yield MatrixCase(f"bmm-{batch}x{rows}", "matmul", ((batch, rows, terms), (batch, terms, columns)))
    for name, shape in ("rows", (512, 1000)), ("classes", (1, 21, 256, 256)), ("two", (1, 2, 512, 512)):
        yield MatrixCase(f"softmax-{name}", "softmax", (shape,))
        yield MatrixCase(f"log-softmax-{name}", "log_softmax", (shape,))


def _functions() -> dict[str, Callable[..., Tensor]]:
    import torch
    from torch.nn import functional

    def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mask = None if mask is None else mask[None]
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)

    def spelt_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * q.shape[-1] ** -0.5).softmax(-1) @ v.transpose(1, 2)

    return {
        "attention": attention,
        "causal attention": lambda q, k, v: attention(q, k, v, is_causal=True),
        "spelt-out attention": spelt_out,
        "matmul": torch.matmul,
        "linear": functional.linear,
        "softmax": lambda x: x.softmax(1),
        "log_softmax": lambda x: x.log_softmax(1),
    }


def layer_sweep_jobs(request: Request, case: Case | MatrixCase) -> Iterator[Job]:
    if isinstance(case, Case):
        row = ResultRow(case.name, str(case), case.layouts[0], "float32", "forward", family="convolution")
    else:
        what, family = f"{case.function} {', '.join(map(joined, case.shapes))}", case.function.split()[-1]
        row = ResultRow(case.name, what, "", "float32", "forward", family=family)
    yield Job(row.label, [row], partial(_contenders, request, case), partial(duel, rounds=_ROUNDS))


def _contenders(request: Request, case: Case | MatrixCase, row: ResultRow) -> Iterator[Contender]:
    import torch

    from slidewin._bench.networks.agreement import difference
    from slidewin._bench.networks.speed import without_dynamo
    from slidewin._bench.peers import pytorch

    call_of: Callable[[Callable[..., Tensor]], Callable[[], object]]
    if isinstance(case, Case):
        trial = make_trial(case, Storage("cpu", row.layout), row.dtype, row.direction, request.threads)
        function, call_of = pytorch.function(case), trial.timed_call
    else:
        operands = [
            torch.randn(shape, generator=torch.Generator().manual_seed(n)) for n, shape in enumerate(case.shapes)
        ]
        function, call_of = _functions()[case.function], lambda function: partial(function, *operands)
    torch.compiler.reset()
    eager, ours = call_of(function), call_of(torch.compile(function, backend="slidewin", dynamic=False))
    require_right(difference(ours(), eager()))
    yield Contender("torch", eager)
    yield Contender(OURS, without_dynamo(ours))
