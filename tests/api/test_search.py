"""Paths and searches against one separate fit for each penalty."""

import pickle
from types import SimpleNamespace

import dask.array
import dask.dataframe
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import metrics, model_selection
from sklearn.base import clone
from support.execution import run_with_tracemalloc
from support.frames import make_frame
from support.losses import (
    LINEAR_ESTIMATORS,
    compute_objective,
    draw_targets,
    make_loss_dataset,
    predict_means,
)
from support.penalties import assert_optimal, solve_lasso

import cgd


def fit_with_penalty(estimator, penalty, l1_ratio, *inputs, **options):
    model = clone(estimator).set_params(l1=penalty * l1_ratio, l2=penalty * (1 - l1_ratio))
    return model.fit(*inputs, **options)


def compute_loss(name, model, X, y, weights):
    if name == "squared":
        return np.average((y - model.predict(X)) ** 2, weights=weights) / 2
    return compute_objective(name, model, X, y, weights)


@pytest.mark.parametrize("name", LINEAR_ESTIMATORS)
@pytest.mark.parametrize("l1_ratio", [1, 0.4, 0])
def test_path_equals_a_loop_of_fits(name, l1_ratio):
    (X, y), estimator = (
        make_loss_dataset(name, column_count=6),
        LINEAR_ESTIMATORS[name](standardize=True),
    )
    path = cgd.regularization_path(estimator, X, y, l1_ratio=l1_ratio, penalties=6)
    for penalty, coef, intercept in zip(path.penalties, path.coef, path.intercept, strict=True):
        if name != "quantile" or penalty < path.penalties[0]:  # intercept is not unique
            model = fit_with_penalty(estimator, penalty, l1_ratio, X, y)
            expected = X @ np.atleast_2d(model.coef_).T + model.intercept_
            assert_allclose(X @ np.atleast_2d(coef).T + intercept, expected, atol=3e-4)
    l1_norms = np.abs(path.coef * X.std(0)).reshape(6, -1).sum(axis=1)
    unpenalized = np.abs(estimator.fit(X, y).coef_ * X.std(0)).sum()
    if l1_ratio:
        assert not l1_norms[0]
        assert fit_with_penalty(estimator, 0.98 * path.penalties[0], l1_ratio, X, y).coef_.any()
        assert path.penalties[-1] == pytest.approx(1e-3 * path.penalties[0])
    else:
        assert l1_norms[0] < 0.03 * unpenalized
        assert l1_norms[-1] == pytest.approx(unpenalized, rel=0.01)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_wide_path_equals_the_homotopy(convert):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 2000)) * (rng.random((120, 2000)) < 0.3)
    y = X[:, :8].sum(axis=1) + rng.normal(size=120)
    path = cgd.regularization_path(cgd.LinearRegression(standardize=False), convert(X), y)
    assert sparse.issparse(path.coef) == (convert is not np.asarray)
    assert path.penalties[-1] == pytest.approx(1e-2 * path.penalties[0])
    for i in 0, 1, 30, 70, 99:
        expected = solve_lasso(X, y, path.penalties[i])[0]
        assert_allclose(sparse.csr_array(path.coef)[i].toarray(), expected, atol=1e-8)


def test_path_on_a_million_columns_stores_only_its_nonzeros():
    rng = np.random.default_rng(0)
    X = sparse.random_array((300, 10**6), density=1e-4, format="csr", rng=rng)
    path, peak_bytes = run_with_tracemalloc(
        lambda: cgd.regularization_path(
            cgd.LinearRegression(), X, rng.normal(size=300), penalties=12
        )
    )
    assert 0 < path.coef.nnz < 12 * 300
    assert peak_bytes < 25 * 8 * 10**6  # 25 float64 vectors of one element per column


SPLITTERS = {
    "contiguous": model_selection.KFold(3),
    "shuffled": model_selection.KFold(4, shuffle=True, random_state=0),
    "overlapping": model_selection.ShuffleSplit(3, test_size=0.4, random_state=0),
    "ordered": model_selection.TimeSeriesSplit(2),
    "grouped": model_selection.GroupKFold(2),
}


