"""The losses that check a workload's result, and the size of its input."""

import numpy as np
from scipy import sparse


def to_matrix(X):
    return X if sparse.issparse(X) else np.asarray(X)


def count_bytes(X):
    return X.data.nbytes + X.indices.nbytes if sparse.issparse(X) else to_matrix(X).nbytes


def create_mse_loss(X, y, sample_weight=None):
    """Return the mean squared error as a function of a model, or of (coefficients, intercept)."""

    def compute_loss(model):
        if hasattr(model, "predict"):
            prediction = model.predict(X)
        else:
            prediction = to_matrix(X) @ np.asarray(model[0]) + np.asarray(model[1])
        squared_errors = (np.asarray(prediction, np.float64) - y) ** 2
        return np.average(squared_errors, axis=0, weights=sample_weight).sum()

    return compute_loss


def create_ridge_loss(X, y, l2):
    return lambda model: create_mse_loss(X, y)(model) + l2 * model.coef_ @ model.coef_


def compute_relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()
