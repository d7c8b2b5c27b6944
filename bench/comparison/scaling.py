"""Measure cgd's time and memory against the thread count or the row count. Requires no peers."""

import argparse
import re
import tracemalloc
import warnings
from functools import partial

from comparison import harness  # sets environment variables, so it must precede NumPy

# isort: split
import joblib
import numpy as np

import cgd
from comparison import synthetic

EPOCH_PARAMETERS = {"learning_rate": 1e-4, "epochs": 2}
LINEAR_FUNCTIONS = {
    "Gradient": lambda X, y, n_jobs=None: cgd.gradient(X, y, np.ones(X.shape[1]), n_jobs=n_jobs),
    "SGD, 2 epochs": partial(cgd.sgd, **EPOCH_PARAMETERS),
    "Batch 32, 2 epochs": partial(cgd.minibatch_gd, batch_size=32, **EPOCH_PARAMETERS),
    "Batch 1024, 2 epochs": partial(cgd.minibatch_gd, batch_size=1024, **EPOCH_PARAMETERS),
    "Closed form": cgd.least_squares,
    "GDRegressor": lambda X, y, n_jobs=None: cgd.GDRegressor(n_jobs=n_jobs).fit(X, y),
}


def fit_mlp(hidden_layer_sizes, batch_size, X, y, n_jobs=None):
    parameters = {"solver": "sgd", "learning_rate": 0.05, "standardize": False, "tol": None}
    return cgd.MLPClassifier(
        hidden_layer_sizes, batch_size=batch_size, max_iter=2, n_jobs=n_jobs, **parameters
    ).fit(X, y)


def iterate_calls(row_multiplier, pattern):
    """Yield each matching name, and its function bound to `row_multiplier` times the rows."""
    shapes = synthetic.SHAPES | {"1000 × 10": (1000, 10), "20k × 20": (20_000, 20)}
    specs = [
        (f"{name}, {shape_name}", function, synthetic.make_gaussian, shape)
        for shape_name, shape in shapes.items()
        for name, function in LINEAR_FUNCTIONS.items()
    ]
    fit_cubic, run_sgd = partial(cgd.least_squares, degree=3), LINEAR_FUNCTIONS["SGD, 2 epochs"]
    specs += [
        ("Polynomial, degree 3, 200k × 10", fit_cubic, synthetic.make_sinusoidal, (200_000, 10)),
        ("Sparse SGD, 2 epochs, 500k × 1M", run_sgd, synthetic.make_sparse, (500_000, 10**6, 40)),
    ]
    for sizes, batch_size in ((30,), 10), ((100,), 32), ((256, 128), 128):
        name = f"Network 784-{'-'.join(map(str, sizes))}-10, batch {batch_size}, 2 epochs"
        specs.append((name, partial(fit_mlp, sizes, batch_size), synthetic.make_images, (50_000,)))
    for name, function, make_data, (row_count, *arguments) in specs:
        if re.search(pattern, name):
            yield name, partial(function, *make_data(row_multiplier * row_count, *arguments))


def measure_seconds(function, round_count):
    return min(harness.time_call(function, pause_seconds=0.02)[0] for _ in range(round_count))


def print_thread_scaling(pattern):
    thread_counts = [2**i for i in range(joblib.cpu_count().bit_length())]

    def measure_row(name, function):
        functions = [partial(function, n_jobs=count) for count in thread_counts]
        seconds = np.min([[measure_seconds(f, 1) for f in functions] for _ in range(4)], axis=0)
        speedups = (f"{seconds[0] / value:.1f}×" for value in seconds[1:])
        return name, harness.format_milliseconds(seconds[0]), *speedups

    headings = ["Work", "One thread, ms", *map(str, thread_counts[1:])]
    harness.print_table(headings, (measure_row(*call) for call in iterate_calls(1, pattern)))


def measure_seconds_and_memory(function):
    tracemalloc.start()
    function()
    peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return measure_seconds(function, 3), f"{peak_megabytes:.1f}"


def print_row_scaling(pattern):
    baselines = {name: measure_seconds_and_memory(f) for name, f in iterate_calls(1, pattern)}

    def measure_row(name, function):
        baseline_seconds, baseline_megabytes = baselines[name]
        seconds, megabytes = measure_seconds_and_memory(function)
        return name, f"{seconds / baseline_seconds:.1f}×", baseline_megabytes, megabytes

    headings = ["Work", "Time at 10× the rows", "Extra MB", "Extra MB at 10×"]
    harness.print_table(headings, (measure_row(*call) for call in iterate_calls(10, pattern)))


def main():
    reports = {"threads": print_thread_scaling, "rows": print_row_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variable", choices=reports)
    parser.add_argument("pattern", nargs="?", default="", help="regular expression for names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_machine_description()
    reports[arguments.variable](arguments.pattern)


if __name__ == "__main__":
    main()
