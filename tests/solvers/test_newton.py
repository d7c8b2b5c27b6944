"""The exact estimators reach the minimum, on every kind of input."""

import copy

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from support.frames import encode_one_hot, make_frame
from support.losses import (
    ESTIMATORS,
    compute_objective,
    draw_targets,
    make_loss_dataset,
    parametrize_losses,
    predict_means,
    solve_quantile,
)

import cgd
from cgd._solvers.newton import matrix_free, robust

pytestmark = pytest.mark.filterwarnings("error::cgd.SeparationWarning")


def assert_is_minimum(name, model, X, y, weights=None, l2=0.0, tol=1e-8):
    """Assert that no step along one coefficient lowers the objective by the fraction `tol`."""
    lower_bound = compute_objective(name, model, X, y, weights, l2) * (1 - tol)
    perturbed, center = copy.deepcopy(model), np.median(X, axis=0)
    median_deviation = np.median(np.abs(X - center), axis=0)
    steps = np.outer([-1, 1], 10.0 ** np.arange(-5, 1)).ravel()
    assert model.converged_
    for j in range(X.shape[1]):
        for step in steps / (median_deviation[j] or 1):
            change = np.zeros(np.shape(model.coef_))
            np.atleast_2d(change)[-1, j] = step
            perturbed.coef_ = model.coef_ + change
            perturbed.intercept_ = model.intercept_ - change @ center
            with np.errstate(all="ignore"):
                assert not compute_objective(name, perturbed, X, y, weights, l2) < lower_bound


@parametrize_losses
@pytest.mark.parametrize("l2", [0, 0.05])
def test_fit_reaches_minimum_on_unscaled_columns(name, l2, backend):
    X, y = make_loss_dataset(name)
    assert_is_minimum(name, ESTIMATORS[name](l2=l2, backend=backend).fit(X, y), X, y, l2=l2)


@parametrize_losses
@pytest.mark.parametrize("row_count", [300, 40_000])
@pytest.mark.parametrize("data_kind", ["outlier", "large_weight", "rare_column"])
def test_converged_fit_is_within_tol_of_minimum(name, row_count, data_kind):
    (X, y), weights = make_loss_dataset(name, row_count, seed=1), np.ones(row_count)
    if data_kind == "outlier":
        X[1, :2] *= 1e9
    elif data_kind == "large_weight":
        weights[1] = 1e4 * row_count
    else:
        X[:, 0] = np.isin(
            np.arange(row_count),
            [np.flatnonzero(y == v)[1] for v in np.unique(y)[:3]]
            if name in ("logistic", "multinomial", "poisson")
            else np.argsort(y)[-9:],
        )
    assert_is_minimum(name, ESTIMATORS[name]().fit(X, y, weights), X, y, weights)
    for tol in 1e-2, 1e-4:
        assert_is_minimum(
            name, ESTIMATORS[name](tol=tol).fit(X, y, weights), X, y, weights, tol=tol
        )


def test_logistic_fit_reaches_minimum_with_rare_events():
    X, _ = make_loss_dataset("logistic", 60_000)
    y = np.isin(np.arange(len(X)), [5, 1006, 20_001, 30_003, 44_444, 59_001]).astype(int)
    assert_is_minimum("logistic", cgd.LogisticRegression(l2=0).fit(X, y), X, y)


@parametrize_losses
def test_predictions_are_invariant_to_column_shift_and_scale(name):
    X, y = make_loss_dataset(name)
    X_transformed = X * [1e-9, 1e6, -3, 1] + [0, 0, 0, 1e7 * X[:, 3].std()]
    for options in {}, {"l2": "auto"}, {"l2": 0.1, "standardize": True}:
        expected = predict_means(ESTIMATORS[name](**options).fit(X, y), X)
        assert_allclose(
            predict_means(ESTIMATORS[name](**options).fit(X_transformed, y), X_transformed),
            expected,
            atol=1e-5,
        )


@parametrize_losses
@pytest.mark.parametrize("standardize", [False, True])
def test_integer_weights_equal_repeated_rows(name, standardize):
    (X, y), counts = make_loss_dataset(name), np.arange(400) % 4
    model = ESTIMATORS[name](l2=0.01, standardize=standardize)
    expected = predict_means(model.fit(X.repeat(counts, 0), y.repeat(counts)), X)
    assert_allclose(predict_means(model.fit(X, y, counts), X), expected, atol=1e-5)


