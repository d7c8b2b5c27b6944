"""Workloads for the losses other than squared error, at equal accuracy."""

import numpy as np
from scipy import sparse, special
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cgd
from comparison.harness import Workload

L2 = 1e-4
TOLERANCE = 1e-6
PEER_TOLERANCES = 1e-3, 1e-4, 1e-5, 1e-6, 1e-8


def draw_targets(name, signal):
    rng, signal = np.random.default_rng(0), np.asarray(signal) / np.std(signal)
    if name == "logistic":
        return rng.binomial(1, special.expit(2 * signal - 0.5))
    if name == "poisson":
        return rng.poisson(np.exp(0.5 * signal))
    return 2 * signal + rng.standard_t(2, len(signal))


def create_peers(name, row_count):
    """Return functions from a tolerance to a model."""
    if name == "huber":
        return {
            "scikit-learn": lambda tol: linear_model.HuberRegressor(alpha=0, tol=tol * row_count)
        }
    options = {"alpha": L2 * (row_count if name == "logistic" else 1)}
    model = linear_model.LogisticRegression if name == "logistic" else linear_model.PoissonRegressor
    return {
        f"scikit-learn {solver}": lambda tol, solver=solver: model(
            solver=solver, tol=tol, max_iter=5000, **options
        )
        for solver in ("lbfgs", "newton-cholesky")
    }


def create_exact_fit(name, X, signal):
    """Each peer gets scaled columns, and the largest `tol` that ends within TOLERANCE."""
    y, is_sparse = draw_targets(name, signal), sparse.issparse(X)
    scales = 1.0 if is_sparse else np.std(np.asarray(X), axis=0, dtype=float)
    options = {} if name == "huber" else {"l2": L2, "standardize": not is_sparse}
    estimator = {"logistic": cgd.LogisticRegression, "poisson": cgd.PoissonRegressor}
    estimator = estimator.get(name, cgd.HuberRegressor)

    def compute_objective(model):
        is_pipeline = hasattr(model, "steps")
        linear = model[-1] if is_pipeline else model
        coef = np.ravel(linear.coef_) / (scales if is_pipeline else 1)
        raw_prediction = (
            X @ coef + linear.intercept_ - (model[0].mean_ @ coef if is_pipeline else 0)
        )
        if name == "huber":
            scaled_residuals = (y - raw_prediction) / linear.scale_
            return np.mean(linear.scale_ * (1 + 2 * special.huber(1.35, scaled_residuals)))
        if name == "logistic":
            losses = np.logaddexp(0, raw_prediction) - y * raw_prediction
        else:
            losses = special.kl_div(y, np.exp(raw_prediction))
        return np.mean(losses) + L2 / 2 * np.sum((coef * scales) ** 2)

    minimum, baselines = compute_objective(estimator(**options).fit(X, y)), {}
    for peer_name, create in create_peers(name, len(y)).items():
        if "cholesky" in peer_name and X.shape[1] > 3000:
            continue
        for tol in PEER_TOLERANCES:
            model = create(tol) if is_sparse else make_pipeline(StandardScaler(), create(tol))
            if compute_objective(model.fit(X, y)) <= minimum * (1 + TOLERANCE):
                break
        baselines[peer_name] = lambda model=model: model.fit(X, y)
    return Workload(
        run=lambda: estimator(tol=TOLERANCE, **options).fit(X, y),
        baselines=baselines,
        compute_loss=compute_objective,
    )


def create_log_loss_epochs(X, signal, epoch_count=3):
    y, options = draw_targets("logistic", signal), {"max_iter": epoch_count, "tol": None}
    peer = linear_model.SGDClassifier(
        "log_loss", penalty=None, learning_rate="constant", eta0=1e-3, **options
    )
    return Workload(
        run=lambda: cgd.GDClassifier(learning_rate=1e-3, **options).fit(X, y),
        baselines={"scikit-learn": lambda: peer.fit(X, y)},
        compute_loss=lambda model: np.mean(
            np.logaddexp(0, (1 - 2 * y) * model.decision_function(X))
        ),
        loss_tolerance=0.05,
        iteration_count=epoch_count,
    )
