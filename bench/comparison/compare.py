"""Time cgd against its peers, and print each ratio and the fraction of the machine's limit.

The exit status is 1 if a result fails its check.
"""

import argparse
import re
import sys
import warnings
from functools import partial

from comparison import harness  # sets environment variables, so it must precede NumPy

# isort: split
import cgd
from comparison import datasets, synthetic
from comparison.workloads import (
    closed_form,
    contention,
    descent,
    frames,
    losses,
    mlp,
    penalties,
    prediction,
)

# Name: the workload constructor, and the target ratio at each of synthetic.SHAPES.
DENSE_WORKLOADS = {
    "SGD epoch": (partial(descent.create_epochs, batch_size=1), [None] * 3),
    "Epoch, batch 32": (partial(descent.create_epochs, batch_size=32), [None] * 3),
    "Epoch, batch 1024": (partial(descent.create_epochs, batch_size=1024), [3, 3, 3]),
    "Batch epoch": (partial(descent.create_epochs, batch_size=None), [5, 1.8, 1.8]),
    "Read floor, SGD epoch": (
        partial(descent.create_epochs_against_reads, batch_size=1),
        [1 / 1.4] * 3,
    ),
    "Read floor, batch 32": (
        partial(descent.create_epochs_against_reads, batch_size=32),
        [1 / 1.4] * 3,
    ),
    "Gradient": (partial(descent.create_error_pass, is_gradient=True), [5, 1.8, 1.8]),
    "Sum squared error": (descent.create_error_pass, [2, 1, 1]),
    "Closed form": (partial(closed_form.create_closed_form, center=False), [6, 2, 1]),
}
# Hidden layer sizes, activation, batch size and target ratio.
IMAGE_MLPS = [((30,), "sigmoid", 10, 7), ((100,), "relu", 32, 2.5), ((256, 128), "relu", 128, 1.5)]


