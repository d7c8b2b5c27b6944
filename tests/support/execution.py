"""Run a function on both backends, under tracemalloc, or in a subprocess."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import cgd

PROJECT_DIRECTORY = Path(__file__).parents[2]


def run_with_tracemalloc(function):
    """Return the result of `function` and the peak bytes that the call allocated."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure_peak_bytes(function):
    """Return the tracemalloc peak of one call of `function`, after a warm-up call."""
    function()
    return run_with_tracemalloc(function)[1]


def run_python(*arguments, cwd=None, **environment):
    """Run a new interpreter that imports the cgd under test; return its stdout and stderr."""
    path = str(Path(cgd.__file__).parent.parent)
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | environment,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def run_both_backends(function):
    return function(backend="cython"), function(backend="numpy")