@parametrize_losses
@pytest.mark.parametrize(
    "options", [{"l2": 0}, {"l2": "auto"}, {"l2": 0.02, "fit_intercept": False}], ids=str
)
def test_predictions_are_invariant_to_storage_format(name, options, monkeypatch):
    X, y = make_loss_dataset(name)
    X = X * (np.random.default_rng(0).random(X.shape) < [0.2, 0.4, 0.8, 1])
    create = ESTIMATORS[name]
    expected = predict_means(create(**options).fit(X, y), X)
    for data in (
        sparse.csr_array(X),
        np.asfortranarray(X),
        pd.DataFrame(X),
        da.from_array(X, chunks=(250, -1)),
    ):
        assert_allclose(predict_means(create(**options).fit(data, y), X), expected, atol=1e-5)
    monkeypatch.setattr(matrix_free, "MAX_FACTORIZED_COLUMNS", 0)
    assert_allclose(
        predict_means(create(**options).fit(sparse.csr_array(X), y), X), expected, atol=2e-3
    )


@parametrize_losses
@pytest.mark.parametrize(
    "options", [{"l2": 0}, {"l2": 0.01}, {"l2": 0, "fit_intercept": False}], ids=str
)
def test_categorical_columns_match_one_hot_fit(name, options):
    X, signal = make_frame()
    y = draw_targets(name, signal / signal.std(), np.random.default_rng(0))
    design, model = encode_one_hot(X).to_numpy(), ESTIMATORS[name](**options).fit(X, y)
    expected = ESTIMATORS[name](**options).fit(design, y)
    assert_allclose(predict_means(model, X), predict_means(expected, design), atol=1e-5)
    assert_is_minimum(name, expected, design, y, l2=options["l2"])


@pytest.mark.parametrize("name", ["logistic", "poisson"])
def test_dask_frame_with_levels_and_offsets_matches_local_fit(name):
    X, signal = make_frame()
    frame = X.assign(
        y=draw_targets(name, signal / signal.std(), np.random.default_rng(0)),
        offset=np.sin(signal),
        g=X.index % 30,
    )
    frame = frame.sort_values("y", ignore_index=True)
    results = []
    for data in frame, dd.from_pandas(frame, npartitions=3):
        model = ESTIMATORS[name](covariance="cluster").fit(
            data[list(X)], data.y, offset=data.offset, groups=data.g
        )
        report, means = (
            model.summary(),
            np.asarray(predict_means(model, data[list(X)], offset=data.offset)),
        )
        score = model.score(data[list(X)], data.y, offset=data.offset)
        results.append([report.coef, report.stderr, report.null_deviance, report.aic, means, score])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("class_count", [2, 4])
