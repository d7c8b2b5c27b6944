"""Least squares on codes, against the same problem on its one-hot design."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.frames import assert_same_report, encode_one_hot, fit_statsmodels, make_frame

from cgd import GDRegressor, LinearRegression
from cgd._solvers.direct import level_system

X, y = make_frame()


@pytest.mark.parametrize("is_weighted", [False, True])
def test_report_and_intervals_match_statsmodels(is_weighted, backend):
    weights = 1.0 + np.arange(len(y)) % 4 * is_weighted
    model = LinearRegression(backend=backend).fit(X, y, weights if is_weighted else None)
    report, expected = model.summary(), fit_statsmodels(X, y, weights)
    assert_same_report(report, expected)
    assert_allclose(
        [report.r_squared, report.adjusted_r_squared, report.f_statistic, report.aic, report.bic],
        [expected.rsquared, expected.rsquared_adj, expected.fvalue, expected.aic, expected.bic],
    )
    assert_allclose(
        np.transpose(model.predict_interval(X, kind="mean")),
        expected.get_prediction().conf_int(),
        atol=1e-8,
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_designs_match_the_one_hot_fit(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 4 == 3:
        monkeypatch.setattr(level_system, "MAX_DIRECT_LEVELS", 0)
    row_count, columns = rng.integers(30, 400), {}
    for j in range(rng.integers(1, 4)):
        columns[f"c{j}"] = pd.Categorical(rng.integers(rng.integers(1, 40), size=row_count))
    for j in range(rng.integers(4)):
        columns[f"x{j}"] = rng.normal(10 * j, 10.0 ** rng.integers(-1, 3), row_count)
    frame = pd.DataFrame(columns)
    if seed % 5 == 0:
        frame["nested"], frame["determined"] = (
            pd.Categorical(frame.c0.cat.codes // 3),
            frame.c0.cat.codes**2.0,
        )
    targets = rng.normal(size=(row_count, 2))
    weights = rng.uniform(0.1, 3, row_count) if seed % 2 else None
    options = {"l2": rng.choice([0, 0, 0.1]), "fit_intercept": seed % 3 > 0}
    design = encode_one_hot(frame).to_numpy()
    expected = LinearRegression(**options).fit(design, targets, weights)
    model = LinearRegression(**options).fit(frame, targets, weights)
    assert_allclose(model.predict(frame), expected.predict(design), atol=1e-7)
    assert_allclose(design @ model.coef_.T + model.intercept_, expected.predict(design), atol=1e-7)
    if options["l2"]:
        assert_allclose(model.coef_, expected.coef_, atol=1e-7)
    elif seed % 4 != 3:
        assert model.rank_ == expected.rank_
    descent = GDRegressor(tol=1e-13, **options).fit(frame, targets, weights)
    assert_allclose(descent.predict(frame), expected.predict(design), atol=1e-4)


def test_summary_lists_column_that_depends_on_levels():
    frame = X.assign(town_size=X.town.str.len())
    actual, expected = (LinearRegression().fit(f, y).summary() for f in (frame, X))
    assert "town_size" in actual.dependent and "area" not in actual.dependent
    assert_allclose(actual.to_frame().loc["area"], expected.to_frame().loc["area"])


@pytest.mark.parametrize("is_weakly_connected", [False, True])
def test_two_high_cardinality_columns_satisfy_normal_equations(is_weakly_connected):
    rng, level_count = np.random.default_rng(0), 100_000
    worker = np.arange(5 * level_count) // 5
    firm = (
        np.minimum(worker + np.arange(5 * level_count) % 5 // 3, level_count - 1)
        if is_weakly_connected
        else rng.integers(level_count, size=len(worker))
    )
    x = rng.normal(size=len(worker)) + np.sin(firm / 999)
    effects = rng.normal(size=(2, level_count))
    target = 2 * x + effects[0, worker] + effects[1, firm] + rng.normal(size=len(x))
    frame = pd.DataFrame({"x": x, "worker": worker, "firm": firm})
    model = LinearRegression(categorical_features=["worker", "firm"]).fit(frame, target)
    residuals = target - model.predict(frame)
    for products in (
        np.bincount(worker, residuals),
        np.bincount(firm, residuals),
        x @ residuals / 1e3,
    ):
        assert np.abs(products).max() < 1e-6
    report = model.summary()
    assert abs(model.coef_[0] - 2) < 4 * report.stderr[1] < 0.01
    assert np.isnan(report.stderr[2:]).all() and "not computed" in repr(report)
    assert len(repr(report).splitlines()) < 20


def test_numeric_stderr_is_exact_when_levels_are_solved_iteratively(monkeypatch):
    expected = LinearRegression().fit(X, y).summary().to_frame()
    monkeypatch.setattr(level_system, "MAX_DIRECT_LEVELS", 0)
    actual = LinearRegression().fit(X, y).summary().to_frame()
    assert_allclose(actual.coef, expected.coef, atol=1e-9)
    assert_allclose(actual.loc[["area", "sold"]], expected.loc[["area", "sold"]], rtol=1e-7)
