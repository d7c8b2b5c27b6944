"""Time random workloads against their fastest peers, and print the lowest ratios first.

A workload meets its target at twice the peer's speed, or within 25% of the machine's limit if it
is not slower than the peer. Progress goes to stderr. The exit status is 1 if a check fails.
"""

import argparse
import re
import sys
import warnings
from dataclasses import dataclass

from comparison import harness  # sets environment variables, so it must precede NumPy

# isort: split
import numpy as np
from sklearn import linear_model

import cgd
from comparison import synthetic
from comparison.workloads import closed_form, descent, frames, losses, mlp, penalties, prediction

MAX_STORED_COUNT = 20_000_000
TARGET_RATIO = 2
TARGET_LIMIT_FRACTION = 0.75
# Operation: a function from X, y, sample_weight and batch_size to a Workload.
OPERATIONS = {
    "error": lambda X, y, weight, _: descent.create_error_pass(X, y, weight),
    "gradient": lambda X, y, weight, _: descent.create_error_pass(X, y, weight, is_gradient=True),
    "sgd": lambda X, y, weight, _: descent.create_epochs(X, y, 1, weight),
    "minibatch_gd": lambda X, y, weight, batch_size: descent.create_epochs(
        X, y, batch_size, weight
    ),
    "batch_gd": lambda X, y, weight, _: descent.create_epochs(X, y, None, weight),
    "LinearRegression": lambda X, y, weight, _: closed_form.create_closed_form(X, y, weight),
    "PolynomialRegression": lambda X, y, *_: closed_form.create_polynomial_fit(
        X, y, 2 if X.shape[1] > 4 else 4
    ),
    "GDRegressor": lambda X, y, weight, _: descent.create_default_descent(X, y, weight),
    "LogisticRegression": lambda X, y, *_: losses.create_exact_fit("logistic", X, y),
    "PoissonRegression": lambda X, y, *_: losses.create_exact_fit("poisson", X, y),
    "HuberRegression": lambda X, y, *_: losses.create_exact_fit("huber", X, y),
    "lasso path": lambda X, y, *_: penalties.create_lasso_path(X, y),
    "lasso search": lambda X, y, *_: penalties.create_lasso_search(X, y),
    "ridge search": lambda X, y, *_: penalties.create_ridge_search(X, y),
    "GDClassifier": lambda X, y, *_: losses.create_log_loss_epochs(X, y),
    "partial_fit": lambda X, y, *_: descent.create_partial_fit(X, y, cgd.GDRegressor()),
    "predict": lambda X, y, *_: prediction.create_prediction(
        X, y, cgd.LinearRegression(l2=1), linear_model.Ridge()
    ),
    "network": lambda X, y, _, batch_size: mlp.create_mlp_epochs(
        X, y, (64,), "relu", batch_size, 1e-3, "sgd"
    ),
    "network, Adam": lambda X, y, _, batch_size: mlp.create_mlp_epochs(
        X, y, (64,), "relu", batch_size, 1e-3, "adam"
    ),
    "network predict": lambda X, y, *_: prediction.create_mlp_prediction(
        X, y, (64,), use_frameworks=False
    ),
}
FRAME_OPERATIONS = {
    "LinearRegression": frames.create_fixed_effects,
    "predict": frames.create_frame_prediction,
}
BATCHED_OPERATIONS = {"minibatch_gd", "network", "network, Adam"}
PATH_OPERATIONS = {"lasso path", "lasso search", "ridge search"}
EXACT_OPERATIONS = {"LogisticRegression", "PoissonRegression", "HuberRegression", *PATH_OPERATIONS}
SINGLE_OUTPUT_OPERATIONS = {"sgd", "GDRegressor", "GDClassifier", "partial_fit", *EXACT_OPERATIONS}
WEIGHTED_OPERATIONS = {
    "error",
    "gradient",
    "sgd",
    "minibatch_gd",
    "batch_gd",
    "LinearRegression",
    "GDRegressor",
}


