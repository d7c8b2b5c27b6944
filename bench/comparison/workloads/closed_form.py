"""Workloads for linear and polynomial least squares in closed form."""

import dataclasses
import functools

import numpy as np
from scipy import linalg, sparse
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import cgd
from comparison import peers
from comparison.harness import Workload
from comparison.workloads.metrics import count_bytes, create_mse_loss, create_ridge_loss, to_matrix


def create_closed_form(X, y, sample_weight=None, center=True):
    """`LinearRegression.fit`. With `center=False`, the normal equations fit no intercept."""
    baselines = {"scikit-learn": lambda: linear_model.LinearRegression().fit(X, y, sample_weight)}
    if not sparse.issparse(X):
        if len(y) > X.shape[1]:
            baselines["normal equations"] = (
                functools.partial(peers.solve_centered_normal_equations, X, y, sample_weight)
                if center
                else functools.partial(peers.solve_normal_equations, X, y)
            )
        if sample_weight is None and (intelex := peers.import_optional("sklearnex.linear_model")):
            baselines["intelex"] = lambda: intelex.LinearRegression().fit(X, y)
    return Workload(
        run=functools.partial(cgd.LinearRegression().fit, X, y, sample_weight),
        baselines=baselines,
        compute_loss=create_mse_loss(X, y, sample_weight),
        loss_tolerance=1e-5,
        byte_count=count_bytes(X) + y.nbytes,
        flop_count=to_matrix(X).size ** 2 / len(y),
    )


def create_small_fit(X, y):
    """`LinearRegression.fit` against scikit-learn's estimator only."""
    workload = create_closed_form(X, y)
    baselines = {"scikit-learn": workload.baselines.pop("scikit-learn")}
    return dataclasses.replace(workload, baselines=baselines, references=workload.baselines)


def create_least_squares(X, y):
    """`least_squares` against the centered normal equations in NumPy."""
    return Workload(
        run=functools.partial(cgd.least_squares, X, y),
        baselines={"NumPy": functools.partial(peers.solve_centered_normal_equations, X, y)},
        compute_loss=create_mse_loss(X, y),
    )


def create_rank_revealing_fit(X, y):
    """`LinearRegression.fit` against the LAPACK drivers that accept ill-conditioned X."""
    A = np.column_stack([X, np.ones(len(X))])

    def run_lapack(driver):
        solution = linalg.lstsq(A, y, lapack_driver=driver)[0]
        return solution[:-1], solution[-1]

    return Workload(
        run=lambda: cgd.LinearRegression().fit(X, y),
        baselines={f"SciPy {d}": functools.partial(run_lapack, d) for d in ("gelsd", "gelsy")},
        compute_loss=create_mse_loss(X, y),
    )


def create_polynomial_fit(X, y, degree):
    A, compute_mse = to_matrix(X), create_mse_loss(X, y)
    ridge = make_pipeline(PolynomialFeatures(degree, include_bias=False), linear_model.Ridge(1e-9))
    baselines = {"Ridge": lambda: ridge.fit(X, y)}
    if X.shape[1] == y.ndim == 1:
        baselines["Polynomial.fit"] = lambda: np.polynomial.Polynomial.fit(A[:, 0], y, degree)

    def compute_loss(model):
        return np.mean((model(A[:, 0]) - y) ** 2) if callable(model) else compute_mse(model)

    term_count = PolynomialFeatures(degree).fit(A[:1]).n_output_features_
    return Workload(
        run=lambda: cgd.PolynomialRegression(degree).fit(X, y),
        baselines=baselines,
        compute_loss=compute_loss,
        loss_tolerance=1e-5,
        byte_count=count_bytes(X),
        flop_count=0 if sparse.issparse(X) else len(y) * term_count**2,
    )


def create_exact_ridge(X, y, l2):
    return Workload(
        run=lambda: cgd.LinearRegression(l2=l2).fit(X, y),
        baselines={"Ridge": lambda: linear_model.Ridge(l2 * len(y), tol=1e-10).fit(X, y)},
        compute_loss=create_ridge_loss(X, y, l2),
        loss_tolerance=1e-9,
    )
