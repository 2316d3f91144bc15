"""A plugin for pytest that puts our filters in SciPy's place, and prints the outcomes of the tests that call them."""

import functools
import json

import numpy as np
import pytest
import scipy.ndimage
from scipy._lib._array_api import xp_capabilities_table

import slidewin.ndimage

calls, outcomes = [], {}


def noting(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        values = *arguments, *keywords.values()
        calls.append(any(np.iscomplexobj(value) or "complex" in str(value)[:40] for value in values if is_plain(value)))
        return function(*arguments, **keywords)

    return call


def is_plain(value):
    return not isinstance(value, (tuple, list))


for name in slidewin.ndimage._OWN:
    ours = noting(getattr(slidewin.ndimage, name))
    xp_capabilities_table[ours] = xp_capabilities_table[getattr(scipy.ndimage, name)]  # which the tests look up
    setattr(scipy.ndimage, name, ours)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and calls and not any(calls) and not report.skipped:
        outcomes[item.name] = report.passed
    calls.clear()
    return report


def pytest_unconfigure():
    print(f"\n{json.dumps(outcomes)}")
