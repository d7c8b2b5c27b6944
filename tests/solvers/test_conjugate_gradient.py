"""The default GDRegressor solver against the LAPACK optimum."""

import numpy as np
import pandas as pd
import pytest
from comparison import datasets
from scipy import sparse
from support import cases
from support.arrays import assert_close, flatten_parameters
from support.execution import measure_peak_bytes
from support.oracles import (
    SUBOPTIMALITY_TOLERANCE,
    compute_objective,
    compute_relative_suboptimality,
    compute_ridge_lower_bound,
    solve_ols_exactly,
)
from support.specs import DatasetSpec, parametrize_datasets

import cgd

SGD_CASES = [getattr(cases, name) for name in dir(cases) if name.startswith("make_sgd_")]


@pytest.mark.parametrize("name", datasets.REAL)
def test_defaults_reach_optimum_on_real_datasets(name):
    X, y = datasets.REAL[name]()
    model = cgd.GDRegressor().fit(X, y)
    assert model.converged_
    assert compute_relative_suboptimality(model, X, y) < SUBOPTIMALITY_TOLERANCE


@pytest.mark.parametrize(
    "make_case",
    [
        *SGD_CASES,
        cases.make_timestamp_plus_indicator_case,
        cases.make_millisecond_trend_case,
        cases.make_sparse_mixed_scale_case,
    ],
)
def test_defaults_reach_optimum_on_ill_conditioned_cases(make_case):
    case = make_case()
    model = cgd.GDRegressor().fit(**case)
    assert model.converged_
    assert compute_relative_suboptimality(model, *case.values()) < SUBOPTIMALITY_TOLERANCE


@parametrize_datasets
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_ridge_solution_matches_closed_form(spec, fit_intercept):
    X, y, sample_weight = spec.create_arrays()
    model = cgd.GDRegressor(l2=0.05, fit_intercept=fit_intercept, tol=1e-12).fit(
        X, y, sample_weight
    )
    exact = cgd.LinearRegression(l2=0.05, fit_intercept=fit_intercept).fit(X, y, sample_weight)
    assert_close(flatten_parameters(model), flatten_parameters(exact), 1e-4)


def test_sparse_spam_fit_reaches_ridge_optimum():
    X, y = datasets.load_spam()
    model = cgd.GDRegressor(l2=0.01).fit(X, y)
    assert model.converged_
    actual = compute_objective(X, y, model.coef_, model.intercept_, l2=0.01)
    lower_bound = compute_ridge_lower_bound(X, y, 0.01, model.coef_, 1e-4 * actual)
    assert actual < lower_bound * (1 + SUBOPTIMALITY_TOLERANCE)


def test_wide_dense_fit_reaches_optimum_in_bounded_memory():
    X, y, _ = DatasetSpec(300, 20_000).create_arrays()
    model = cgd.GDRegressor(l2=0.1)
    assert measure_peak_bytes(lambda: model.fit(X, y)) < X.nbytes / 2
    exact = cgd.LinearRegression(l2=0.1).fit(X, y)
    actual, optimal_objective = (
        compute_objective(X, y, m.coef_, m.intercept_, l2=0.1) for m in (model, exact)
    )
    assert actual < optimal_objective * (1 + SUBOPTIMALITY_TOLERANCE)


def test_million_column_sparse_fit_reaches_optimum():
    rng = np.random.default_rng(0)
    X = sparse.random_array((5000, 10**6), density=2e-5, format="csr", random_state=rng)
    y = X @ rng.standard_normal(10**6) + 7
    model = cgd.GDRegressor(l2=1e-3).fit(X, y)
    coef_gradient = cgd.gradient(X, y, model.coef_, model.intercept_, backend="numpy")[0] / len(y)
    # Strong convexity bounds the distance to the optimum by the gradient.
    suboptimality_bound = np.sum((coef_gradient + 1e-3 * model.coef_) ** 2) / 2e-3
    assert suboptimality_bound < SUBOPTIMALITY_TOLERANCE * compute_objective(
        X, y, model.coef_, model.intercept_, l2=1e-3
    )


@pytest.mark.parametrize(("row_count", "column_count"), [(14_000, 3), (14_000, 300), (3000, 2100)])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_fit_resolves_difference_of_two_timestamps(row_count, column_count, convert):
    rng = np.random.default_rng(0)
    start, duration = 1.7e9 + rng.uniform(0, 1e6, row_count), rng.exponential(10, row_count)
    levels = rng.integers(column_count, size=(row_count, 1)) == np.arange(column_count)
    X = convert(np.column_stack([levels, start, start + duration]))
    y = duration / 10 + 0.3 * rng.standard_normal(row_count)
    # Subtracting each level's means eliminates the indicators exactly.
    columns = pd.DataFrame(np.column_stack([start - 1.7e9, start + duration - start, y]))
    columns = (columns - columns.groupby(levels.argmax(axis=1)).transform("mean")).to_numpy()
    expected = np.linalg.lstsq(columns[:, :2], columns[:, 2])[1][0]
    model = cgd.GDRegressor().fit(X, y)
    assert model.converged_
    assert np.sum((model.predict(X) - y) ** 2) < expected * (1 + SUBOPTIMALITY_TOLERANCE)


def test_unscaled_powers_of_years_match_exact_rmse():
    years = np.arange(1950.0, 2021)
    X, y = np.vander(years, 6)[:, :-1], np.sin(years / 9) + np.cos(years**2) / 20
    rmse = np.sqrt(np.mean((cgd.GDRegressor().fit(X, y).predict(X) - y) ** 2))
    assert rmse == pytest.approx(solve_ols_exactly(X, y)["rmse"], rel=SUBOPTIMALITY_TOLERANCE)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_dependent_columns_do_not_amplify_rounding_errors(seed, convert):
    rng = np.random.default_rng(seed)
    row_count = int(100 * 300 ** rng.random())
    factors = [np.eye(levels)[rng.geometric(0.3, row_count) % levels] for levels in (2, 7, 30)]
    X = np.column_stack(
        [*factors, rng.integers(1977, 2003, row_count), factors[1] @ np.arange(7.0)]
    )
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(row_count)
    model, exact = cgd.GDRegressor().fit(convert(X), y), cgd.LinearRegression().fit(X, y)
    assert compute_relative_suboptimality(model, X, y) < SUBOPTIMALITY_TOLERANCE
    assert_close(model.coef_, exact.coef_, 0.05)
