"""Data for each loss, and minima from NumPy and SciPy alone."""

import numpy as np
import pytest
from scipy import optimize, special

import cgd

ESTIMATORS = {
    "logistic": lambda **options: cgd.LogisticRegression(**{"l2": 0} | options),
    "multinomial": lambda **options: cgd.LogisticRegression(**{"l2": 0} | options),
    "poisson": cgd.PoissonRegressor,
    "gamma": cgd.GammaRegressor,
    "tweedie": cgd.TweedieRegressor,
    "huber": cgd.HuberRegressor,
    "quantile": lambda **options: cgd.QuantileRegressor(**{"quantile": 0.3} | options),
}
LINEAR_ESTIMATORS = {"squared": cgd.LinearRegression} | ESTIMATORS
parametrize_losses = pytest.mark.parametrize("name", ESTIMATORS)


def draw_targets(name, signal, rng):
    match name:
        case "logistic":
            return rng.binomial(1, special.expit(signal))
        case "multinomial":
            return np.argmax(signal[:, None] * [0, 1, -0.5] + rng.gumbel(size=(len(signal), 3)), 1)
        case "poisson":
            return rng.poisson(np.exp(0.5 * signal + 0.5)).astype(float)
        case "gamma":
            return rng.gamma(2, np.exp(0.5 * signal))
        case "tweedie":
            return rng.poisson(np.exp(0.3 * signal)) * rng.gamma(2, 1, len(signal))
    return signal + rng.standard_t(2, len(signal))


def make_loss_dataset(name, row_count=400, column_count=4, seed=0):
    """Return correlated columns in units from 1e-3 to 1e4, and targets."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(row_count, column_count)) + 0.7 * rng.normal(size=(row_count, 1))
    signal = Z @ rng.normal(size=column_count)
    X = (Z + rng.uniform(-5, 5, column_count)) * 10.0 ** rng.integers(-3, 5, column_count)
    return X, draw_targets(name, signal / signal.std(), rng)


def predict_means(model, X, **options):
    return getattr(model, "predict_proba", model.predict)(X, **options)


def compute_objective(name, model, X, y, weights=None, l2=0.0):
    raw_prediction = X @ np.atleast_2d(model.coef_).T + model.intercept_
    z, residuals = raw_prediction[:, 0], y - raw_prediction[:, 0]
    match name:
        case "logistic":
            losses = np.logaddexp(0, np.where(y, -z, z))
        case "multinomial":
            losses = -special.log_softmax(raw_prediction, 1)[np.arange(len(y)), y]
        case "poisson":
            losses = special.kl_div(y, np.exp(z))
        case "gamma":
            losses = y * np.exp(-z) - 1 + z - np.log(y)
        case "tweedie":
            losses = 2 * (np.exp(z / 4) - np.sqrt(y) * np.exp(-z / 4) * (y > 0)) ** 2
        case "huber":
            losses = model.scale_ * (1 + 2 * special.huber(model.epsilon, residuals / model.scale_))
        case "quantile":
            losses = residuals * (model.quantile - (residuals < 0))
    return np.average(losses, weights=weights) + l2 / 2 * np.sum(model.coef_**2)


def solve_quantile(X, y, quantile, weights=1.0):
    """Return the minimum mean pinball loss and its predictions, from the dual linear program."""
    deviation, weights = X.std(axis=0), np.broadcast_to(weights, len(y))
    design = np.column_stack(
        [np.ones(len(X)), (X - X.mean(axis=0)) / np.where(deviation, deviation, 1)]
    )
    bounds = weights[:, None] * [quantile - 1, quantile]
    result = optimize.linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=bounds)
    return -result.fun / weights.sum(), -design @ result.eqlin.marginals
