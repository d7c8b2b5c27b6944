"""Time cgd and dask-ml on Parquet larger than the workers' memory, and a network's scaling."""

import argparse
import contextlib
import pickle
import tempfile
import time
import warnings

from comparison import harness  # sets environment variables, so it must precede NumPy

# isort: split
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster, wait
from sklearn.linear_model import SGDRegressor

import cgd
from comparison import peers

COLUMN_COUNT = 50
WORKER_COUNT, WORKER_MEMORY_BYTES = 2, 1e9
TRUE_COEFFICIENTS = np.linspace(-1, 1, COLUMN_COUNT)


def make_partition(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, COLUMN_COUNT))
    y = X @ TRUE_COEFFICIENTS + rng.standard_normal(row_count)
    label = X @ TRUE_COEFFICIENTS + rng.logistic(size=row_count) > 0
    return pd.DataFrame(X).add_prefix("x").assign(y=y, label=label.astype(float))


def count_transferred_bytes(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def create_implementations(frame, partition_row_count):
    X, y = frame.drop(columns=["y", "label"]), frame.y
    implementations = {
        "reading alone": lambda: frame.map_partitions(lambda p: p.to_numpy().size).compute(),
        "cgd LinearRegression": lambda: cgd.LinearRegression().fit(X, y),
        "cgd GDRegressor": lambda: cgd.GDRegressor().fit(X, y),
        "cgd LogisticRegression": lambda: cgd.LogisticRegression().fit(X, frame.label),
    }
    array = frame.to_dask_array(lengths=[partition_row_count] * frame.npartitions)
    arrays = array[:, :-2], array[:, -2]
    if wrappers := peers.import_optional("dask_ml.wrappers"):
        incremental = wrappers.Incremental(SGDRegressor())
        implementations["dask-ml Incremental(SGDRegressor), one pass"] = lambda: incremental.fit(
            *arrays
        )
    if linear_model := peers.import_optional("dask_ml.linear_model"):
        newton = linear_model.LinearRegression(solver="newton")
        implementations["dask-ml LinearRegression, Newton"] = lambda: newton.fit(*arrays)
        logistic = linear_model.LogisticRegression(solver="newton")
        implementations["dask-ml LogisticRegression, Newton"] = lambda: logistic.fit(
            arrays[0], array[:, -1]
        )
    return implementations


def time_on_cluster(client, function):
    """Return the result of `function`, its seconds, and the bytes that moved between workers."""
    initial_bytes, start = count_transferred_bytes(client), time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    return result, seconds, count_transferred_bytes(client) - initial_bytes


def measure_fit(client, name, function):
    model, seconds, byte_count = time_on_cluster(client, function)
    error = (
        f"{np.abs(model.coef_ - TRUE_COEFFICIENTS).max():.2g}" if hasattr(model, "coef_") else ""
    )
    return name, f"{seconds:.1f}", error, f"{byte_count / 1e6:.2f}"


@contextlib.contextmanager
def start_cluster(worker_count):
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY_BYTES * WORKER_COUNT / worker_count,
            **options,
        ) as cluster,
        Client(cluster) as client,
    ):
        # Import cgd on the workers before the timing starts.
        client.run(pickle.loads, pickle.dumps(cgd.LinearRegression().fit([[0], [1]], [0, 1])))
        yield client


def measure_network(worker_count):
    """Fit a default network to 2M × 20 rows in 8 partitions, which are in memory."""
    with start_cluster(worker_count) as client:
        X = da.random.default_rng(0).standard_normal((2_250_000, 20), chunks=(250_000, 20))
        y = da.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * da.sin(1e4 * X[:, 3])
        wait(inputs := client.persist([X[:2_000_000], y[:2_000_000]]))
        model = cgd.MLPRegressor(random_state=0)
        _, seconds, byte_count = time_on_cluster(client, lambda: model.fit(*inputs))
        kilobytes = byte_count / 1e3 / model.n_iter_
        score = model.score(X[2_000_000:], y[2_000_000:])
    return (
        str(worker_count),
        f"{seconds:.1f}",
        str(model.n_iter_),
        f"{score:.4f}",
        f"{kilobytes:.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partition-count", type=int, default=64)
    parser.add_argument("--partition-row-count", type=int, default=125_000)
    arguments = parser.parse_args()
    row_count = arguments.partition_row_count
    warnings.simplefilter("ignore")
    harness.print_machine_description()
    print(
        f"{arguments.partition_count * row_count * (COLUMN_COUNT + 2) * 8 / 1e9:.1f} GB "
        f"on {WORKER_COUNT} workers of {WORKER_MEMORY_BYTES / 1e9:g} GB\n"
    )
    with tempfile.TemporaryDirectory() as data_directory, start_cluster(WORKER_COUNT) as client:
        for seed in range(arguments.partition_count):
            path = f"{data_directory}/{seed}.parquet"
            make_partition(row_count, seed).to_parquet(path, use_dictionary=False)
        implementations = create_implementations(dd.read_parquet(data_directory), row_count)
        harness.print_table(
            ["Fit", "Seconds", "Worst coefficient error", "MB between workers"],
            (measure_fit(client, *item) for item in implementations.items()),
        )
    harness.print_table(
        ["Network's workers", "Seconds", "Epochs", "Held-out R²", "kB between workers an epoch"],
        map(measure_network, (1, 2)),
    )


if __name__ == "__main__":
    main()