def test_wide_sparse_logistic_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    X = sparse.random_array((500, 20_000), density=0.003, rng=rng, format="csr") * 5
    y = np.argmax(X @ rng.normal(size=(20_000, class_count)), axis=1)
    expected = linear_model.LogisticRegression(alpha=1, solver="newton-cg", tol=1e-12).fit(X, y)
    assert_allclose(cgd.LogisticRegression(l2=1 / 500).fit(X, y).coef_, expected.coef_, atol=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_quantile_matches_the_linear_program(seed):
    rng = np.random.default_rng(seed)
    X, y = make_loss_dataset(
        "quantile", int(rng.choice([12, 60, 500, 3000])), int(rng.integers(1, 9)), seed
    )
    if seed % 3 == 1:  # ties
        X, y = np.round(X / X.std(axis=0)), np.round(y) * (rng.random(len(y)) < 0.6)
    quantile, weights = (
        rng.choice([0.01, 0.25, 0.5, 0.9]),
        rng.uniform(0.1, 5, len(y)) ** (seed % 2),
    )
    model = cgd.QuantileRegressor(quantile=quantile).fit(X, y, weights)
    minimum, predictions = solve_quantile(X, y, quantile, weights)
    assert_allclose(
        compute_objective("quantile", model, X, y, weights), minimum, rtol=1e-8, atol=1e-12
    )
    if seed % 3 != 1:
        assert_allclose(model.predict(X), predictions, atol=1e-3)


@pytest.mark.parametrize("kept_rows_factor", [0.4, 0.004])
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_aggregated_rows_give_the_same_quantile(kept_rows_factor, convert, monkeypatch):
    (X, y), weights = make_loss_dataset("quantile", 12_000), np.arange(12_000) % 3
    monkeypatch.setattr(robust, "KEPT_ROWS_FACTOR", kept_rows_factor)
    monkeypatch.setattr(robust, "MIN_AGGREGATED_ROWS", 1000)
    model = cgd.QuantileRegressor(quantile=0.8).fit(
        convert(X), y + X[:, 0] ** 2, weights, offset=X[:, 0] ** 2
    )
    assert_allclose(
        compute_objective("quantile", model, X, y, weights),
        solve_quantile(X, y, 0.8, weights)[0],
        rtol=1e-8,
    )


@pytest.mark.parametrize("epsilon", [1.05, 1.35, 3])
def test_huber_satisfies_optimality_conditions(epsilon):
    X, y = make_loss_dataset("huber", 300)
    X[:, 0] = 1.8e12 + 1e3 * np.argsort(X[:, 0])
    model = cgd.HuberRegressor(epsilon=epsilon).fit(X, y)
    clipped = np.clip((y - model.predict(X)) / model.scale_, -epsilon, epsilon)
    assert_allclose(np.mean(clipped**2), 1, rtol=1e-6)
    assert_allclose(clipped @ (X - X.mean(axis=0)) / X.std(axis=0) / len(y), 0, atol=1e-7)


@pytest.mark.parametrize("estimator", [cgd.HuberRegressor, cgd.QuantileRegressor])
def test_robust_fit_ignores_outlier_size_and_recovers_exact_inliers(estimator):
    X, y = make_loss_dataset("huber")
    moderate_fit, extreme_fit = (
        estimator().fit(X, np.where(np.arange(400) % 10, y, value)) for value in (1e3, 1e13)
    )
    assert_allclose(extreme_fit.predict(X), moderate_fit.predict(X), atol=1e-5)
    exact_targets = X @ (1 / X.std(axis=0))
    for targets in exact_targets, np.where(np.arange(400) % 4, exact_targets, y), np.full(400, 3.0):
        expected = targets if np.ptp(targets) == 0 else exact_targets
        assert_allclose(estimator().fit(X, targets).predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("row_count", [300, 30_000])
@pytest.mark.parametrize("name", ["logistic", "multinomial", "poisson"])
@pytest.mark.parametrize("is_level", [False, True])
def test_quasi_separation_warning_names_column(name, row_count, is_level):
    (X, y), is_flagged = make_loss_dataset(name, row_count, 2), np.arange(row_count) < 12
    y[is_flagged], frame = 0, pd.DataFrame(X, columns=["a", "b"])
    frame["flag"] = (
        np.where(is_flagged, "aa", np.where(frame.index % 2, "bb", "cc"))
        if is_level
        else is_flagged
    )
    with pytest.warns(
        cgd.SeparationWarning, match="by 'flag=aa', so" if is_level else "by 'flag', so"
    ):
        model = ESTIMATORS[name]().fit(frame, y)
    expected = ESTIMATORS[name]().fit(frame[12:], y[12:])
    assert_allclose(
        predict_means(model, frame[12:]), predict_means(expected, frame[12:]), atol=1e-6
    )
    limit = predict_means(model, frame[:12])
    assert_allclose(limit if name == "poisson" else limit[:, 1:], 0, atol=1e-9)
    assert np.isfinite(model.coef_).all()


@pytest.mark.parametrize("seed", range(12))
def test_level_without_one_class_leaves_other_coefficients_exact(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=1500), "level": rng.choice(list("abcd"), 1500)})
    scores = frame[["x"]].to_numpy() * rng.normal(size=5) + rng.gumbel(size=(1500, 5))
    scores[frame.level == "c", 0] = scores[frame.level == "d", 3] = -np.inf
    y = scores.argmax(axis=1)
    with pytest.warns(cgd.SeparationWarning, match="level=c") as warnings:
        model = cgd.LogisticRegression(l2=0).fit(frame, y)
    assert warnings[0].filename == __file__
    assert model.converged_
    assert np.abs(model.coef_).max() < 1e4
    expected = cgd.LogisticRegression(l2=1e-10, tol=1e-12).fit(frame, y)
    assert_allclose(model.predict_proba(frame), expected.predict_proba(frame), atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_completely_separated_classes_converge(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 3))
    y = (X @ rng.normal(size=(3, 4))).argmax(axis=1)
    with pytest.warns(cgd.SeparationWarning):
        model = cgd.LogisticRegression(l2=0).fit(X + 100, y)
    assert model.converged_
    assert_allclose(model.predict_proba(X + 100), y[:, None] == model.classes_, atol=1e-6)