@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
@pytest.mark.parametrize(
    ("name", "splitter"),
    [
        *((name, "shuffled") for name in LINEAR_ESTIMATORS),
        *((n, s) for n in ("squared", "poisson") for s in SPLITTERS),
    ],
)
@pytest.mark.parametrize("l1_ratio", [1, 0])
def test_fold_losses_equal_a_loop_of_fits(name, splitter, l1_ratio):
    (X, y), rng = make_loss_dataset(name), np.random.default_rng(0)
    X, weights, groups = X / X.std(0), rng.uniform(0, 3, len(y)), rng.integers(9, size=len(y))
    estimator, cv = LINEAR_ESTIMATORS[name](standardize=False), SPLITTERS[splitter]
    search = cgd.PenaltySearchCV(estimator, l1_ratio=l1_ratio, penalties=[0.1, 1e-3, 0.01], cv=cv)
    search.fit(X, y, weights, groups=groups)
    expected, fold_weights = np.empty(search.cv_losses_.shape), []
    for k, (train, test) in enumerate(cv.split(X, y, groups)):
        fold_weights.append(weights[test].sum())
        for i, penalty in enumerate([0.1, 0.01, 1e-3]):
            model = fit_with_penalty(
                estimator, penalty, l1_ratio, X[train], y[train], weights[train]
            )
            expected[i, k] = compute_loss(name, model, X[test], y[test], weights[test])
    assert_allclose(search.cv_losses_, expected, rtol=1e-9 if name == "squared" else 1e-4)
    assert search.penalty_ == search.penalties_[np.argmin(expected @ fold_weights)]
    best = clone(search.best_estimator_).fit(X, y, weights)
    assert_allclose(predict_means(search, X), predict_means(best, X), rtol=1e-4, atol=1e-4)


def test_grid_and_pooling_use_the_weights():
    rng = np.random.default_rng(13)
    X = rng.normal(size=(90, 8))
    weights = np.where(X[:, 0] > 0.5, 9.0, 1.0) * np.repeat([1, 1, 4], 30)
    y = X[:, :3] @ [1, -1, 0.5] + X[:, 0] ** 2 + rng.normal(size=90)
    estimator = cgd.LinearRegression(standardize=False)
    search = cgd.PenaltySearchCV(estimator, penalties=20, cv=3).fit(X, y, weights)
    max_penalty = np.abs(np.cov(X.T, y, aweights=weights, ddof=0)[-1, :-1]).max()
    assert_allclose(search.penalties_, max_penalty * np.logspace(0, -3, 20), rtol=1e-12)
    best = np.argmin(search.cv_losses_ @ weights.reshape(3, -1).sum(axis=1))
    assert search.penalty_ == search.penalties_[best]
    assert best != search.cv_losses_.mean(axis=1).argmin()
    assert_allclose(search.coef_, solve_lasso(X, y, search.penalty_, weights)[0], atol=1e-10)


@pytest.mark.filterwarnings("ignore:.*level")
@pytest.mark.parametrize("name", ["squared", "gamma"])
@pytest.mark.parametrize("l1_ratio", [0.5, 0])
def test_level_absent_from_fold_gets_the_mean_effect(name, l1_ratio):
    X, y = make_frame()
    X, y = X[["town", "rooms", "grade"]].copy(), np.exp((y - y.mean()) / y.std())
    X.loc[:40, "town"] = "Ripon"
    estimator, cv = LINEAR_ESTIMATORS[name](standardize=False), model_selection.KFold(3)
    search = cgd.PenaltySearchCV(estimator, l1_ratio=l1_ratio, penalties=[0.01], cv=cv).fit(X, y)
    predicted = fit_with_penalty(estimator, 0.01, l1_ratio, X[200:], y[200:]).predict(X[:200])
    expected = metrics.mean_tweedie_deviance(y[:200], predicted, power=2 * (name == "gamma")) / 2
    assert search.cv_losses_[0, 0] == pytest.approx(expected, rel=1e-5)
    assert_array_equal(search.path_.coef[0], search.coef_)
    assert_array_equal(search.path_.feature_names, search.get_feature_names_out())


