"""The rank and the least-squares solution for dependent and nearly dependent columns."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from support import cases
from support.arrays import assert_close, to_dense
from support.oracles import assert_exact, solve_ols_exactly, solve_with_lapack
from support.streams import fit_batch_and_streamed

import cgd


@pytest.mark.parametrize("column_difference", [1e-3, 1e-5, 1e-7, 1e-9, 1e-11])
@pytest.mark.parametrize("row_count", [300, 40_000])
def test_nearly_dependent_columns_match_exact_solution(row_count, column_difference):
    rng = np.random.default_rng(row_count)
    Z = rng.standard_normal((row_count, 5))
    X, y = Z[:, :1] + column_difference * Z, Z.sum(axis=1) + rng.standard_normal(row_count)
    model, exact = cgd.LinearRegression().fit(X, y), solve_ols_exactly(X, y)
    assert model.rank_ == 5
    assert_exact(model, exact, 1e-9)
    np.testing.assert_allclose(
        model.coef_stderr_, exact["stderr"], rtol=max(1e-7, 1e-14 / column_difference)
    )


@pytest.mark.parametrize("repeat_count", [1, 30])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_full_one_hot_encoding_gives_minimum_norm_solution(convert, repeat_count):
    X, y, independent_columns = cases.make_all_dummies_case().values()
    model = cgd.LinearRegression().fit(
        convert(np.tile(X, (repeat_count, 1))), np.tile(y, repeat_count)
    )
    exact = solve_ols_exactly(X[:, independent_columns], y)
    assert model.rank_ == 9
    assert_close(
        model.predict(X), X[:, independent_columns] @ exact["coef"] + exact["intercept"], 1e-12
    )
    assert_close(model.coef_, solve_with_lapack(X, y)[0])


def test_underdetermined_fit_gives_constant_column_zero_coefficient(backend):
    X, y = cases.make_wide_and_constant_case().values()
    model = cgd.LinearRegression(backend=backend).fit(X, y)
    assert (model.rank_, model.coef_[2]) == (2, 0)
    assert_close(model.predict(X), y, 1e-14)


@pytest.mark.parametrize("nonzero_count", [5000, 5001, 3000])
def test_squared_binary_feature_has_bounded_coefficient(nonzero_count):
    X = (np.arange(10_000) < nonzero_count)[:, None]
    model = cgd.PolynomialRegression().fit(X, 5 * X[:, 0])
    assert 1 < model.predict([[0.5]])[0] < 4
    assert model.summary().dependent == ["x0", "x0^2"]


@pytest.mark.parametrize("column_count", [11, 70, 270])
@pytest.mark.parametrize("extra_column", ["none", "constant", "duplicate"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_ill_conditioned_fit_preserves_small_singular_directions(
    column_count, extra_column, fit_intercept, instruction_set
):
    """X = Z M exactly, for a well-conditioned Z, so fitted values and leverages are equal."""
    rng = np.random.default_rng(column_count)
    Z = rng.integers(-99, 100, (200_003 // column_count + 6 * column_count, column_count)).astype(
        float
    )
    y, sample_weight = Z[:, -2:] + rng.standard_normal((len(Z), 2)), rng.integers(0, 3, len(Z))
    X = Z * 2.0 ** -np.linspace(0, 26, column_count).round()
    X[:, 1:] += Z[:, :1]
    extra_columns = {
        "none": X[:, :0],
        "constant": 0 * X[:, :1] + fit_intercept,
        "duplicate": X[:, 2:3],
    }
    X = np.hstack([extra_columns[extra_column], X])
    actual, expected = (
        cgd.LinearRegression(fit_intercept=fit_intercept).fit(A, y, sample_weight) for A in (X, Z)
    )
    assert actual.rank_ == column_count
    assert_close(actual.predict(X), expected.predict(Z), 1e-6)
    widths = (
        np.subtract(*m.predict_interval(A[:50], kind="mean"))
        for m, A in ((actual, X), (expected, Z))
    )
    assert_close(*widths, 1e-5)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_float32_rounding_does_not_add_rank(degree, offset, convert, fit_intercept, backend):
    rng = np.random.default_rng(0)
    parts = (offset + 100 * rng.random((200, 3))).astype(np.float32)
    X = convert(np.column_stack([parts, parts[:, 0] + parts[:, 1]]))
    y = parts @ [1.0, 2.0, 3.0] + rng.standard_normal(200)
    estimator = cgd.PolynomialRegression(degree, fit_intercept=fit_intercept, backend=backend)
    expected = clone(estimator).fit(parts, y)
    chunk_size = 1 if degree == 1 and convert is np.asarray else None
    for model in fit_batch_and_streamed(estimator, X, y, chunk_size=chunk_size):
        model = pickle.loads(pickle.dumps(model))
        assert model.rank_ == expected.rank_
        assert_close(model.predict(X), expected.predict(parts), 1e-6)
        assert_close(model.predict_interval(X)[0], expected.predict_interval(parts)[0], 1e-6)
        assert model.coef_stderr_[2] == pytest.approx(expected.coef_stderr_[2], rel=1e-3)
        assert np.isnan(model.coef_stderr_[[0, 1, 3]]).all()
        assert np.isinf(model.predict_interval(to_dense(X)[:5] + np.eye(4)[3])).all()


def test_float32_rounding_of_long_sums_and_constants_does_not_add_rank():
    rng = np.random.default_rng(0)
    parts, y = rng.random((600, 200), np.float32), rng.standard_normal(600)
    X = np.column_stack([parts, parts.cumsum(axis=1)[:, -1]])
    assert cgd.LinearRegression().fit(X, y).rank_ == 200
    fractions = parts[:, :4] / parts[:, :4].sum(axis=1, keepdims=True)
    X = np.column_stack([fractions, fractions.sum(axis=1)])
    model = cgd.LinearRegression().fit(X, y)
    assert model.rank_ == 3
    assert np.isfinite(model.predict_interval(X)).all()


@pytest.mark.parametrize(
    ("make_columns", "degree"),
    [
        (lambda u: 16_000_000 + (2 * u).round(), 1),
        (lambda u: 1_000_000 + (1000 * u[:, :1]).round() + (u > 0.9), 1),
        (lambda u: 1_000_000 + (1000 * u[:, :1]).round() + (u > 0.9) / 4, 1),
        (lambda u: u[:, :1] + 1e-5 * u, 1),
        (lambda u: np.vstack([u[1:], [[1e9] * 3]]), 1),
        (lambda u: 1.7e9 + 1000 * u, 1),
        (lambda u: 2000 + 20 * u[:, :1], 15),
    ],
    ids=["integers", "close integers", "quarters", "close", "outlier", "timestamps", "polynomial"],
)
def test_float32_preserves_rank_of_independent_columns(make_columns, degree):
    rng = np.random.default_rng(0)
    X, y = make_columns(rng.random((300, 3))).astype(np.float32), rng.standard_normal(300)
    expected = cgd.PolynomialRegression(degree).fit(X.astype(np.float64), y)
    for model in fit_batch_and_streamed(cgd.PolynomialRegression(degree), X, y):
        assert model.rank_ == X.shape[1] * degree
        assert_close(model.predict(X), expected.predict(X), 1e-4)
