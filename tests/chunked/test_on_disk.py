"""Arrays that live in files."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.format import open_memmap

import accuracy
import geometry
import slidewin

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "downsample_volume.py"


def test_memmaps_as_input_and_as_out(tmp_path):
    x = geometry.values(geometry.generator(), (3, 40, 50), "float32")
    weight = geometry.values(geometry.generator(), (3, 1, 2, 2), "float32")
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = open_memmap(tmp_path / "y.npy", "w+", np.float32, (3, 20, 25))

    assert slidewin.max_pool(mapped, (2, 2), out=out) is out
    out.flush()
    accuracy.check_pool("max_pool", x, {"kernel_size": (2, 2)}, np.load(tmp_path / "y.npy"))

    assert slidewin.depthwise_conv(mapped, weight, stride=2, out=out) is out
    out.flush()
    accuracy.check_conv(x, weight, None, {"stride": 2}, np.load(tmp_path / "y.npy"))


def test_the_example_holds_a_fraction_of_its_volume():
    command = [sys.executable, EXAMPLE, "--size", "512", "--chunk", "64", "--workers", "1"]
    report = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    volume, peak = map(int, re.findall(r"(\d+) MiB", report))
    assert peak < volume / 3