@pytest.mark.parametrize("name", ["squared", "logistic", "huber"])
@pytest.mark.parametrize("l1_ratio", [1, 0])
def test_search_is_invariant_to_scale_storage_and_thread_count(name, l1_ratio):
    X, y = make_loss_dataset(name, column_count=6)
    X[:, :2] *= np.random.default_rng(0).random((len(X), 2)) < 0.1
    options = {"l1_ratio": l1_ratio, "penalties": 8, "cv": 3}
    searches = [
        cgd.PenaltySearchCV(LINEAR_ESTIMATORS[name](n_jobs=n_jobs), **options).fit(features, y)
        for features, n_jobs in (
            (X, 1),
            (X, 7),
            (sparse.csr_array(X), 2),
            (X * 10.0 ** np.arange(6), 2),
        )
    ]
    assert_array_equal(searches[0].cv_losses_, searches[1].cv_losses_)
    for search in searches[2:]:
        assert_allclose(search.cv_losses_, searches[0].cv_losses_, rtol=1e-4)
    expected = np.sqrt(np.sum(X[:, :2] ** 2, axis=0) / np.count_nonzero(X[:, :2], axis=0))
    assert_allclose(searches[0].path_.scales, np.append(expected, X[:, 2:].std(0)))


@pytest.mark.parametrize("name", ["squared", "logistic"])
def test_dask_search_matches_local_search(name):
    X, y = make_frame()
    frame = X.assign(y=y if name == "squared" else y > np.median(y))
    search = cgd.PenaltySearchCV(LINEAR_ESTIMATORS[name](), penalties=2, cv=2)
    expected = clone(search).fit(X, frame.y)
    frame = dask.dataframe.from_pandas(frame, npartitions=2)
    search.fit(frame[list(X)], frame.y)
    assert_allclose(search.cv_losses_, expected.cv_losses_, rtol=1e-6)
    assert_allclose(predict_means(search, X), predict_means(expected, X), atol=1e-6)


def test_tall_search_reads_each_partition_once():
    (X, y), reads = make_loss_dataset("squared"), []
    blocks = dask.array.from_array(X, (100, -1))
    blocks = blocks.map_blocks(lambda block: reads.append(1) or block, meta=X[:0])
    cgd.PenaltySearchCV(cgd.LinearRegression()).fit(blocks, y)
    assert len(reads) == 4


def test_scorer_gets_the_weights_and_the_offset():
    (X, y), rng = make_loss_dataset("poisson"), np.random.default_rng(0)
    weights, offset = rng.uniform(0.5, 2, (2, len(y)))
    options = {"penalties": 4, "cv": 3, "selection": "one_se"}
    losses = [
        cgd.PenaltySearchCV(cgd.PoissonRegressor(), scoring=scoring, **options)
        .fit(X, y, weights, offset=offset)
        .cv_losses_
        for scoring in (None, "neg_mean_poisson_deviance")
    ]
    assert_allclose(2 * losses[0], losses[1], rtol=1e-9)


@pytest.mark.parametrize("scoring", ["neg_max_error", lambda model, X, y: model.score(X, y)])
def test_scorer_without_weights_is_unweighted(scoring):
    X, y = make_loss_dataset("squared")
    search = cgd.PenaltySearchCV(cgd.LinearRegression(), penalties=3, scoring=scoring)
    with pytest.warns(UserWarning, match="unweighted"):
        losses = search.fit(X, y, np.full(len(y), 2.0)).cv_losses_
    assert_allclose(losses, search.fit(X, y).cv_losses_)


def test_minimum_at_end_of_grid_emits_warning():
    X, y = make_loss_dataset("squared")
    with pytest.warns(UserWarning, match="still falling"):
        cgd.PenaltySearchCV(cgd.LinearRegression(), l1_ratio=0.5).fit(X, 1e3 * y)


def test_one_se_takes_the_largest_penalty_within_one_standard_error():
    search = cgd.PenaltySearchCV(cgd.PolynomialRegression(), selection="one_se")
    losses = search.fit(*make_loss_dataset("squared")).cv_losses_
    means, errors = losses.mean(axis=1), losses.std(axis=1, ddof=1) / 5**0.5
    is_within_error = means <= means.min() + errors[means.argmin()]
    assert (
        search.penalty_
        == search.penalties_[is_within_error].max()
        > search.penalties_[means.argmin()]
    )


