"""Workloads that run while other processes occupy every core."""

import contextlib
import functools
import os
import subprocess
import sys

import joblib

import cgd
from comparison.harness import Workload
from comparison.workloads.metrics import compute_relative_error

# Exits with its parent, so that an aborted benchmark leaves no process running.
BUSY_LOOP = "import os, sys\nprint(flush=True)\nwhile os.getppid() == int(sys.argv[1]): pass"
# Name: a function from X, y and n_jobs to the timed call, which returns an array.
BUSY_CORE_CALLS = {
    "predict": lambda X, y, n_jobs: functools.partial(
        cgd.LinearRegression(n_jobs=n_jobs).fit(X, y).predict, X
    ),
    "gradient": lambda X, y, n_jobs: lambda: cgd.gradient(X, y, X[0], n_jobs=n_jobs)[0],
    "LinearRegression.fit": lambda X, y, n_jobs: (
        lambda: cgd.LinearRegression(n_jobs=n_jobs).fit(X, y).coef_
    ),
    "GDRegressor.fit": lambda X, y, n_jobs: (
        lambda: cgd.GDRegressor(random_state=0, n_jobs=n_jobs).fit(X, y).coef_
    ),
    "SGD epoch": lambda X, y, n_jobs: (
        lambda: cgd.sgd(X, y, learning_rate=1e-3, epochs=1, random_state=0, n_jobs=n_jobs).coef
    ),
    "network epoch": lambda X, y, n_jobs: (
        lambda: cgd.MLPRegressor(max_iter=1, random_state=0, n_jobs=n_jobs).fit(X, y).coefs_[0]
    ),
}


@contextlib.contextmanager
def occupy_cores():
    """Run one busy-looping process for each core."""
    command = sys.executable, "-c", BUSY_LOOP, str(os.getpid())
    with contextlib.ExitStack() as stack:
        for _ in range(joblib.cpu_count()):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def create_busy_cores(X, y, create_call, call_count):
    """`create_call(X, y, n_jobs)` with the default `n_jobs` against 1, while every core is busy.

    A sample is `call_count` calls, because the minimum over single calls would omit the scheduler
    delays. The returned arrays must be equal.
    """

    def create_repeated_call(n_jobs):
        function = create_call(X, y, n_jobs)
        return lambda: [function() for _ in range(call_count)][-1]

    expected = create_call(X, y, 1)()
    return Workload(
        run=create_repeated_call(None),
        baselines={"n_jobs=1": create_repeated_call(1)},
        compute_loss=lambda actual: compute_relative_error(actual, expected),
        expected_loss=0,
        iteration_count=call_count,
        create_context=occupy_cores,
    )
