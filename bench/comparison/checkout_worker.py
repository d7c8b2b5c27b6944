"""Subprocess of `comparison.checkouts`: times public calls of the cgd that is on PYTHONPATH.

It first prints cgd's path and the call names. Then it answers each name on stdin with one timing
sample and the digest of the call's first result. Every output line is JSON.
"""

import functools
import hashlib
import json
import sys
import warnings
from functools import partial

from comparison import harness  # sets environment variables, so it must precede NumPy

# isort: split
import numpy as np

import cgd
from comparison import synthetic

PAUSE_SECONDS = 0.03  # time for the other worker's OpenMP threads to stop spinning
RESULT_ATTRIBUTES = "coef", "intercept", "coef_", "intercept_", "coefs_", "intercepts_"
EPOCH_PARAMETERS = {"learning_rate": 1e-3, "epochs": 2}
MLP_PARAMETERS = {"max_iter": 2, "tol": None, "random_state": 0}


def make_data(row_count, column_count, dtype, storage_format):
    if storage_format == "CSR":
        X, y = synthetic.make_sparse(row_count, column_count, min(20, column_count // 10))
    else:
        X, y = synthetic.make_gaussian(row_count, column_count)
    return synthetic.convert_storage(X.astype(dtype), storage_format), y.astype(dtype)


def bind_function(function_name, **parameters):
    return lambda X, y: partial(getattr(cgd, function_name), X, y, **parameters)


def bind_error_function(function_name):
    return lambda X, y: partial(getattr(cgd, function_name), X, y, np.ones(X.shape[1], y.dtype))


def bind_method(class_name, method_name, **parameters):
    """Methods other than `fit` are called on a model that is fitted to the first 2,000 rows."""

    def create_call(X, y):
        model = getattr(cgd, class_name)(**parameters)
        y = np.digitize(y, [-1, 1]) if class_name == "MLPClassifier" else y
        if method_name != "fit":
            model.fit(X[:2000], y[:2000])
        arguments = (X, y) if method_name.endswith("fit") else (X,)
        return partial(getattr(model, method_name), *arguments)

    return create_call


def bind_minimize(X, y):
    return partial(cgd.minimize, lambda v: v - X[0], y[: X.shape[1]], learning_rate=0.1, steps=100)


# Operation: a function from X and y to the timed call.
OPERATIONS = {
    **{
        name: bind_error_function(name)
        for name in ("sum_squared_error", "quadratic_cost", "gradient")
    },
    "least_squares": bind_function("least_squares"),
    "sgd": bind_function("sgd", random_state=0, **EPOCH_PARAMETERS),
    "minibatch_gd": bind_function(
        "minibatch_gd", batch_size=32, random_state=0, **EPOCH_PARAMETERS
    ),
    "batch_gd": bind_function("batch_gd", **EPOCH_PARAMETERS),
    "minimize": bind_minimize,
    **{
        f"{class_name}.{method_name}": bind_method(class_name, method_name, **parameters)
        for class_name, parameters in {
            "LinearRegression": {},
            "PolynomialRegression": {"degree": 2},
            "GDRegressor": {"random_state": 0, "l2": 1e-3},
            "MLPRegressor": {"hidden_layer_sizes": (50, 50), **MLP_PARAMETERS},
            "MLPClassifier": {"hidden_layer_sizes": (30,), **MLP_PARAMETERS},
        }.items()
        for method_name in ("fit", "partial_fit", "predict", "predict_proba")
    },
}
# Operation, row count, column count, dtype and storage format.
CALL_SPECS = [
    ("sum_squared_error", 100, 10, "float64", "C"),
    ("quadratic_cost", 200_000, 50, "float32", "F"),
    ("gradient", 1000, 10, "float64", "C"),
    ("gradient", 1_000_000, 10, "float64", "C"),
    ("gradient", 100_000, 50_000, "float64", "CSR"),
    ("least_squares", 100, 10, "float64", "C"),
    ("least_squares", 10_000, 400, "float32", "C"),
    ("sgd", 200, 5, "float64", "C"),
    ("sgd", 500_000, 10, "float64", "C"),
    ("sgd", 50_000, 200_000, "float32", "CSR"),
    ("minibatch_gd", 100_000, 100, "float32", "C"),
    ("batch_gd", 10_000, 1000, "float64", "C"),
    ("minimize", 10, 2, "float64", "C"),
    ("LinearRegression.fit", 1000, 10, "float64", "C"),
    ("LinearRegression.fit", 100_000, 100, "float64", "C"),
    ("LinearRegression.fit", 200_000, 20, "float64", "frame"),
    ("LinearRegression.fit", 20_000, 500, "float64", "CSR"),
    ("LinearRegression.partial_fit", 16, 10, "float64", "C"),
    ("LinearRegression.predict", 20, 10, "float64", "frame"),
    ("LinearRegression.predict", 200_000, 50, "float32", "C"),
    ("PolynomialRegression.fit", 100_000, 8, "float64", "C"),
    ("PolynomialRegression.fit", 10_000, 20, "float64", "CSR"),
    ("PolynomialRegression.predict", 100_000, 8, "float32", "C"),
    ("GDRegressor.fit", 500, 10, "float64", "C"),
    ("GDRegressor.fit", 100_000, 100, "float32", "C"),
    ("GDRegressor.fit", 20_000, 10_000, "float64", "CSR"),
    ("GDRegressor.partial_fit", 16, 10, "float64", "C"),
    ("MLPRegressor.fit", 20_000, 9, "float32", "C"),
    ("MLPRegressor.partial_fit", 32, 9, "float64", "C"),
    ("MLPRegressor.predict", 50_000, 9, "float64", "C"),
    ("MLPClassifier.fit", 5000, 784, "float32", "C"),
    ("MLPClassifier.fit", 5000, 2000, "float64", "CSR"),
    ("MLPClassifier.predict_proba", 100, 20, "float32", "C"),
]
CALLS = {"{}, {} × {}, {}, {}".format(*spec): spec for spec in CALL_SPECS}


def iterate_arrays(result):
    """Yield each array in a call's result: an array, a sequence, a Fit or an estimator."""
    if isinstance(result, (list, tuple)):
        for element in result:
            yield from iterate_arrays(element)
    elif names := [name for name in RESULT_ATTRIBUTES if hasattr(result, name)]:
        yield from iterate_arrays([getattr(result, name) for name in names])
    else:
        yield np.asarray(result)


@functools.lru_cache(maxsize=1)
def prepare_call(name):
    """Return the timed function, and a digest of its first result's dtypes, shapes and bytes."""
    operation, *data_spec = CALLS[name]
    function, digest = OPERATIONS[operation](*make_data(*data_spec)), hashlib.sha256()
    for array in iterate_arrays(function()):
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return function, digest.hexdigest()


def main():
    warnings.simplefilter("ignore")
    print(json.dumps({"path": cgd.__file__, "names": list(CALLS)}), flush=True)
    for line in sys.stdin:
        try:
            function, digest = prepare_call(json.loads(line))
            response = {"seconds": harness.time_call(function, PAUSE_SECONDS)[0], "digest": digest}
        except Exception as error:  # reported in the call's row; the other calls still run
            response = {"error": repr(error)}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
