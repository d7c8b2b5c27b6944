"""Every public function and estimator method that reads X, y and sample_weight."""

import numpy as np
import pandas as pd
import pytest

import cgd
from support.arrays import flatten_parameters
from support.specs import SHORT_FIT_PARAMETERS

DESCENT_OPTIONS = {"learning_rate": 1e-3, "epochs": 2}
ESTIMATOR_FACTORIES = {
    "linear": cgd.LinearRegression,
    "polynomial": cgd.PolynomialRegression,
    "gd_default": lambda: cgd.GDRegressor(random_state=0),
    "gd_minibatch": lambda: cgd.GDRegressor(batch_size=4, **SHORT_FIT_PARAMETERS),
    "gd_numeric_rate": lambda: cgd.GDRegressor(
        learning_rate=1e-3, sampling="draw", **SHORT_FIT_PARAMETERS
    ),
    "network": lambda: cgd.MLPRegressor(
        5, activation="tanh", standardize=False, **SHORT_FIT_PARAMETERS
    ),
}
FUNCTIONS = {
    "error": lambda X, y, sample_weight: cgd.sum_squared_error(
        X, y, np.ones(3), sample_weight=sample_weight
    ),
    "gradient": lambda X, y, sample_weight: cgd.gradient(
        X, y, np.zeros(3), sample_weight=sample_weight
    )[0],
    "least_squares": lambda X, y, sample_weight: flatten_parameters(
        cgd.least_squares(X, y, sample_weight=sample_weight)
    ),
    "batch_gd": lambda X, y, sample_weight: flatten_parameters(
        cgd.batch_gd(X, y, sample_weight=sample_weight, **DESCENT_OPTIONS)
    ),
    "sgd": lambda X, y, sample_weight: flatten_parameters(
        cgd.sgd(X, y, sample_weight=sample_weight, random_state=0, **DESCENT_OPTIONS)
    ),
}
ENTRY_POINTS = FUNCTIONS | {
    f"{name}.{method}": lambda X, y, sample_weight, factory=create_estimator, method_name=method: (
        getattr(factory(), method_name)(X, y, sample_weight).predict(X)
    )
    for name, create_estimator in ESTIMATOR_FACTORIES.items()
    for method in ("fit", "partial_fit")
}
parametrize_entry_points = pytest.mark.parametrize(
    "entry_point", ENTRY_POINTS.values(), ids=ENTRY_POINTS
)
parametrize_estimators = pytest.mark.parametrize(
    "create_estimator", ESTIMATOR_FACTORIES.values(), ids=ESTIMATOR_FACTORIES
)
FEATURE_NAMES = ["age", "rooms", "price"]


def make_dataset():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 5, (60, 3)).astype(float)
    return X, X @ [1, 2, 3] + rng.integers(0, 4, 60), rng.integers(1, 4, 60).astype(float)


def to_pandas(array):
    return pd.DataFrame(array, columns=FEATURE_NAMES) if array.ndim == 2 else pd.Series(array)
