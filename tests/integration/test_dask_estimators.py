"""Exact estimators, paths and networks on Dask's local schedulers, against their local fits."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from support.frames import make_frame
from support.losses import ESTIMATORS, draw_targets, make_loss_dataset, predict_means

import cgd
from cgd._reductions.dask import cache

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")


def count_reads(X, row_count):
    reads = []
    blocks = da.from_array(X, (row_count, -1))
    return blocks.map_blocks(lambda block: reads.append(1) or block, meta=X[:0]), reads


def make_nonlinear_dataset(row_count, class_count=0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=row_count)
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [-0.5, 0.5][: class_count - 1])]
    return X * [1, 1e3, 1e-2, 1] + 50, labels if class_count else 100 * y


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("options", [{}, {"l1": 0.01, "standardize": True}], ids=str)
def test_sorted_frame_with_empty_partitions_equals_the_local_fit(name, options):
    X, signal = make_frame(1500)
    X = X[["area", "town", "grade"]]
    y = draw_targets(name, (signal - signal.mean()) / signal.std(), np.random.default_rng(0))
    frame = X.assign(y=y).sort_values("y", ignore_index=True)
    lazy = dd.from_pandas(frame, npartitions=3)
    lazy = dd.concat([lazy, lazy[lazy.area < 0].repartition(npartitions=1)])
    expected, model = ESTIMATORS[name](**options).fit(X, y), ESTIMATORS[name](**options)
    model.fit(lazy[list(X)], lazy.y)
    assert_allclose(predict_means(model, X), predict_means(expected, X), atol=1e-4)
    assert model.score(lazy[list(X)], lazy.y) == pytest.approx(expected.score(X, y), abs=1e-5)


def test_wide_sparse_path_matches_local_path():
    rng = np.random.default_rng(0)
    X = sparse.random_array((200, 2500), density=0.02, format="csr", rng=rng)
    y, model = X[:, :100].sum(axis=1) + 0.1 * rng.normal(size=200), cgd.LinearRegression()
    lazy = da.from_array(sparse.csr_matrix(X), (100, -1), asarray=False)
    paths = [
        cgd.regularization_path(model, features, y, penalties=[0.1, 0.01]) for features in (X, lazy)
    ]
    assert_allclose(paths[1].coef.toarray(), paths[0].coef.toarray(), atol=1e-10)


@pytest.mark.parametrize(
    ("estimator", "max_pass_count"),
    [(cgd.LogisticRegression(), 2), (cgd.GDRegressor(tol=1e-12), 1)],
)
def test_fit_on_data_beyond_memory_takes_few_passes(estimator, max_pass_count, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED_FRACTION", 0)
    X, y = make_loss_dataset("logistic", 80_000)
    lazy, reads = count_reads(X, 20_000)
    model, expected = (
        clone(estimator).fit(lazy, da.from_array(y, 20_000)),
        clone(estimator).fit(X, y),
    )
    assert len(reads) <= 4 * max_pass_count
    assert model.converged_
    assert_allclose(predict_means(model, X), predict_means(expected, X), atol=1e-5)


def test_partitions_that_fit_in_memory_are_read_once():
    X, y = make_loss_dataset("quantile")
    lazy, reads = count_reads(X, 100)
    assert cgd.QuantileRegressor().fit(lazy, y).n_iter_ > 10
    assert len(reads) == 4


@pytest.mark.parametrize(
    "estimator", [cgd.LogisticRegression(), cgd.MLPClassifier(4, tol=0.1)], ids=str
)
def test_frame_with_text_is_read_once(estimator):
    (X, y), reads = make_frame(), []
    X, labels = X[["area", "town"]].astype({"town": object}), y > np.median(y)
    X.loc[:199, "town"] = None
    parts = [X[start : start + 200] for start in range(0, len(X), 200)]
    with dask.config.set({"dataframe.convert-string": False}):
        lazy = dd.from_map(lambda part: reads.append(1) or part, parts, meta=X[:0])
        model = clone(estimator).set_params(max_iter=5000).fit(lazy, labels)
    assert len(reads) == 2 * len(parts)  # once more to count the rows that pair with a local y
    assert model.categories_ == estimator.fit(X, labels).categories_


@pytest.mark.parametrize(
    ("estimator", "read_count"),
    [(cgd.LinearRegression(half_life=50), 1), (cgd.PenaltySearchCV(cgd.LinearRegression()), 2)],
    ids=["half_life", "search, which also gathers y"],
)
def test_row_positions_cost_no_read_of_a_frame(estimator, read_count):
    (X, y), reads = make_frame(), []
    frame = X[["area", "rooms"]].assign(y=y)
    parts = frame[:100], frame[:0], frame[100:]
    lazy = dd.from_map(lambda part: reads.append(1) or part, parts, meta=frame[:0])
    model = clone(estimator).fit(lazy[["area", "rooms"]], lazy.y)
    assert len(reads) == read_count * len(parts)
    assert_allclose(model.coef_, estimator.fit(frame[["area", "rooms"]], y).coef_)


def test_quantile_errors_are_invariant_to_partitioning():
    X, y = make_loss_dataset("quantile", 3000)
    X, y = X[y.argsort()], np.sort(y)
    model = cgd.QuantileRegressor(quantile=0.8).fit(da.from_array(X, ((2700, 300), -1)), y)
    expected = cgd.QuantileRegressor(quantile=0.8).fit(X[::-1], y[::-1])
    assert_allclose(model.coef_stderr_, expected.coef_stderr_, rtol=1e-4)


@pytest.mark.parametrize(("memory_limit", "is_cached"), [(100_000, True), (20_000, False)])
def test_large_partition_is_kept_only_if_all_fit(memory_limit, is_cached, monkeypatch):
    monkeypatch.setattr(cache, "_get_memory_limit", lambda: memory_limit)
    X, y = make_loss_dataset("quantile")
    lazy, reads = count_reads(X, (370, 10, 10, 10))
    model = cgd.QuantileRegressor().fit(lazy, y)
    assert len(reads) == 3 + 2 if is_cached else len(reads) > model.n_iter_
    assert_allclose(model.coef_, cgd.QuantileRegressor().fit(X, y).coef_, atol=1e-5)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_network_score_matches_local_fit(class_count, is_sorted):
    X, y = make_nonlinear_dataset(26_000, class_count)
    estimator = (cgd.MLPClassifier if class_count else cgd.MLPRegressor)(random_state=0)
    row_indices = np.argsort(y[:6000]) if is_sorted else np.arange(6000)
    model = clone(estimator).fit(
        da.from_array(X[row_indices], (2000, -1)), da.from_array(y[row_indices], 2000)
    )
    expected = estimator.fit(X[:6000], y[:6000]).score(X[6000:], y[6000:])
    assert model.converged_
    assert model.score(X[6000:], y[6000:]) > expected - 0.01


def test_heterogeneous_partitions_take_full_batch_steps(backend):
    X, y = make_nonlinear_dataset(90)
    options = {"solver": "sgd", "learning_rate": 0.1, "momentum": 0.5, "l2": 0.01, "tol": None}
    estimator = cgd.MLPRegressor(5, max_iter=5, random_state=0, backend=backend, **options)
    weights = np.random.default_rng(0).uniform(size=90) * (np.arange(90) > 30)
    model = clone(estimator).fit(da.from_array(X, ((30, 0, 50, 10), -1)), y, weights)
    expected = estimator.set_params(batch_size="full").fit(X, y, weights)
    assert_allclose(model.predict(X), expected.predict(X), rtol=1e-9)
    assert_allclose(model.loss_curve_, expected.loss_curve_, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        cgd.MLPRegressor(8, loss="huber"),
        cgd.MLPRegressor(8, loss="poisson", early_stopping=True),
        cgd.MLPRegressor(8, solver="sgd", warm_start=True),
        cgd.MLPClassifier(8, class_weight="balanced"),
    ],
    ids=str,
)
def test_network_fits_frame_with_outlier_and_resumes_locally(estimator):
    X, y = make_frame(2400)
    y = (y - y.mean()) / y.std()
    y = np.where(y > 0, "high", "low") if is_classifier(estimator) else np.exp(y / 2)
    X.loc[7, "area"] = 1e9
    frame = dd.from_pandas(X.assign(y=y), npartitions=2)
    estimator.set_params(max_iter=120, random_state=0)
    model = clone(estimator).fit(frame[list(X)], frame.y)
    expected = estimator.fit(X, y).score(X[10:], y[10:])
    assert model.score(X[10:], y[10:]) > expected - 0.05
    assert_array_equal(model.feature_names_in_, X.columns)
    model = pickle.loads(pickle.dumps(model)).set_params(
        **{"class_weight": None} if is_classifier(model) else {}
    )
    assert model.partial_fit(X[1000:], y[1000:]).score(X[10:], y[10:]) > expected - 0.1


def test_multilabel_float32_network():
    X = np.random.default_rng(0).normal(size=(4000, 3)).astype(np.float32)
    with dask.config.set(scheduler="threads"):
        model = cgd.MLPClassifier(8, tol=0.01, random_state=0)
        model.fit(da.from_array(X, (2000, -1)), da.from_array(X > 0, (2000, -1)))
    assert model.coefs_[0].dtype == np.float32
    assert model.score(X, X > 0) > 0.95


def test_network_errors_name_the_cause():
    X, y = make_nonlinear_dataset(4000)
    lazy = da.from_array(X, (2000, -1))
    with pytest.raises(cgd.DivergenceError, match="learning_rate=1000 is too large"):
        cgd.MLPRegressor(solver="sgd", learning_rate=1e3).fit(lazy, y)
    with pytest.raises(ValueError, match="Pass a Dask collection to fit"):
        cgd.MLPRegressor().partial_fit(lazy, y)
    X[2005, 1] = np.nan
    with pytest.raises(ValueError, match=r"partition 1: .*row 5"):
        cgd.MLPRegressor().fit(da.from_array(X, (2000, -1)), y)
