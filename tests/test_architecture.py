"""What docs/architecture.md says of the source: its layers, and how short a new operator is."""

import ast
import graphlib
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import geometry
import reference
from slidewin._core.memory import contiguous
from slidewin._ops.base import OnShape
from slidewin._ops.formulas import X
from slidewin._ops.pool import fixed_pool
from slidewin._ops.reductions import REDUCTIONS, Reduction

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "src").rglob("*.py"))
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
ROWS = [
    re.findall(r"`([\w/]+?)(?:\.py|/)`", row.split("|")[1])
    for row in PAGE.split("##")[1].splitlines()
    if row[:3] == "| `"
]
LAYERS = {f"slidewin.{name.replace('/', '.')}": depth for depth, row in enumerate(ROWS) for name in row}


def depth_of(module):
    inside = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS[max(inside, key=len)] if inside else LAYERS["slidewin._api"]


def imports_of(path, at_run_time=False):
    statements = ast.parse(path.read_text("utf-8")).body
    if at_run_time:
        statements = [each for each in statements if not ast.unparse(each).startswith("if TYPE_CHECKING")]
    for node in ast.walk(ast.Module(statements, [])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_table_of_layers():
    edges = [
        (".".join(path.relative_to(ROOT / "src").with_suffix("").parts), imported)
        for path in SOURCES
        for imported in imports_of(path)
        if imported.startswith("slidewin") and path.name != "__main__.py"
    ]
    assert len(edges) > len(LAYERS) > 8
    assert [edge for edge in edges if depth_of(edge[1]) < depth_of(edge[0])] == []


def test_no_imports_form_a_circle():
    modules = {".".join(path.relative_to(ROOT / "src").with_suffix("").parts): path for path in SOURCES}
    modules = {name.removesuffix(".__init__"): path for name, path in modules.items()}

    def module_of(name):
        return name if name in modules else name.rpartition(".")[0]

    graph = {
        name: set(map(module_of, imports_of(path, at_run_time=True))) & modules.keys() for name, path in modules.items()
    }
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()


def test_no_table_has_numpys_default_integer():
    """It has 32 bits on Windows before NumPy 2, and kernels read 64."""
    position_of_dtype = {"arange": 3, "array": 1, "full": 2, "asarray": 1, "fromiter": 1}
    calls = [
        (path.name, node)
        for path in SOURCES
        if {"_core", "_ops", "_cpu"} & set(path.parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func).removeprefix("np.") in position_of_dtype
        if isinstance(node.func, ast.Attribute)
    ]
    untyped = [
        (name, node.lineno)
        for name, node in calls
        if len(node.args) <= position_of_dtype[node.func.attr] and "dtype" not in [each.arg for each in node.keywords]
    ]
    assert calls
    assert untyped == []


def test_the_graph_never_asks_for_an_operations_type():
    """Only the builder and its formulas name any operation, and they do so to make one."""
    folder = ROOT / "src" / "slidewin" / "_graph"
    readers = [
        *(folder / "passes").glob("*.py"),
        *[folder / f"{name}.py" for name in ("cutter", "batches", "verifier")],
    ]
    modules = {name.split(".")[2] for path in readers for name in imports_of(path) if name.startswith("slidewin._ops")}
    assert modules == {"base", "formulas"}


def test_every_path_on_the_page_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    assert len(paths) > 30
    assert [path for path in paths if not any((ROOT / "src").rglob(path.rstrip("/")))] == []


@pytest.fixture(scope="module")
def example():
    module = sys.modules["example_operation"] = types.ModuleType("example_operation")
    exec(re.search(r"## Adding an operation.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], vars(module))
    return module


@pytest.mark.parametrize("axis", [0, -1])
def test_the_example_of_a_new_operation(example, axis):
    import torch

    x = geometry.values(geometry.generator(axis), (19, 3, 37), "float32")
    np.testing.assert_allclose(example.centre(x, axis), x - x.mean(axis, float, keepdims=True), atol=1e-5)
    tensor = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: example.centre(x, axis), tensor)


def test_the_new_operation_fuses_in_a_network(example):
    import torch

    import slidewin.torch

    @torch.library.custom_op("example::centre", mutates_args=())
    def centre(x: torch.Tensor, axis: int) -> torch.Tensor:
        return x - x.mean(axis, keepdim=True)

    def model(x):
        return centre(x, 1).relu()

    centre.register_fake(lambda x, axis: torch.empty_like(x))
    example.compile_as_centre(torch.ops.example.centre.default)
    x = torch.randn(200, 201)
    torch.testing.assert_close(torch.compile(model, backend="slidewin")(x), model(x))
    assert ("centre", "relu") in [step.operators for step in slidewin.torch.explain(model, x)]


def test_an_operation_that_declares_nothing_is_never_cut():
    assert OnShape((4, 5), "float32", (0, 1)).dependence(0) is None


@pytest.fixture
def rms_pool(monkeypatch):
    monkeypatch.setitem(REDUCTIONS, "rms", None)  # so that it is removed afterwards
    names = {"__name__": __name__}
    exec(re.search(r"## Adding a pooling operator.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return names["rms_pool"]


def test_the_new_operator_has_gradients_and_standard_operators(rms_pool):
    import torch

    def expected(x):
        return torch.nn.functional.avg_pool2d(x * x, 3, 2).sqrt()

    def ours(x):
        return rms_pool(x, (3, 3), 2)

    x = torch.randn(2, 3, 9, 8, requires_grad=True)
    torch.testing.assert_close(torch.func.vmap(ours)(x), expected(x))
    for function in (ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (function, expected)))


@pytest.mark.parametrize("reduction", [Reduction("min", abs(X)), Reduction("max", -X), Reduction("max", divides=True)])
def test_a_reduction_that_padding_would_spoil_is_an_error(monkeypatch, reduction):
    monkeypatch.setitem(REDUCTIONS, "odd", reduction)
    with pytest.raises(ValueError, match="padding"):
        fixed_pool([contiguous("float32", (4,)).layout()], "odd", 2)


def test_an_unknown_reduction_is_an_error():
    with pytest.raises(ValueError, match="no reduction 'median'"):
        fixed_pool([contiguous("float32", (4,)).layout()], "median", 2)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 9, 40), {"kernel_size": (3, 3), "stride": 2, "padding": 1, "ceil_mode": True}),
        ((1, 6, 5, 7, 20), {"kernel_size": (2, 2, 2), "axes": (1, 2, 3)}),
        ((3, 500), {"kernel_size": (101,), "stride": 1}),
    ],
)
def test_the_example_of_a_new_operator(rms_pool, shape, options):
    x = geometry.values(geometry.generator(shape), shape, "float32")
    expected = np.sqrt(reference.pool("avg_pool", x.astype(float) ** 2, **options))
    np.testing.assert_allclose(rms_pool(x, **options), expected, rtol=1e-5)
