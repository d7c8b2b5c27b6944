"""Direct, iterative and polynomial least squares on sparse X, against dense solutions."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from support.arrays import assert_close

import cgd
from cgd._reductions.qr.packed_gram import PackedGram
from cgd._training import least_squares


def make_sparse_problem(row_count, column_count, density):
    rng = np.random.default_rng(column_count)
    X = sparse.random_array((row_count, column_count), density=density, format="csr", rng=rng)
    y = X @ rng.standard_normal((column_count, 2)) + rng.standard_normal((row_count, 2))
    return X, y, rng.integers(0, 4, row_count).astype(float)


@pytest.mark.parametrize("l2", [0, 1e-3])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("is_dependent", [False, True])
def test_iterative_fit_stores_gram_matrix_for_inference_and_partial_fit(
    l2, fit_intercept, is_dependent, monkeypatch
):
    monkeypatch.setattr(least_squares, "_count_affordable_passes", lambda _: 500)
    X, y, weights = make_sparse_problem(3000, 420, 0.02)
    if is_dependent:
        X = sparse.hstack([X, X[:, [3]] + X[:, [4]]], format="csr")
    monkeypatch.setattr("cgd._solvers.preconditioner.MAX_COLUMNS", 0)
    actual, expected = (
        cgd.LinearRegression(l2=l2, fit_intercept=fit_intercept).fit(
            A[:2500], y[:2500], weights[:2500]
        )
        for A in (X, X.toarray())
    )
    actual = pickle.loads(pickle.dumps(actual))
    assert isinstance(actual._model.summary, PackedGram)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-7)
    assert actual.rank_ == expected.rank_ == 420
    if not l2:
        assert_allclose(actual.coef_stderr_, expected.coef_stderr_, rtol=1e-7)
        assert_allclose(actual.summary().aic, expected.summary().aic)
    for model in actual, expected:
        model.partial_fit(X[2500:], y[2500:], weights[2500:])
    assert_allclose(actual.coef_, expected.coef_, atol=1e-7)


@pytest.mark.parametrize("n_jobs", [1, 3, 16])
def test_gram_matrix_shared_by_threads_matches_normal_equations(n_jobs):
    X, y, weights = make_sparse_problem(9000, 1100, 0.01)
    model = cgd.LinearRegression(l2=1e-3, fit_intercept=False, n_jobs=n_jobs)
    model.partial_fit(X, y, weights)
    weighted = X.T @ sparse.diags_array(weights / weights.sum())
    expected = np.linalg.solve((weighted @ X).toarray() + 1e-3 * np.eye(1100), weighted @ y)
    assert_allclose(model.coef_, expected.T, atol=1e-10)


@pytest.mark.parametrize(("degree", "interaction_only"), [(2, False), (2, True), (3, True)])
def test_sparse_polynomial_terms_match_dense_terms(degree, interaction_only, instruction_set):
    X, y, weights = make_sparse_problem(4000, 30 if degree == 2 else 14, 0.04)
    X = sparse.hstack([X, 100 + np.cos(np.arange(4000.0))[:, None]], format="csr")
    actual, expected = (
        cgd.PolynomialRegression(degree, interaction_only=interaction_only, l2=1e-3).fit(
            A, y, weights
        )
        for A in (X, X.toarray())
    )
    assert_allclose(actual.coef_, expected.coef_, atol=1e-6)
    assert_allclose(actual.predict(X), expected.predict(X.toarray()), atol=1e-7)


def test_wide_sparse_fit_uses_iterative_solver():
    rng = np.random.default_rng(0)
    X = sparse.random_array((1500, 5000), density=0.004, format="csr", random_state=rng)
    y = X @ rng.standard_normal(5000) + 3
    model = cgd.LinearRegression(l2=1e-3).fit(X, y)
    coef_gradient, intercept_gradient = cgd.gradient(
        X, y, model.coef_, model.intercept_, backend="numpy"
    )
    assert_close(coef_gradient / len(y), -1e-3 * model.coef_, 1e-7)
    assert abs(intercept_gradient) < 1e-7
    for name in "rank_", "coef_stderr_":
        with pytest.raises(ValueError, match="fitted by conjugate gradients"):
            getattr(model, name)
