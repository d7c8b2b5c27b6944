"""Workloads for `predict` on fitted linear models and MLPs."""

import numpy as np
import pandas as pd
from sklearn import linear_model, neural_network

import cgd
from comparison import peers
from comparison.harness import Workload
from comparison.workloads.metrics import compute_relative_error, count_bytes, to_matrix


def create_prediction(X, y, model, baseline, row_count=None):
    """`predict` on the first `row_count` rows, checked against the fitted coefficients."""
    for estimator in model, baseline:
        estimator.fit(X[:2000], y[:2000])
    X = X[:row_count] if row_count else X
    if hasattr(model, "coefs_"):
        layers = list(zip(model.coefs_, model.intercepts_, strict=True))
    else:
        layers = [(model.coef_.T, model.intercept_)]
    expected = peers.run_forward_pass(layers, to_matrix(X), lambda z: np.maximum(z, 0)).ravel()
    return Workload(
        run=lambda: model.predict(X),
        baselines={"scikit-learn": lambda: baseline.predict(X)},
        compute_loss=lambda actual: compute_relative_error(np.ravel(actual), expected),
        expected_loss=1e-4 if y.itemsize == 4 else 1e-9,
        byte_count=count_bytes(X),
    )


def create_row_prediction(X, y, is_frame):
    X = pd.DataFrame(X).add_prefix("x") if is_frame else X
    models = cgd.LinearRegression(), linear_model.LinearRegression()
    return create_prediction(X, y, *models, row_count=1)


def create_mlp_prediction(X, y, hidden_layer_sizes, use_frameworks=True):
    """`MLPRegressor.predict`. JAX and PyTorch require a float32 array and one output."""
    parameters = {"hidden_layer_sizes": hidden_layer_sizes, "max_iter": 1}
    workload = create_prediction(
        X, y, cgd.MLPRegressor(tol=None, **parameters), neural_network.MLPRegressor(**parameters)
    )
    layer_sizes = X.shape[1], *hidden_layer_sizes, y.size // len(y)
    if use_frameworks and peers.import_optional("jax"):
        workload.baselines["JAX"] = peers.create_jax_prediction(X, layer_sizes)
    if use_frameworks and peers.import_optional("torch"):
        workload.baselines["PyTorch"] = peers.create_torch_prediction(X, layer_sizes)
    workload.flop_count = 2 * (
        to_matrix(X).size * layer_sizes[1] + len(y) * np.dot(layer_sizes[1:-1], layer_sizes[2:])
    )
    workload.is_float32 = y.itemsize == 4
    return workload