def build_registry(row_fraction):
    """Return {name: (target ratio, workload constructor)}. No data is loaded yet."""
    registry = {}

    def register(name, target_ratio, create_workload, load_data, *arguments):
        registry[name] = target_ratio, lambda: create_workload(*load_data(), *arguments)

    def scale_rows(row_count):
        return max(min(row_count, 2000), int(row_fraction * row_count))

    def bind_shape(make_data, row_count, *arguments):
        return partial(make_data, scale_rows(row_count), *arguments)

    def limit_rows(load_data):
        return lambda: [array[: scale_rows(array.shape[0])] for array in load_data()]

    bind_gaussian = partial(bind_shape, synthetic.make_gaussian)
    bind_sparse = partial(bind_shape, synthetic.make_sparse)

    for index, (shape_name, shape) in enumerate(synthetic.SHAPES.items()):
        for name, (create, target_ratios) in DENSE_WORKLOADS.items():
            register(f"{name}, {shape_name}", target_ratios[index], create, bind_gaussian(*shape))
        load = bind_shape(synthetic.make_ill_conditioned, *shape)
        register(f"Ill-conditioned, {shape_name}", 2, closed_form.create_rank_revealing_fit, load)

    create = closed_form.create_polynomial_fit
    bind_sinusoidal = partial(bind_shape, synthetic.make_sinusoidal)
    register("Polynomial, degree 8, 2M × 1", 15, create, bind_sinusoidal(2_000_000, 1), 8)
    register("Polynomial, degree 3, 200k × 10", 4, create, bind_sinusoidal(200_000, 10), 3)
    register("Sparse polynomial, degree 2, 50k × 30", 2, create, bind_sparse(50_000, 30, 2), 2)

    for name in "california", "diamonds", "flights":
        load = limit_rows(datasets.REAL[name])
        register(f"Closed form, {name}", 2, closed_form.create_rank_revealing_fit, load)
    for name, load in (datasets.REAL | datasets.EVALUATION).items():
        target_ratio = 10 if name.startswith(("diamonds", "flights", "MNIST")) else None
        create = descent.create_default_descent
        register(f"GDRegressor, {name}", target_ratio, create, limit_rows(load))
    create = descent.create_descent_against_closed_form
    register("GDRegressor, 40k × 750", 2, create, bind_gaussian(40_000, 750))
    create = descent.create_iterative_ridge
    register("GDRegressor, spam, l2=0.01", 2, create, limit_rows(datasets.load_spam), 0.01)

    create = frames.create_fixed_effects
    register("Frame, flights", 6, create, limit_rows(frames.load_flights))
    load = limit_rows(partial(frames.load_flights, "tailnum"))
    register("Frame, flights with 4,000 aircraft", 10, create, load)
    load = bind_shape(frames.make_panel, 5_000_000, 5, [scale_rows(5_000_000) // 50, 1000])
    register("Frame, clustered, 5M rows", 5, create, load, "c0")

    for name, loss, shape, target_ratio in [
        ("Logistic, 1M × 20", "logistic", (1_000_000, 20), 8),
        ("Logistic, 200k × 200", "logistic", (200_000, 200), 5),
        ("Logistic, 1000 × 10", "logistic", (1000, 10), 5),
        ("Poisson, 1M × 20", "poisson", (1_000_000, 20), 6),
        ("Huber, 200k × 20", "huber", (200_000, 20), 8),
    ]:
        register(name, target_ratio, partial(losses.create_exact_fit, loss), bind_gaussian(*shape))
    for name, create, shape, target_ratio in [
        ("Lasso path, 200k × 200", penalties.create_lasso_path, (200_000, 200), 2),
        ("Lasso path, 500 × 20k", penalties.create_lasso_path, (500, 20_000), 5),
        ("Lasso search, 200k × 200", penalties.create_lasso_search, (200_000, 200), 20),
        ("Ridge search, 500k × 100", penalties.create_ridge_search, (500_000, 100), 100),
    ]:
        register(name, target_ratio, create, bind_gaussian(*shape))
    for name, shape in synthetic.SHAPES.items():
        register(f"Log-loss epoch, {name}", 4, losses.create_log_loss_epochs, bind_gaussian(*shape))

    load = bind_sparse(20_000, 3500, 30)
    register("Sparse ridge, 20k × 3500", 1, closed_form.create_exact_ridge, load, 1e-3)
    load = bind_sparse(500_000, 10**6, 40)
    register("Sparse SGD epoch, 500k × 1M", 3, descent.create_epochs, load, 1)
    register(
        "Sparse GDRegressor.partial_fit, 100 × 1M",
        1,
        lambda X, y: descent.create_partial_fit(X, y, cgd.GDRegressor(random_state=0), 100),
        bind_sparse(2000, 10**6, 40),
    )
    register(
        "Sparse network epoch, Adam, 50k × 100k",
        0.5,
        mlp.create_wide_sparse_adam,
        lambda: [bind_sparse(50_000, column_count, 30)() for column_count in (100_000, 1000)],
    )

    create = mlp.create_mlp_epochs
    for source, load_images in ("MNIST", mlp.load_mnist_pixels), ("random", synthetic.make_images):
        for sizes, activation, batch_size, target_ratio in IMAGE_MLPS:
            name = (
                f"Network epoch, 784-{'-'.join(map(str, sizes))}-10, batch {batch_size}, {source}"
            )
            load = bind_shape(load_images, 50_000)
            register(name, target_ratio, create, load, sizes, activation, batch_size, 0.05, "sgd")
    load = bind_shape(synthetic.make_nonlinear, 50_000)
    register(
        "Network epoch, 9-50-50-1, Adam", 2.5, create, load, (50, 50), "relu", 200, 3e-3, "adam"
    )
    register("Network predict, 9-50-50-1", 2, prediction.create_mlp_prediction, load, (50, 50))
    register(
        "Default network, california",
        3,
        mlp.create_california_mlp,
        limit_rows(datasets.load_california),
    )
    load = limit_rows(partial(datasets.load_mnist, "train"))
    register("Default network, MNIST", 3, mlp.create_mnist_mlp, load)

    for row_count in 100, 1000:
        for name, create in {
            "least_squares": closed_form.create_least_squares,
            "gradient": partial(descent.create_error_pass, is_gradient=True),
            "sum_squared_error": descent.create_error_pass,
        }.items():
            register(f"Small {name}, {row_count} × 10", 1, create, bind_gaussian(row_count, 10))
    load = bind_gaussian(1000, 10)
    register("Small fit, 1000 × 10", 10, closed_form.create_small_fit, load)
    register("Small predict, 1 × 10", 5, prediction.create_row_prediction, load, False)
    register("Small predict, 1 × 10 frame", 10, prediction.create_row_prediction, load, True)
    for model in cgd.GDRegressor(random_state=0), cgd.LinearRegression():
        name = f"Small {type(model).__name__}.partial_fit, 16 × 10"
        create = partial(descent.create_partial_fit, expected_loss=1.2)  # the noise variance is 1
        register(name, 8, create, bind_gaussian(1600, 10), model, 16)

    create = contention.create_busy_cores
    for name, create_call in contention.BUSY_CORE_CALLS.items():
        call_count = 200 if name in ("predict", "gradient") else 20
        load = bind_gaussian(5000, 50)
        register(f"Busy cores, {name}, 5000 × 50", 0.5, create, load, create_call, call_count)
    return registry


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for workload names")
    parser.add_argument("--list", action="store_true", help="print the names without timing")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--row-fraction", type=float, default=1, help="shrink large data sets, for a smoke test"
    )
    arguments = parser.parse_args()
    registry = build_registry(arguments.row_fraction)
    names = [name for name in registry if re.search("|".join(arguments.patterns), name)]
    if not names:
        parser.error(f"no workload name matches {arguments.patterns}; see --list")
    if arguments.list:
        print(*names, sep="\n")
        return 0
    warnings.simplefilter("ignore")
    harness.print_machine_description()
    print(harness.format_header())
    failure_count = 0
    for name in names:
        target_ratio, create_workload = registry[name]
        try:
            measurement = harness.time_workload(create_workload(), arguments.rounds)
        except (datasets.NoDataError, harness.MissingPeerError) as error:
            print(harness.format_unmeasured(name, f"skipped: {error}"))
            continue
        failure_count += not measurement.is_correct
        print(harness.format_measurement(name, measurement, target_ratio), flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
