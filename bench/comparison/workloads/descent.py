"""Workloads for the squared error, its gradient and gradient descent."""

import dataclasses
import functools

import numpy as np
from scipy import sparse
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import cgd
from comparison import peers
from comparison.harness import Workload
from comparison.workloads.metrics import (
    compute_relative_error,
    count_bytes,
    create_mse_loss,
    create_ridge_loss,
    to_matrix,
)

LINEAR_EPOCH_COUNT = 3


def create_error_pass(X, y, sample_weight=None, is_gradient=False):
    """`sum_squared_error`, or `gradient`, against the NumPy expression."""
    coef = np.full((*y.shape[1:], X.shape[1]), 0.1, y.dtype)

    def run_numpy():
        A = to_matrix(X)
        r = y - A @ coef.T - 0.5
        weighted = r if sample_weight is None else (r.T * sample_weight).T
        if is_gradient:
            return -weighted.T @ A, -weighted.sum(axis=0)
        return np.vdot(weighted, r) / 2

    def flatten_result(result):
        return np.append(*result) if is_gradient else result

    function = cgd.gradient if is_gradient else cgd.sum_squared_error
    expected = flatten_result(run_numpy())
    return Workload(
        run=functools.partial(function, X, y, coef, 0.5, sample_weight=sample_weight),
        baselines={"NumPy": run_numpy},
        compute_loss=lambda result: compute_relative_error(flatten_result(result), expected),
        expected_loss=1e-3 if y.itemsize == 4 else 1e-9,
        byte_count=count_bytes(X) + y.nbytes,
        flop_count=(4 if is_gradient else 2) * to_matrix(X).size * len(np.atleast_2d(coef)),
        is_float32=y.itemsize == 4,
    )


def create_epochs(X, y, batch_size, sample_weight=None, use_jax=True):
    """`minibatch_gd` at a constant learning rate. `batch_size=None` is the full batch."""
    row_count, A = len(y), to_matrix(X)
    batch_size = batch_size or row_count
    learning_rate = min(0.3, 0.02 * batch_size * row_count / A.size)
    arguments, baselines = (A, y, learning_rate, batch_size, LINEAR_EPOCH_COUNT), {}
    if batch_size == 1 and y.ndim == 1:
        model = linear_model.SGDRegressor(
            penalty=None,
            learning_rate="constant",
            eta0=learning_rate,
            max_iter=LINEAR_EPOCH_COUNT,
            tol=None,
        )
        baselines["scikit-learn"] = lambda: model.fit(X, y, sample_weight=sample_weight)
    else:
        baselines["NumPy"] = peers.create_numpy_descent(*arguments)
    if (
        use_jax
        and batch_size < row_count
        and not sparse.issparse(X)
        and peers.import_optional("jax")
    ):
        baselines["JAX"] = peers.create_jax_descent(*arguments)
    return Workload(
        run=functools.partial(
            cgd.minibatch_gd,
            X,
            y,
            batch_size=batch_size,
            learning_rate=learning_rate,
            epochs=LINEAR_EPOCH_COUNT,
            sample_weight=sample_weight,
        ),
        baselines=baselines,
        compute_loss=create_mse_loss(X, y),
        loss_tolerance=0.25,
        iteration_count=LINEAR_EPOCH_COUNT,
        byte_count=count_bytes(X) + y.nbytes,
    )


def create_epochs_against_reads(X, y, batch_size):
    """Shuffled epochs against their memory reads alone. An untimed peer gives the expected loss."""
    workload = create_epochs(X, y, batch_size, use_jax=False)
    [run_peer] = workload.baselines.values()
    return dataclasses.replace(
        workload,
        baselines={"random reads": peers.create_random_reads(X, y, LINEAR_EPOCH_COUNT)},
        expected_loss=workload.compute_loss(run_peer()),
    )


def create_default_descent(X, y, sample_weight=None):
    """`GDRegressor` with default parameters against a scaler and `SGDRegressor`."""
    pipeline = make_pipeline(
        StandardScaler(with_mean=not sparse.issparse(X)), linear_model.SGDRegressor(random_state=0)
    )
    fit_pipeline = functools.partial(pipeline.fit, X, y, sgdregressor__sample_weight=sample_weight)
    return Workload(
        run=lambda: cgd.GDRegressor().fit(X, y, sample_weight),
        baselines={"scaler + SGDRegressor": fit_pipeline},
        compute_loss=create_mse_loss(X, y, sample_weight),
        loss_tolerance=1e-3,
        references={"closed form": lambda: cgd.LinearRegression().fit(X, y, sample_weight)},
    )


def create_descent_against_closed_form(X, y):
    workload = create_default_descent(X, y)
    return dataclasses.replace(workload, baselines=workload.references, references={})


def create_iterative_ridge(X, y, l2):
    """Each Ridge solver uses the largest `tol` that ends within 0.1% of the minimum loss."""

    def fit_ridge(solver, tol):
        return linear_model.Ridge(l2 * len(y), solver=solver, tol=tol).fit(X, y)

    compute_loss, baselines = create_ridge_loss(X, y, l2), {}
    max_loss = 1.001 * compute_loss(fit_ridge("sparse_cg", 1e-9))
    for solver in "sparse_cg", "lsqr":
        tol = next(
            tol
            for tol in np.logspace(-2, -9, 29)
            if compute_loss(fit_ridge(solver, tol)) <= max_loss
        )
        baselines[f"Ridge {solver}"] = functools.partial(fit_ridge, solver, tol)
    return Workload(
        run=lambda: cgd.GDRegressor(l2=l2).fit(X, y),
        baselines=baselines,
        compute_loss=compute_loss,
        expected_loss=max_loss,
    )


def create_partial_fit(X, y, model, chunk_row_count=None, expected_loss=None):
    """One pass of `partial_fit` over chunks. `expected_loss` defaults to the zero model's."""
    step = chunk_row_count or len(y)
    chunks = [
        (X[start : start + step], y[start : start + step]) for start in range(0, len(y), step)
    ]

    def fit_chunks(estimator):
        for chunk in chunks:
            estimator.partial_fit(*chunk)
        return estimator

    return Workload(
        run=functools.partial(fit_chunks, model),
        baselines={"scikit-learn": functools.partial(fit_chunks, linear_model.SGDRegressor())},
        compute_loss=create_mse_loss(X, y),
        expected_loss=expected_loss or np.mean(y**2),
        iteration_count=len(chunks),
    )
