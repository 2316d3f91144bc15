"""Keeps the tests out of the user's kernel cache. Workers and subprocesses inherit the one temporary directory."""

import os
import tempfile

import pytest

pytest.register_assert_rewrite("accuracy", "trials")


def pytest_addoption(parser):
    parser.addoption("--graphs", metavar="FIRST:END", help="the seeds of the back end's random graphs")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return
    directory = tempfile.TemporaryDirectory(prefix="slidewin-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(directory.cleanup)
    os.environ["SLIDEWIN_CACHE_DIR"] = directory.name