@dataclass(frozen=True, kw_only=True)
class WorkloadSpec:
    operation: str
    row_count: int
    column_count: int
    dtype: str
    storage_format: str
    is_weighted: bool
    output_count: int
    batch_size: int

    def __str__(self):
        shape = f"{self.row_count} × {self.column_count}"
        fields = [self.operation, shape, self.dtype, self.storage_format]
        fields += ["weighted"] * self.is_weighted
        fields += [f"{self.output_count} outputs"] * (self.output_count > 1)
        fields += [f"batch {self.batch_size}"] * (self.operation in BATCHED_OPERATIONS)
        return ", ".join(fields)

    def create_workload(self):
        rng, shape = np.random.default_rng(0), (self.row_count, self.column_count)
        if self.storage_format == "categories":
            level_counts = [3, 2 + int(self.row_count**0.5), 2 + self.row_count // 200]
            return FRAME_OPERATIONS[self.operation](*frames.make_panel(*shape, level_counts))
        if self.storage_format == "sparse":
            X = synthetic.make_sparse(*shape, min(30, 1 + self.column_count // 20))[0]
        else:
            X = rng.standard_normal(shape)
        y = X @ rng.standard_normal((self.column_count, self.output_count))
        y = (y * (self.row_count / X.size) ** 0.5 + rng.standard_normal(y.shape)).astype(self.dtype)
        y = y if self.output_count > 1 else y[:, 0].copy()
        X = synthetic.convert_storage(X.astype(self.dtype), self.storage_format)
        weight = rng.uniform(0.5, 1.5, len(y)).astype(self.dtype) if self.is_weighted else None
        return OPERATIONS[self.operation](X, y, weight, self.batch_size)


def sample_spec(rng, max_stored_count):
    def sample_log_uniform(low, high):
        return int(low * (high / low) ** rng.random())

    operation = str(rng.choice(list(OPERATIONS)))
    storage_format = str(rng.choice(["C", "C", "F", "frame", "sparse"]))
    if operation in FRAME_OPERATIONS and rng.random() < 0.3:
        shape = {
            "row_count": sample_log_uniform(200, 500_000),
            "column_count": sample_log_uniform(1, 40),
        }
        options = {"dtype": "float64", "is_weighted": False, "output_count": 1, "batch_size": 0}
        return WorkloadSpec(operation=operation, storage_format="categories", **shape, **options)
    max_column_count = {"PolynomialRegression": 30, "LinearRegression": 1500}.get(operation, 3000)
    max_column_count = 100 if operation in EXACT_OPERATIONS else max_column_count
    max_column_count = 2000 if operation in PATH_OPERATIONS else max_column_count
    column_count = row_nnz = sample_log_uniform(1, max_column_count)
    if storage_format == "sparse":
        if "Regression" not in operation and operation not in PATH_OPERATIONS:
            max_column_count = 5000 if "network" in operation else 10**6
        column_count = sample_log_uniform(20, max_column_count)
        row_nnz = min(column_count, 30)
    batch_size = sample_log_uniform(8, 2000)
    max_row_count = min(max_stored_count // row_nnz, 3_000_000)
    if operation in BATCHED_OPERATIONS:
        max_row_count = min(max_row_count, 1000 * batch_size)
    if operation == "sgd":
        max_row_count = min(max_row_count, 300_000)
    if (
        operation in {"PolynomialRegression", "GDRegressor", *EXACT_OPERATIONS}
        or "network" in operation
    ):
        max_row_count = min(max_row_count, 200_000)
    row_count = sample_log_uniform(200, max(200, max_row_count))
    has_one_output = operation in SINGLE_OUTPUT_OPERATIONS
    return WorkloadSpec(
        operation=operation,
        row_count=row_count,
        column_count=column_count,
        dtype=str(rng.choice(["float32", "float64"])),
        storage_format=storage_format,
        is_weighted=operation in WEIGHTED_OPERATIONS and rng.random() < 0.3,
        output_count=1 if has_one_output else int(rng.choice([1, 1, 1, 3, 10])),
        batch_size=min(batch_size, row_count // 2),
    )


def get_target_ratio(measurement):
    return 1 if measurement.limit_fraction >= TARGET_LIMIT_FRACTION else TARGET_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=100)
    parser.add_argument("pattern", nargs="?", default="", help="regular expression for names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--max-stored-count", type=int, default=MAX_STORED_COUNT, help="limit on the elements of X"
    )
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    specs = [sample_spec(rng, arguments.max_stored_count) for _ in range(arguments.count)]
    specs = [spec for spec in specs if re.search(arguments.pattern, str(spec))]
    if not specs:
        parser.error(f"none of the {arguments.count} workloads matches {arguments.pattern!r}")
    warnings.simplefilter("ignore")
    harness.print_machine_description()
    results = []
    for spec in specs:
        measurement = harness.time_workload(spec.create_workload(), arguments.rounds)
        row = harness.format_measurement(str(spec), measurement, get_target_ratio(measurement))
        results.append((measurement, row))
        print(row, file=sys.stderr)
    measurements, rows = zip(*sorted(results, key=lambda result: result[0].ratio), strict=True)
    print(harness.format_header(), *rows, sep="\n")
    failure_count = sum(not m.is_correct for m in measurements)
    print(
        f"\nOf {len(rows)} workloads, {sum(m.ratio >= get_target_ratio(m) for m in measurements)} "
        f"meet the target, {sum(m.ratio < 1 for m in measurements)} are slower than a peer and "
        f"{failure_count} fail their check. "
        f"The median ratio is {np.median([m.ratio for m in measurements]):.1f}×."
    )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
