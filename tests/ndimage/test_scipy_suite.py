"""SciPy's own tests, on our functions."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXPECTED_FAILURES = {"test_gaussian_filter_float16[numpy]"}  # which expects an error


@pytest.mark.slow
def test_nearly_all_on_real_numbers_pass(tmp_path):
    modules = ["scipy.ndimage.tests.test_filters", "scipy.ndimage.tests.test_morphology"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "in_scipys_place", "--pyargs", *modules]
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    outcomes = json.loads(run.stdout.splitlines()[-1])
    failed = [name for name, passed in outcomes.items() if not passed]
    print(f"{len(outcomes) - len(failed)} of {len(outcomes)} passed; these did not: {failed}")
    assert len(outcomes) > 3000, run.stdout
    assert set(failed) <= EXPECTED_FAILURES
