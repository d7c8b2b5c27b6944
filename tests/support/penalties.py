"""Oracles for L1 penalties that share no code with cgd."""

import numpy as np
from scipy import sparse, special
from sklearn.linear_model import lars_path


def solve_lasso(X, y, l1, weights=None):
    """Return (coef, intercept) by the exact homotopy."""
    weights = np.ones(len(y)) if weights is None else weights / weights.mean()
    means, y_mean = np.average(X, 0, weights), np.average(y, 0, weights)
    # lars_path compares its penalties with an absolute tolerance, so the problem is scaled up.
    A, targets = (X - means) * np.sqrt(weights)[:, None], 1e8 * (y - y_mean) * np.sqrt(weights)
    options = {"method": "lasso", "alpha_min": l1 * 1e8, "max_iter": 10_000, "return_path": False}
    coef = lars_path(A, targets, **options)[2] / 1e8
    return coef, y_mean - means @ coef


def compute_negative_gradients(name, model, X, y):
    """Return the negative derivative of each row's loss, shape (row_count, output_count)."""
    raw_prediction = (X @ np.atleast_2d(model.coef_).T + model.intercept_).reshape(len(y), -1)
    if name == "multinomial":
        return np.eye(raw_prediction.shape[1])[y] - special.softmax(raw_prediction, axis=1)
    y = y.reshape(len(y), -1)
    if name == "huber":
        return 2 * np.clip((y - raw_prediction) / model.scale_, -model.epsilon, model.epsilon)
    if name in ("squared", "logistic"):
        return y - (raw_prediction if name == "squared" else special.expit(raw_prediction))
    power = {"poisson": 1, "tweedie": 1.5, "gamma": 2}[name]
    return (y - np.exp(raw_prediction)) * np.exp((1 - power) * raw_prediction)


def assert_optimal(name, model, X, y, weights=None, tolerance=1e-4):
    """Check the optimality conditions, relative to `l1` or to the gradient of a constant."""
    X = X.toarray() if sparse.issparse(X) else np.asarray(X, float)
    weights = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    deviations = np.sqrt(weights @ (X - weights @ X) ** 2)
    scales = deviations if model.standardize is True else np.ones(X.shape[1])
    negative_gradients = compute_negative_gradients(name, model, X, y)
    coef, mean_magnitude = np.atleast_2d(model.coef_), np.abs(negative_gradients).mean()
    gradient = negative_gradients.T * weights @ (X - weights @ X * model.fit_intercept)
    gradient -= model.l2 * scales**2 * coef
    thresholds = model.l1 * scales
    max_violation = tolerance * (thresholds if model.l1 else deviations * mean_magnitude)
    violations_at_zero = (gradient if model.positive else np.abs(gradient)) - thresholds
    violations = np.where(
        coef == 0, violations_at_zero, np.abs(gradient - thresholds * np.sign(coef))
    )
    assert (violations <= max_violation).all(), np.max(violations / max_violation)
    assert not (model.positive and (coef < 0).any())
    if model.fit_intercept:
        assert np.abs(weights @ negative_gradients).max() <= tolerance * mean_magnitude
