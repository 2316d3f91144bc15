"""What an editor sees of the public functions."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import slidewin

ROOT = Path(__file__).parents[1]
PROGRAM = """
# mypy: warn-unused-ignores
from typing import Any, assert_type

import dask.array
import numpy as np
import torch
from numpy.typing import NDArray

import slidewin
import slidewin.ndimage

def use(array: NDArray[np.float32], tensor: torch.Tensor, weight: torch.nn.Parameter, lazy: dask.array.Array) -> None:
    assert_type(slidewin.max_pool(array, 2), NDArray[Any])
    assert_type(slidewin.avg_pool([1.0, 2.0], (2,), ceil_mode=True), NDArray[Any])
    assert_type(slidewin.sum_pool(tensor, 2, dtype=torch.int32, pad_mode="wrap", skipna=True), torch.Tensor)
    assert_type(slidewin.ndimage.gaussian_filter(array, (1, 2.5), mode=["wrap", "mirror"], output="f8"), NDArray[Any])
    slidewin.max_pool(array, 2, pad_mode="mirror")  # type: ignore[call-overload]
    assert_type(slidewin.lp_pool(lazy, 2, p=3), dask.array.Array)
    assert_type(slidewin.min_pool(weight, 2, padding="same"), torch.Tensor)
    assert_type(slidewin.depthwise_conv(tensor, weight, activation="relu", out=tensor), torch.Tensor)
    assert_type(slidewin.conv(tensor, weight, None, 2, "same", groups=2, activation="gelu"), torch.Tensor)
    assert_type(slidewin.conv(lazy, array, channel_axis=-1), dask.array.Array)
    assert_type(slidewin.conv_transpose(array, array, stride=2, output_padding=(1, 0), out=array), NDArray[Any])
    assert_type(slidewin.max_pool(tensor, 2, return_indices=True), tuple[torch.Tensor, torch.Tensor])
    assert_type(slidewin.adaptive_max_pool([1], 1, return_indices=True), tuple[NDArray[Any], NDArray[Any]])
    assert_type(slidewin.max_unpool(array, [0, 1], 4), NDArray[Any])
    assert_type(slidewin.batch_norm(tensor, weight=weight, training=True, activation="gelu"), torch.Tensor)
    assert_type(slidewin.batch_norm(lazy, array, array, channel_axis=-1), dask.array.Array)
    assert_type(slidewin.group_norm(array, 2, eps=1e-3, out=array), NDArray[Any])
    assert_type(slidewin.channel_shuffle(weight, 2), torch.Tensor)
    assert_type(slidewin.pixel_shuffle(lazy, 2), dask.array.Array)
    assert_type(slidewin.pixel_unshuffle(array, factor=2, channel_axis=-1), NDArray[Any])
    slidewin.group_norm(tensor, 2, activation="gleu")  # type: ignore[call-overload]
    slidewin.pixel_shuffle(array, 2, axes=(0, 1))  # type: ignore[call-overload]
    slidewin.max_pool(array, 2, padding="sane")  # type: ignore[arg-type]
    slidewin.depthwise_conv(tensor, weight, activation="rleu")  # type: ignore[call-overload]
    slidewin.conv(tensor, weight, output_padding=1)  # type: ignore[call-overload]
    slidewin.avg_pool(array, 2, count_include_pads=False)  # type: ignore[call-overload]
    slidewin.avg_pool(array, 2, return_indices=True)  # type: ignore[call-overload]
"""


def test_results_follow_the_input_and_misspelt_options_are_flagged(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    settings = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    command = [sys.executable, "-m", "mypy", *settings, program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_stub_has_the_parameters_of_the_functions():
    stub = ast.parse((ROOT / "src" / "slidewin" / "_api.pyi").read_text("utf-8")).body
    classes = {node.name: node for node in stub if isinstance(node, ast.ClassDef)}

    def keywords(name):
        own = {field.target.id for field in classes[name].body if isinstance(field, ast.AnnAssign)}
        return own.union(*(keywords(base.id) for base in classes[name].bases if base.id in classes))

    overloads = [node for node in stub if isinstance(node, ast.FunctionDef)]
    for overload in overloads:
        parameters = inspect.signature(getattr(slidewin, overload.name)).parameters.values()
        positional = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
        named = {each.arg for each in overload.args.kwonlyargs} | keywords(overload.args.kwarg.annotation.slice.id)
        assert [each.arg for each in overload.args.args] == positional
        assert named == {each.name for each in parameters} - set(positional)
    functions = {name for name in slidewin.__all__ if getattr(slidewin, name).__module__ == "slidewin._api"}
    assert {overload.name for overload in overloads} == functions