def test_best_estimator_resumes_training_after_pickling(capsys):
    X, y = make_loss_dataset("squared")
    search = cgd.PenaltySearchCV(cgd.LinearRegression(), verbose=True).fit(X[:300], y[:300])
    assert "600/600" in capsys.readouterr().err
    model = pickle.loads(pickle.dumps(search)).best_estimator_.partial_fit(X[300:], y[300:])
    assert_allclose(model.coef_, clone(model).fit(X, y).coef_, rtol=1e-9)


@pytest.mark.parametrize("name", ["squared", "logistic"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalties": [1, -2]}, r"penalties\[1\] must be .* not -2"),
        ({"penalties": 0.1}, "penalties must be a count"),
        ({"l1_ratio": 1.5}, "l1_ratio must be a number from 0 to 1"),
        ({"cv": [(range(9), [9]), (range(9), [])]}, "Fold 1 of cv is empty: .* no test row"),
        ({"cv": [([], [1])]}, "Fold 0 of cv is empty: .* no training row"),
        ({"cv": [([1], [400])]}, "Fold 0 of cv must have row indices from 0 to 399"),
        ({"scoring": ["r2", "accuracy"]}, "scoring must be None, one name"),
        ({"estimator": cgd.GDRegressor()}, "estimator must be"),
    ],
)
def test_invalid_parameter_error_names_cause(name, options, message):
    with pytest.raises(ValueError, match=message):
        cgd.PenaltySearchCV(**{"estimator": LINEAR_ESTIMATORS[name]()} | options).fit(
            *make_loss_dataset(name)
        )


def test_fold_errors_name_fold_or_row_of_full_dataset():
    X, y = make_loss_dataset("squared")
    with pytest.raises(ValueError, match="fold 1: y has no row of class True"):
        cgd.PenaltySearchCV(cgd.LogisticRegression(), cv=model_selection.KFold(2)).fit(
            X, np.arange(400) > 300
        )
    X[333, 2] = np.nan
    with pytest.raises(ValueError, match="row 333"):
        cgd.PenaltySearchCV(cgd.LinearRegression()).fit(X, y)


@pytest.mark.parametrize("name", ["squared", "multinomial"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_plots_draw_the_path_and_the_losses(name, convert):
    X, y = make_loss_dataset(name)
    search = cgd.PenaltySearchCV(LINEAR_ESTIMATORS[name](), penalties=5, cv=2).fit(convert(X), y)
    coef = search.path_.coef.toarray() if convert is sparse.csr_array else search.path_.coef
    final_values = [
        line.get_ydata()[-1] for line in cgd.plot.regularization_path(search.path_).lines
    ]
    expected = (coef[-1] * X.std(0)).ravel()
    assert_allclose(sorted(set(final_values) - {0}), np.sort(expected[expected != 0]))
    curve, marker = cgd.plot.cross_validation(search).lines
    assert_allclose(curve.get_ydata(), search.cv_losses_.mean(axis=1))
    assert marker.get_xdata()[0] == search.penalty_


@pytest.mark.parametrize("name", ["squared", "logistic", "multinomial", "poisson"])
def test_path_on_word_counts_is_optimal(name):
    rng = np.random.default_rng(0)
    X = rng.poisson(20 / np.arange(1, 3001) ** 1.3, (300, 3000))[:, rng.permutation(3000)]
    signal = X @ rng.normal(size=3000)
    y, model = (
        draw_targets(name, signal / signal.std(), rng),
        LINEAR_ESTIMATORS[name](standardize=False),
    )
    path = cgd.regularization_path(model, sparse.csr_array(X), y, penalties=30)
    for l1, coef, intercept in zip(
        path.penalties, path.coef.toarray(), path.intercept, strict=True
    ):
        fit = SimpleNamespace(**model.get_params() | {"l1": l1}, coef_=coef, intercept_=intercept)
        assert_optimal(name, fit, X, y, tolerance=1e-3)
    model.set_params(l1=l1, **{} if name == "squared" else {"warm_start": True})
    for _ in range(2):
        assert_optimal(name, model.fit(sparse.csr_array(X), y), X, y, tolerance=1e-3)
