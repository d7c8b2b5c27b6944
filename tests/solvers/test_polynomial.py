"""Polynomial terms and polynomial ridge, against scikit-learn and exact arithmetic."""

import numpy as np
import pytest
from sklearn.preprocessing import PolynomialFeatures
from support import cases
from support.arrays import assert_close, flatten_parameters
from support.oracles import (
    assert_exact,
    compute_rmse,
    solve_ols_exactly,
    solve_polynomial_ridge_exactly,
    solve_with_lapack,
)
from support.specs import DatasetSpec
from support.streams import fit_batch_and_streamed, fit_in_chunks

import cgd


def make_sine(row_count, column_count=1):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 256, (row_count, column_count)) / 256
    return X, np.sin(4 * X[:, 0]) + 0.05 * rng.standard_normal(row_count)


@pytest.mark.parametrize("interaction_only", [False, True])
@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"fit_intercept": False}], ids=str)
def test_polynomial_terms_match_scikit_learn(interaction_only, options):
    X, y, sample_weight = DatasetSpec(400, 4, is_weighted=True, output_count=2).create_arrays()
    transformer = PolynomialFeatures(3, interaction_only=interaction_only, include_bias=False).fit(
        X
    )
    model = cgd.PolynomialRegression(3, interaction_only=interaction_only, **options).fit(
        X, y, sample_weight
    )
    terms = transformer.transform(X)
    assert list(model.get_feature_names_out()) == list(transformer.get_feature_names_out())
    assert_close(
        flatten_parameters(model), np.append(*solve_with_lapack(terms, y, sample_weight, **options))
    )
    assert_close(model.predict(X), terms @ model.coef_.T + model.intercept_)


def test_unscaled_polynomial_is_exact_and_rmse_is_monotonic():
    X, y, degree = cases.make_unscaled_degree_10_case().values()
    models = [cgd.PolynomialRegression(power).fit(X, y) for power in range(1, degree + 1)]
    assert_exact(models[-1], solve_ols_exactly(X, y, degree=degree))
    assert (np.diff([compute_rmse(model, X, y) for model in models]) <= 0).all()


@pytest.mark.parametrize("row_count", [70, 60_000])
def test_polynomial_in_calendar_years_matches_exact_solution(row_count):
    rng = np.random.default_rng(0)
    X = rng.integers(1950, 2021, (row_count, 1))
    y = np.sin(X[:, 0] / 9) + rng.standard_normal(row_count) / 10
    model, exact = cgd.PolynomialRegression(6).fit(X, y), solve_ols_exactly(X, y, degree=6)
    assert_exact(model, exact, 1e-9)
    assert compute_rmse(model, X, y) == pytest.approx(exact["rmse"], rel=1e-11)


@pytest.mark.parametrize("l2", [1e-12, 1e-3, 1e6])
def test_ridge_on_unscaled_powers_matches_exact_solution(l2):
    x = np.linspace(1990, 2020, 40)
    y = np.cos(x / 5)
    model = cgd.PolynomialRegression(4, l2=l2).fit(x[:, None], y)
    exact = solve_polynomial_ridge_exactly(x[:, None], y, 4, l2)
    assert_exact(model, exact, 1e-7)


@pytest.mark.parametrize("chunk_size", [2, 100])
@pytest.mark.parametrize(
    "row_pattern",
    [[[0], [1]], [[0, 0], [1, 0], [1, 0], [1, 0], [1, 1]], [[0, 3], [1, 3], [5, 3], [7, 3]]],
    ids=["balanced", "nested", "constant"],
)
def test_ridge_on_constant_centered_terms_matches_lapack(row_pattern, chunk_size):
    X = np.resize(np.array(row_pattern, float), (100, len(row_pattern[0])))
    y, terms = X.sum(axis=1) ** 2, PolynomialFeatures(2, include_bias=False).fit_transform(X)
    expected, model = (
        np.append(*solve_with_lapack(terms, y, l2=0.1)),
        cgd.PolynomialRegression(l2=0.1),
    )
    assert_close(flatten_parameters(fit_in_chunks(model, X, y, chunk_size)), expected)
    assert_close(flatten_parameters(model.fit(X, y)), expected)


@pytest.mark.parametrize("l2", [2**-40, 2**-20, 1024])
@pytest.mark.parametrize(("degree", "outlier"), [(4, 9999), (6, 9999), (10, 9999), (12, -30)])
def test_polynomial_ridge_with_outlying_row_matches_exact_solution(degree, outlier, l2, backend):
    """The exact coefficients cancel by over 16 digits at the outlier, which limits the accuracy."""
    X, y = make_sine(60)
    X[-1] = outlier
    expected = solve_polynomial_ridge_exactly(X, y, degree, l2)["predictions"]
    for model in fit_batch_and_streamed(
        cgd.PolynomialRegression(degree, l2=l2, backend=backend), X, y
    ):
        assert compute_rmse(model, X, expected) < (1e-3 if degree == 4 or l2 > 1 else 0.06)


@pytest.mark.parametrize("l2", [2**-30, 1024])
@pytest.mark.parametrize(
    ("shape", "degree", "offset", "scale"),
    [((40, 1), 16, 1990, 32), ((40, 1), 8, 17e8, 2**17), ((6, 5), 7, 17e8, 2**17)],
)
def test_polynomial_ridge_on_unscaled_columns_is_exact(shape, degree, offset, scale, l2):
    X, y = make_sine(*shape)
    X, tolerance = offset + scale * X, 1e-8 if shape[1] == 1 else 1e-5
    exact = solve_polynomial_ridge_exactly(X, y, degree, l2)
    coef, expected = exact["coef"], exact["predictions"]
    for model in fit_batch_and_streamed(cgd.PolynomialRegression(degree, l2=l2), X, y):
        assert compute_rmse(model, X, expected) < 1e-10
        assert np.linalg.norm(model.coef_ - coef) < tolerance * np.linalg.norm(coef)


@pytest.mark.parametrize("column_count", [5, 7])
def test_wide_polynomial_ridge_fits_outlying_row(column_count):
    X, y = make_sine(20, column_count)
    X[-1] = 9999
    assert cgd.PolynomialRegression(7, l2=1e-6).fit(X, y).score(X, y) > 0.99