def test_complete_separation_emits_warning_without_penalty():
    X, _ = make_loss_dataset("logistic")
    y = X[:, 2] > np.median(X[:, 2])
    with pytest.warns(cgd.SeparationWarning, match="by 'x2'"):
        model = cgd.LogisticRegression(l2=0).fit(X, y)
    assert_allclose(model.predict_proba(X)[:, 1], y, atol=1e-6)
    assert cgd.LogisticRegression().fit(X, y).converged_


def test_balanced_classes_count_sample_weights():
    (X, y), counts = make_loss_dataset("multinomial"), np.arange(400) % 4
    counts = counts * np.array([1, 5, 2])[y]
    factors = counts.sum() / (3 * np.bincount(y, counts))
    expected = cgd.LogisticRegression(l2=0).fit(X, y, counts * factors[y]).predict_proba(X)
    for class_weight in "balanced", dict(enumerate(factors)):
        model = cgd.LogisticRegression(l2=0, class_weight=class_weight).fit(X, y, counts)
        assert_allclose(model.predict_proba(X), expected, atol=1e-7)


def test_automatic_penalty_does_not_amplify_rare_columns():
    X, y = make_loss_dataset("logistic")
    X[:, 0] *= np.arange(400) % 10 == 0
    scales = np.append(np.sqrt(np.mean(X[::10, 0] ** 2)), X[:, 1:].std(axis=0))
    expected = cgd.LogisticRegression(l2=1 / 400).fit(X / scales, y)
    assert_allclose(cgd.LogisticRegression().fit(X, y).coef_ * scales, expected.coef_, rtol=1e-6)


@parametrize_losses
def test_warm_start_converges_after_reaching_max_iter(name):
    X, y = make_loss_dataset(name)
    with pytest.warns(cgd.ConvergenceWarning, match="max_iter"):
        model = ESTIMATORS[name](max_iter=1, warm_start=True).fit(X, y)
    assert not model.converged_
    assert_is_minimum(name, model.set_params(max_iter=1000).fit(X, y), X, y)


@parametrize_losses
def test_results_are_bitwise_equal_across_thread_counts(name):
    X, y = make_loss_dataset(name, 30_000, 8)
    first, second = (ESTIMATORS[name](n_jobs=n).fit(X, y).coef_ for n in (1, 3))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("estimator", "value", "message"),
    [
        (cgd.PoissonRegressor(), -1, "0 or more.*-1 at row 7"),
        (cgd.GammaRegressor(), 0, "above 0.*row 7"),
        (cgd.GDRegressor(loss="poisson", batch_size=1), -1, "row 7"),
        (cgd.MLPRegressor(loss="gamma"), 0, "row 7"),
        (cgd.HuberRegressor(), np.nan, "row 7"),
        (cgd.LogisticRegression(), 1, "only 1 class: 1"),
        (cgd.TweedieRegressor(power=0.5), 1, "power must be"),
        (cgd.HuberRegressor(epsilon=0.5), 1, "epsilon must be"),
        (cgd.QuantileRegressor(quantile=1), 1, "quantile must be"),
        (cgd.LogisticRegression(class_weight={"a": 2}), 0, "key 'a'"),
    ],
)
def test_invalid_target_or_parameter_raises_value_error(estimator, value, message):
    X, _ = make_loss_dataset("poisson")
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, np.where(np.arange(400) == 7, value, 1))


@parametrize_losses
@pytest.mark.parametrize("row_index", [14, 15])
def test_missing_value_error_names_position_in_large_dataset(name, row_index):
    X, y = make_loss_dataset(name, 20_000)
    X[row_index, 2] = np.nan
    with pytest.raises(ValueError, match=f"row {row_index}, column 2"):
        ESTIMATORS[name]().fit(X, y)
