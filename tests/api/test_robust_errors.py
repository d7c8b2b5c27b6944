"""Heteroskedasticity-consistent and clustered errors."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.datasets import grunfeld
from support.frames import assert_same_report, encode_one_hot, fit_statsmodels, make_frame

from cgd import LinearRegression, NotAvailableError, PolynomialRegression

X, y = make_frame()
NUMERIC = X[["area", "rooms", "has_garden"]]
GROUPS = np.random.default_rng(1).integers([40, 25], size=(len(y), 2))
parametrize_frames = pytest.mark.parametrize(
    "frame", [X, NUMERIC, X[["town"]]], ids=["mixed", "numeric", "levels"]
)
parametrize_weights = pytest.mark.parametrize(
    "weights", [1.0, 1.0 + np.arange(len(y)) % 4], ids=["unweighted", "weighted"]
)


@parametrize_frames
@pytest.mark.parametrize("covariance", ["HC0", "HC1", "HC2", "HC3"])
@parametrize_weights
def test_consistent_errors_match_statsmodels(frame, covariance, weights, backend):
    model = LinearRegression(covariance=covariance, backend=backend).fit(frame, y, weights)
    report = pickle.loads(pickle.dumps(model)).summary()
    assert_same_report(report, fit_statsmodels(frame, y, weights, cov_type=covariance))
    assert covariance in repr(report)


@parametrize_frames
@pytest.mark.parametrize("groups", [GROUPS[:, 0], GROUPS], ids=["one_way", "two_way"])
@parametrize_weights
def test_clustered_errors_match_statsmodels(frame, groups, weights, backend):
    model = LinearRegression(covariance="cluster", backend=backend).fit(
        frame, y, weights, groups=groups
    )
    expected = fit_statsmodels(frame, y, weights, cov_type="cluster", cov_kwds={"groups": groups})
    assert_same_report(model.summary(), expected)


def test_robust_f_statistic_and_intervals_match_statsmodels():
    model, expected = (
        LinearRegression(covariance="HC1").fit(NUMERIC, y),
        fit_statsmodels(NUMERIC, y, cov_type="HC1"),
    )
    assert_allclose(model.summary().f_statistic, expected.fvalue)
    assert_allclose(
        np.transpose(model.predict_interval(NUMERIC, kind="mean")),
        expected.get_prediction().conf_int(),
    )


def test_levels_nested_in_clusters_are_not_counted():
    data = grunfeld.load_pandas().data
    frame, row_count = data[["value", "capital", "firm"]], len(data)
    model = LinearRegression(covariance="cluster").fit(frame, data.invest, groups=data.firm)
    groups = {"groups": pd.factorize(data.firm)[0]}
    expected = fit_statsmodels(frame, data.invest, cov_type="cluster", cov_kwds=groups)
    assert_allclose(
        model.coef_stderr_[:2],
        expected.bse[["value", "capital"]] * np.sqrt((row_count - 13) / (row_count - 3)),
    )


@pytest.mark.parametrize(
    "groups",
    [
        [f"site {g}" for g in GROUPS[:, 0]],
        pd.Series(GROUPS[:, 0]).astype("category"),
        pl.Series(GROUPS[:, 0] / 2),
        pd.DataFrame({"day": pd.to_datetime(GROUPS[:, 0], unit="D")}),
    ],
    ids=["strings", "category", "floats", "dates"],
)
def test_groups_accept_labels_of_any_type(groups):
    expected = LinearRegression(covariance="cluster").fit(X, y, groups=GROUPS[:, 0])
    assert_allclose(
        LinearRegression(covariance="cluster").fit(X, y, groups=groups).coef_stderr_,
        expected.coef_stderr_,
    )


def test_negative_eigenvalues_are_clipped():
    groups = np.column_stack(np.divmod(np.arange(48) // 3, 4))
    rng = np.random.default_rng(1)
    frame, target = pd.DataFrame(rng.normal(size=(48, 2)), columns=["a", "b"]), rng.normal(size=48)
    unclipped = fit_statsmodels(frame, target, cov_type="cluster", cov_kwds={"groups": groups})
    eigenvalues, eigenvectors = np.linalg.eigh(unclipped.cov_params())
    with pytest.warns(UserWarning, match="negative eigenvalues"):
        model = LinearRegression(covariance="cluster").fit(frame, target, groups=groups)
    assert_allclose(model.summary().stderr, np.sqrt(eigenvectors**2 @ eigenvalues.clip(0)))


@pytest.mark.parametrize("is_encoded", [False, True])
def test_row_of_leverage_one_affects_only_its_coefficient(is_encoded):
    frame = X.assign(town=X.town.mask(X.index == 0, "Rye"))
    frame = encode_one_hot(frame, drop_first=True) if is_encoded else frame
    report = LinearRegression(covariance="HC3").fit(frame, y).summary()
    assert np.isnan(report.to_frame().stderr["town=Rye"]) and "leverage 1" in repr(report)
    assert_same_report(report, fit_statsmodels(X[1:], y[1:], cov_type="HC3"), rtol=1e-2)


@pytest.mark.parametrize("covariance", ["HC3", "cluster"])
def test_stderr_is_invariant_to_input_format(covariance):
    def compute_stderr(estimator, data, target=y, groups=GROUPS):
        options = {"groups": groups} if covariance == "cluster" else {}
        return estimator(covariance=covariance).fit(data, target, **options).coef_stderr_

    array = NUMERIC.to_numpy(float)[:, :2]
    expected = compute_stderr(LinearRegression, array)
    assert_allclose(compute_stderr(LinearRegression, sparse.csr_array(array)), expected)
    assert_allclose(
        compute_stderr(LinearRegression, array, np.column_stack([y, 2 * y])),
        [expected, 2 * expected],
    )
    terms = np.column_stack([array, array[:, :1] * array, array[:, 1] ** 2])
    assert_allclose(
        compute_stderr(PolynomialRegression, array),
        compute_stderr(LinearRegression, terms),
        rtol=1e-6,
    )
    frame = X.assign(y=y, g=GROUPS[:, 0], h=GROUPS[:, 1].astype(str)).sort_values(
        "town", ignore_index=True
    )
    lazy = dd.from_pandas(frame, npartitions=4)
    assert_allclose(
        compute_stderr(LinearRegression, lazy[list(X)], lazy.y, lazy[["g", "h"]]),
        compute_stderr(LinearRegression, X),
        rtol=1e-6,
    )


def test_dask_series_of_groups_matches_local_fit():
    lazy = dd.from_pandas(X.assign(y=y, g=GROUPS[:, 0]), npartitions=3)
    model = LinearRegression(covariance="cluster").fit(lazy[list(X)], lazy.y, groups=lazy.g)
    assert_allclose(model.coef_stderr_, model.fit(X, y, groups=GROUPS[:, 0]).coef_stderr_)


def test_stderr_is_nan_when_cluster_scores_sum_to_zero():
    report = LinearRegression(covariance="cluster").fit(X[["town"]], y, groups=X.town).summary()
    assert np.isnan(report.stderr).all() and "sum to 0" in repr(report)


def test_undefined_stderr_is_reported_with_its_cause():
    report = LinearRegression(covariance="cluster").fit(X, y, groups=np.zeros(len(y))).summary()
    assert np.isnan(report.stderr).all() and "at least 2 clusters" in repr(report)
    with pytest.raises(NotAvailableError, match="partial_fit"):
        LinearRegression(covariance="HC1").partial_fit(X, y).summary()


@pytest.mark.parametrize(
    ("covariance", "groups", "message"),
    [
        ("cluster", None, "require each other"),
        ("HC1", GROUPS, "require each other"),
        ("cluster", GROUPS[1:], "inconsistent numbers of rows"),
        ("cluster", np.tile(GROUPS, 2), "one or two columns"),
        ("cluster", [None, *GROUPS[1:, 0]], "missing label at row 0"),
        ("cluster", ["town", "grade"], "not names of columns"),
        ("hc1", None, "covariance must be one of"),
    ],
)
def test_invalid_groups_raise_value_error(covariance, groups, message):
    with pytest.raises(ValueError, match=message):
        LinearRegression(covariance=covariance).fit(X, y, groups=groups)
