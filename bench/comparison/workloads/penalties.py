"""Workloads for regularization paths and cross-validated penalties, at equal accuracy."""

import numpy as np
from scipy import sparse
from sklearn import linear_model

import cgd
from comparison.harness import Workload
from comparison.workloads.losses import PEER_TOLERANCES, TOLERANCE

RIDGE_PENALTIES = np.geomspace(10, 1e-6, 50)


def compute_objectives(X, y, penalties, coef):
    """Return the lasso's objective for each row of `coef`, at its optimal intercept."""
    coef = coef.toarray() if sparse.issparse(coef) else coef
    residuals = np.asarray(y, float)[:, None] - np.asarray(X @ coef.T.astype(float))
    return residuals.var(axis=0) / 2 + penalties * np.abs(coef).sum(axis=1)


def fit_peer_path(X, y, penalties, tol):
    options, means = {"alphas": penalties, "tol": tol, "max_iter": 100_000}, X.mean(axis=0)
    if sparse.issparse(X):
        means = np.ravel(means).astype(X.dtype)
        options |= {"X_offset": means, "X_scale": np.ones_like(means)}
    else:
        X = np.asarray(X - means)
    return linear_model.lasso_path(X, y - y.mean(), **options)[1].T


def choose_peer_tolerance(X, y, path):
    """Return the largest `tol` at which the peer's path is within TOLERANCE of cgd's."""
    limits = compute_objectives(X, y, path.penalties, path.coef) * (1 + TOLERANCE)
    for tol in PEER_TOLERANCES:
        coef = fit_peer_path(X, y, path.penalties, tol)
        if (compute_objectives(X, y, path.penalties, coef) <= limits).all():
            break
    return tol


def create_lasso_path(X, y):
    model = cgd.LinearRegression(standardize=False)
    path = cgd.regularization_path(model, X, y)
    penalties, tol = path.penalties, choose_peer_tolerance(X, y, path)
    return Workload(
        run=lambda: cgd.regularization_path(model, X, y, penalties=penalties).coef,
        baselines={"scikit-learn": lambda: fit_peer_path(X, y, penalties, tol)},
        compute_loss=lambda coef: compute_objectives(X, y, penalties, coef).sum(),
    )


def create_lasso_search(X, y):
    model = cgd.LinearRegression(standardize=False)
    path = cgd.regularization_path(model, X, y)
    options = {"tol": choose_peer_tolerance(X, y, path), "max_iter": 100_000, "n_jobs": -1}
    return Workload(
        run=lambda: cgd.PenaltySearchCV(model, penalties=path.penalties).fit(X, y),
        baselines={
            "scikit-learn": lambda: linear_model.LassoCV(alphas=path.penalties, **options).fit(X, y)
        },
        compute_loss=lambda search: np.mean((y - search.predict(X)) ** 2),
        loss_tolerance=0.05,
    )


def create_ridge_search(X, y):
    """The peer uses leave-one-out cross-validation, which is its fastest method."""
    model = cgd.LinearRegression(standardize=False)
    search = cgd.PenaltySearchCV(model, l1_ratio=0, penalties=RIDGE_PENALTIES)
    peer = linear_model.RidgeCV(RIDGE_PENALTIES * len(y))
    return Workload(
        run=lambda: search.fit(X, y),
        baselines={"scikit-learn": lambda: peer.fit(X, y)},
        compute_loss=lambda fitted: np.mean((y - fitted.predict(X)) ** 2),
        loss_tolerance=0.5,  # the two kinds of folds choose different penalties
    )
