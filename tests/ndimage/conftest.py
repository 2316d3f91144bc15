"""Runs a test on each way in which a filter can be cut into tiles and launches."""

import numpy as np
import pytest

from slidewin._core import cache
from slidewin._cpu.filters import lowering, tiles


@pytest.fixture(params=["as planned", "small tiles", "a launch for each axis"])
def any_plan(request, monkeypatch):
    if request.param == "small tiles":
        monkeypatch.setattr(tiles, "SMALL_PLANE", 0)
        monkeypatch.setattr(tiles, "_searched", tiles.FilterTiles.search)
        monkeypatch.setattr(tiles, "_SLOWDOWNS", ((2048, 1), (4096, 1e3), (np.inf, 1e6)))
    elif request.param == "a launch for each axis":
        monkeypatch.setattr(lowering._Launches, "_is_small", lambda self: False)
        monkeypatch.setattr(lowering, "_SMALL_VOLUME", 0)
        monkeypatch.setattr(lowering._Launches, "_cheapest_cuts", lambda self: range(len(self._work.passes) + 1))
        monkeypatch.setattr(lowering, "_BAND_BYTES", 1024)
        monkeypatch.setattr(lowering, "_LEAST_OUTPUTS_PER_HALO", 0)
    cache.clear()
    request.addfinalizer(cache.clear)
