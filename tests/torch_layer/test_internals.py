"""A private part of PyTorch that has vanished or changed gives an error that names it and the supported versions."""

import operator
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import slidewin
from slidewin._arrays.tensors import internals
from slidewin._core import cache
from slidewin.torch import _backend

PRIVATE = sorted(
    {
        *re.findall(r"^    \w+ = torch\.(_C\.[\w.]+)$", Path(internals.__file__).read_text("utf-8"), re.MULTILINE),
        "_subclasses.fake_tensor.FakeTensor",
        "_subclasses.functional_tensor.FunctionalTensor",
        "autograd.forward_ad._current_level",
    }
)


def clear_error(name):
    return pytest.raises(RuntimeError, match=rf"{re.escape(torch.__version__)}.*{name}.*supports PyTorch 2\.11 to 2\.")


@pytest.mark.parametrize("path", PRIVATE)
def test_a_missing_name(path):
    owner, _, name = path.rpartition(".")
    with pytest.MonkeyPatch.context() as patch, clear_error(name):
        patch.delattr(operator.attrgetter(owner)(torch), name)
        runpy.run_path(internals.__file__)


@pytest.mark.parametrize("path", [path for path in _backend.PRIVATE_NAMES if ":Tensor." not in path])
def test_a_name_that_the_back_end_misses(path):
    module, _, inside = path.partition(":")
    owner, _, name = inside.rpartition(".")
    with pytest.MonkeyPatch.context() as patch, clear_error(name):
        patch.delattr(pkgutil.resolve_name(f"{module}:{owner}"), name)
        runpy.run_path(_backend.__file__)


def test_a_missing_module():
    with pytest.MonkeyPatch.context() as patch, clear_error("functional_tensor"):
        patch.setitem(sys.modules, "torch._subclasses.functional_tensor", None)
        runpy.run_path(internals.__file__)


def test_guards_that_take_other_arguments(monkeypatch):
    monkeypatch.setattr(internals, "TensorGuards", lambda tensors: None)
    cache.clear()
    x = torch.ones(1, 3, 7, 11)
    slidewin.max_pool(x, 2)
    with clear_error("TensorGuards"):
        slidewin.max_pool(x, 2)  # only a repeated call leaves a guard


def test_a_frame_strategy_that_takes_other_arguments(monkeypatch):
    monkeypatch.setattr(internals, "_set_frame_strategy", lambda code: None)
    with clear_error("set_code_exec_strategy"):
        internals.hidden_from_dynamo(lambda: None)
