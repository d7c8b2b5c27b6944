"""Standard errors, intervals and the summary, against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn.base import clone
from sklearn.preprocessing import PolynomialFeatures
from support import cases
from support.arrays import assert_close
from support.oracles import solve_ols_exactly
from support.specs import DatasetSpec
from support.streams import fit_in_chunks

import cgd
from cgd._backends import compiled


@pytest.mark.parametrize("row_count", [60, 30_000])
@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_summary_and_intervals_agree_with_statsmodels(
    row_count, degree, is_weighted, fit_intercept
):
    X, y, sample_weight = DatasetSpec(row_count, 3, is_weighted=is_weighted).create_arrays()
    model = cgd.PolynomialRegression(degree, fit_intercept=fit_intercept).fit(X, y, sample_weight)
    sample_weight = np.ones(row_count) if sample_weight is None else sample_weight
    terms = PolynomialFeatures(degree, include_bias=fit_intercept).fit_transform(X)
    baseline = sm.WLS(
        y[sample_weight > 0], terms[sample_weight > 0], sample_weight[sample_weight > 0]
    ).fit()
    summary = model.summary(level=0.9)
    for actual, expected in [
        (summary.coef, baseline.params),
        (summary.stderr, baseline.bse),
        (summary.t, baseline.tvalues),
        (summary.p, baseline.pvalues),
        (np.column_stack([summary.lower, summary.upper]), baseline.conf_int(0.1)),
        (summary.r_squared, baseline.rsquared),
        (summary.adjusted_r_squared, baseline.rsquared_adj),
        (summary.degrees_of_freedom, baseline.df_resid),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-200)
    for new_weight in None, np.arange(1.0, 6):
        prediction_weight = (
            np.full(5, sample_weight[sample_weight > 0].mean())
            if new_weight is None
            else new_weight
        )
        prediction = baseline.get_prediction(terms[:5], weights=prediction_weight)
        for kind in "prediction", "mean":
            bounds = model.predict_interval(X[:5], 0.8, kind=kind, sample_weight=new_weight)
            assert_close(np.column_stack(bounds), prediction.conf_int(kind == "prediction", 0.2))


def test_multi_output_inference_matches_separate_fits():
    X, y, sample_weight = DatasetSpec(80, 4, is_weighted=True, output_count=3).create_arrays()
    multi_output = cgd.LinearRegression().fit(X, y, sample_weight)
    for k in range(3):
        single_output = cgd.LinearRegression().fit(X, y[:, k], sample_weight)
        assert_close(multi_output.coef_stderr_[k], single_output.coef_stderr_)
        assert_close(multi_output.summary().p[k], single_output.summary().p)
        assert_close(
            multi_output.predict_interval(X)[1][:, k], single_output.predict_interval(X)[1]
        )
    assert "Output 2" in str(multi_output.summary())


def test_summary_lists_dependent_columns_and_keeps_identifiable_stderr():
    X, y, independent_columns = cases.make_all_dummies_case().values()
    frame = pd.DataFrame(X, columns=[*(f"level {j}" for j in range(10)), "age"])
    summary = cgd.LinearRegression().fit(frame, y).summary()
    assert summary.dependent == ["intercept", *frame.columns[:10]]
    assert np.isnan(summary.stderr[:-1]).all()
    assert summary.stderr[-1] == pytest.approx(
        solve_ols_exactly(X[:, independent_columns], y)["stderr"][-1]
    )
    assert "rank 9 of 11" in str(summary)
    assert "constant variance" in str(summary)


def test_undefined_statistics_are_reported():
    X, y, _ = DatasetSpec(4, 3).create_arrays()
    saturated = cgd.LinearRegression().fit(X, y)
    assert "No degrees of freedom" in str(saturated.summary())
    with pytest.raises(ValueError, match="undefined"):
        saturated.predict_interval(X)
    assert "constant target" in str(cgd.LinearRegression().fit(X[:, :1], [2] * 4).summary())


def test_inference_with_penalty_raises_value_error():
    X, y, _ = DatasetSpec(40, 3).create_arrays()
    model = cgd.LinearRegression(l2=0.1).fit(X, y)
    for run_inference in (
        model.summary,
        lambda: model.coef_stderr_,
        lambda: model.predict_interval(X),
    ):
        with pytest.raises(ValueError, match="l2=0"):
            run_inference()


def test_partial_fit_updates_standard_errors():
    X, y, _ = DatasetSpec(90, 3).create_arrays()
    model = cgd.LinearRegression().fit(X[:30], y[:30])
    initial_stderr = model.coef_stderr_
    updated_stderr = model.partial_fit(X[30:], y[30:]).coef_stderr_
    assert (updated_stderr < initial_stderr).all()
    assert_close(updated_stderr, solve_ols_exactly(X, y)["stderr"])


def test_summary_escapes_feature_names():
    X, y, _ = DatasetSpec(40, 2).create_arrays()
    frame = pd.DataFrame(X, columns=["<script>alert(1)</script>", "two\nlines\x1b[2J"])
    summary = cgd.LinearRegression().fit(frame, y).summary()
    assert "<script>" not in summary._repr_html_()
    assert "&lt;script&gt;" in summary._repr_html_()
    assert "\x1b" not in str(summary)


@pytest.mark.parametrize("row_count", [60, 40_000])
@pytest.mark.parametrize("constant", ["intercept", "ones", "dummies", "none"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("offset", [3, 1e6])
def test_fit_statistics_agree_with_statsmodels(row_count, constant, convert, offset):
    rng = np.random.default_rng(0)
    X, sample_weight = rng.standard_normal((row_count, 3)), rng.integers(0, 4, row_count) / 2
    y = offset + X[:, 0] + rng.standard_normal(row_count)
    level_count = {"ones": 1, "dummies": 3}.get(constant)
    if level_count:
        X = np.hstack([X, np.eye(level_count)[np.arange(row_count) % level_count]])
    design, mask = sm.add_constant(X) if constant == "intercept" else X, sample_weight > 0
    expected = sm.WLS(y[mask], design[mask], sample_weight[mask]).fit()
    batch_model = cgd.LinearRegression(fit_intercept=constant == "intercept")
    streamed = clone(batch_model)
    for row_indices in np.array_split(np.argsort(y), 3):
        streamed.partial_fit(convert(X[row_indices]), y[row_indices], sample_weight[row_indices])
    for model in (
        batch_model.fit(convert(X), y, sample_weight),
        pickle.loads(pickle.dumps(streamed)),
    ):
        actual = model.summary()
        np.testing.assert_allclose(
            [actual.r_squared, actual.adjusted_r_squared, actual.f_statistic],
            [expected.rsquared, expected.rsquared_adj, expected.fvalue],
            rtol=1e-6,
        )
        np.testing.assert_allclose(
            [actual.log_likelihood, actual.aic, actual.bic],
            [expected.llf, expected.aic, expected.bic],
            rtol=1e-8,
        )
        assert ("uncentered" in str(actual)) == (constant == "none")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_polynomial_r_squared_is_centered_when_terms_span_constant(dtype):
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(90)) ** 8
    X, y = np.column_stack([x, 1 - x]).astype(dtype), 50 + x + rng.standard_normal(90)
    model = fit_in_chunks(cgd.PolynomialRegression(fit_intercept=False), X, y, 30)
    assert model.summary().r_squared == pytest.approx(model.score(X, y), abs=1e-5)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("design", ["duplicate", "sum", "zero", "constant"])
def test_interval_is_infinite_outside_row_space(design, degree, fit_intercept, backend):
    rng = np.random.default_rng(0)
    parts, y = 100 + rng.standard_normal((90, 2)), rng.standard_normal(80)
    column = {"duplicate": parts[:, 0], "sum": parts.sum(axis=1), "zero": 0, "constant": 7}[design]
    X = np.column_stack([parts, np.broadcast_to(column, 90)])
    estimator = cgd.PolynomialRegression(degree, fit_intercept=fit_intercept, backend=backend)
    model = clone(estimator).fit(X[:80], y)
    if design == "constant" and not fit_intercept:
        estimator.set_params(fit_intercept=True)  # the constant column replaces the intercept
    else:
        assert np.isinf(model.predict_interval(X + np.eye(3)[2] / 100, kind="mean")).all()
    expected = estimator.fit(parts[:80], y).predict_interval(parts, kind="mean")
    assert_close(np.array(model.predict_interval(X, kind="mean")), np.array(expected), 1e-6)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_log_likelihood_with_many_weights_matches_statsmodels(scale):
    rng = np.random.default_rng(0)
    x, y, sample_weight = rng.random((3, 140_000))
    actual = cgd.LinearRegression().fit(x[:, None], y, scale * sample_weight).summary()
    expected = sm.WLS(y, sm.add_constant(x), sample_weight).fit()
    assert actual.log_likelihood == pytest.approx(expected.llf, rel=1e-10)


def test_to_frame_has_one_row_for_each_output_and_term():
    X, y, _ = DatasetSpec(40, 2, output_count=2).create_arrays()
    frame = cgd.LinearRegression().fit(X, y).summary().to_frame()
    expected = sm.OLS(y[:, 1], sm.add_constant(X)).fit()
    assert list(frame.loc[1].index) == ["intercept", "x0", "x1"]
    columns = expected.params, expected.bse, expected.tvalues, expected.pvalues, expected.conf_int()
    assert_close(frame.loc[1].to_numpy(), np.column_stack(columns))
    single_output = cgd.LinearRegression().fit(X, y[:, 1]).summary().to_frame()
    pd.testing.assert_frame_equal(single_output, frame.loc[1])


def test_summary_loads_from_both_formats():
    X, y, _ = DatasetSpec(40, 2).create_arrays()
    expected = cgd.LinearRegression().fit(X, y).summary()
    assert pickle.loads(pickle.dumps(expected)).aic == expected.aic
    new_fields = "has_constant", "f_statistic", "log_likelihood"
    actual = object.__new__(type(expected))
    actual.__setstate__({k: v for k, v in vars(expected).items() if k not in new_fields})
    assert actual.f_statistic == pytest.approx(expected.f_statistic)
    assert np.isnan(actual.aic)
    assert str(actual) == str(expected)


@pytest.mark.parametrize("l2", [0, 0.1])
def test_repr_and_dir_run_no_svd(l2, monkeypatch):
    X, y, _ = DatasetSpec(40, 2).create_arrays()
    model = cgd.PolynomialRegression(l2=l2).fit(X[:, [0, 0, 1]], y)
    monkeypatch.setattr(np.linalg, "svd", lambda *_, **__: pytest.fail("an SVD was computed"))
    assert "coef_" in model._repr_html_()
    assert "rank_" in dir(model)
    assert ("coef_stderr_" in dir(model)) == (l2 == 0)


@pytest.mark.parametrize(
    "use_model", [lambda m: m.coef_, lambda m: m.summary(), lambda m: m.rank_, pickle.dumps]
)
def test_backend_parameter_reaches_lazy_computations(use_model, monkeypatch):
    X, y, _ = DatasetSpec(40, 2).create_arrays()
    model = cgd.PolynomialRegression(backend="cython").partial_fit(X, y)
    monkeypatch.setattr(compiled, "CompiledBackend", lambda *_: pytest.fail("Cython was used"))
    use_model(model.set_params(backend="numpy"))
