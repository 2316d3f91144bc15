"""Runs a test module's top-level function in a new interpreter. Its arguments and result travel as JSON."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

PATIENCE = 240
"""Seconds after which a process has surely hung."""

_MAIN = """
import json, runpy, sys
tests, path, name, arguments = sys.argv[1:]
sys.path.insert(0, tests)
print(json.dumps(runpy.run_path(path)[name](*json.loads(arguments))))
"""


def start(function, *arguments, **environment):
    """A variable whose value is None is removed from the environment."""
    variables = {name: str(value) for name, value in {**os.environ, **environment}.items() if value is not None}
    call = [Path(__file__).parent, inspect.getfile(function), function.__name__, json.dumps(arguments, default=str)]
    command = [sys.executable, "-X", "faulthandler", "-c", _MAIN, *call]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)


def finish(process):
    with process:
        try:
            output = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
    assert process.returncode == 0, f"the process ended with status {process.returncode}; see its stderr"
    return json.loads(output.splitlines()[-1])


def run(function, *arguments, **environment):
    return finish(start(function, *arguments, **environment))
