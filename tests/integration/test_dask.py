"""Dask collections on a local cluster of worker processes."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream, wait
from scipy import sparse
from support.arrays import assert_close, flatten_parameters
from support.cluster import start_cluster
from support.dask_pairing import SHUFFLES, check_shuffled_inputs
from support.oracles import compute_relative_suboptimality
from support.specs import DatasetSpec

import cgd

LINEAR_FACTORIES = [
    cgd.LinearRegression,
    cgd.PolynomialRegression,
    lambda: cgd.GDRegressor(tol=1e-14),
]


@pytest.fixture(scope="module", autouse=True)
def client():
    with start_cluster() as client:
        yield client


def get_transferred_bytes(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def create_frame(X, y):
    return pd.DataFrame(X).add_prefix("c").assign(y=y)


@pytest.mark.parametrize("create_estimator", LINEAR_FACTORIES)
@pytest.mark.usefixtures("synchronous_scheduler")
def test_array_fit_is_invariant_to_chunking(create_estimator):
    X, y, sample_weight = DatasetSpec(3000, 5, is_weighted=True, output_count=2).create_arrays()
    sample_weight[1:500] = 0
    lazy = da.from_array(X, ((0, 1, 499, 0, *[250] * 10), (2, 3)))
    expected = flatten_parameters(create_estimator().fit(X, y, sample_weight))
    for targets, weights in (
        (da.from_array(y, (700, 1)), da.from_array(sample_weight, 1100)),
        (y, sample_weight),
    ):
        assert_close(
            flatten_parameters(create_estimator().fit(lazy, targets, weights)), expected, 1e-7
        )


@pytest.mark.parametrize("create_estimator", LINEAR_FACTORIES)
@pytest.mark.usefixtures("synchronous_scheduler")
def test_frame_with_empty_partitions_matches_local_fit(create_estimator):
    X, y, _ = DatasetSpec(3000, 4).create_arrays()
    frame = create_frame(X, y).sort_values("c0", ignore_index=True)
    lazy, frame = dd.from_pandas(frame, npartitions=10), frame[frame.c0 > 0]
    lazy = lazy[lazy.c0 > 0]
    expected = create_estimator().fit(frame.drop(columns="y"), frame.y)
    for targets in lazy.y, lazy.y.repartition(npartitions=3), lazy.y.to_dask_array(), frame.y:
        model = create_estimator().fit(lazy.drop(columns="y"), targets)
        assert model.feature_names_in_.tolist() == ["c0", "c1", "c2", "c3"]
        assert_close(flatten_parameters(model), flatten_parameters(expected), 1e-7)
    predictions = model.predict(lazy.drop(columns="y")).compute()
    assert_close(predictions, expected.predict(frame.drop(columns="y")), 1e-7)


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
@pytest.mark.parametrize("column_count", [2, 12])
@pytest.mark.usefixtures("synchronous_scheduler")
def test_parquet_fit_is_invariant_to_projection_dependent_partitioning(
    filesystem, column_count, tmp_path
):
    X, y, sample_weight = DatasetSpec(3000, 12, is_weighted=True).create_arrays()
    frame = create_frame(X, y).assign(s=sample_weight, note="text")
    dd.from_pandas(frame, npartitions=4).to_parquet(tmp_path)
    files, names = dd.read_parquet(tmp_path, filesystem=filesystem), list(frame)[:column_count]
    assert files.y.optimize().npartitions < files.optimize().npartitions
    frame = files.compute()  # in the order that the files are listed
    for lazy, local in (files, frame), (files[files.c1 > 0], frame[frame.c1 > 0]):
        expected = cgd.LinearRegression().fit(local[names], 2 * local.y, local.s)
        for inputs in (
            (lazy[names], 2 * lazy.y, lazy.s),
            (lazy[names], 2 * lazy.y, local.s),
            (lazy[names], (2 * lazy.y).persist(), lazy.s),
            (lazy[names].to_dask_array(), 2 * lazy.y.to_dask_array(), lazy.s),
            (lazy[names].astype(float), (2 * lazy.y).to_frame(), lazy.s.to_dask_array()),
        ):
            model = cgd.LinearRegression().fit(*inputs)
            assert_close(flatten_parameters(model), flatten_parameters(expected))
        assert_close(expected.predict(lazy[names]).compute(), expected.predict(local[names]))
        score = expected.score(lazy[names], 2 * lazy.y)
        assert score == pytest.approx(expected.score(local[names], 2 * local.y))


@pytest.mark.parametrize("create_estimator", LINEAR_FACTORIES)
def test_weighted_fit_on_cluster_matches_local_fit(create_estimator):
    X, y, sample_weight = DatasetSpec(600, 3, is_weighted=True, output_count=2).create_arrays()
    frame = pd.DataFrame(X).add_prefix("c")
    expected = flatten_parameters(create_estimator().fit(X, y, sample_weight))
    for features in da.from_array(X, ((0, 250, 350), 3)), dd.from_pandas(frame, npartitions=2):
        model = create_estimator().fit(features, da.from_array(y, (400, 2)), sample_weight)
        assert_close(flatten_parameters(model), expected, 1e-7)


def test_distributed_closed_form_matches_local_precision():
    years = np.repeat(np.arange(1950.0, 2020), 30)[:, None]
    y = np.sin(years[:, 0] / 9) + np.cos(np.arange(len(years)))
    expected = cgd.PolynomialRegression(6).fit(years, y)
    actual = cgd.PolynomialRegression(6).fit(da.from_array(years, 100), da.from_array(y, 100))
    np.testing.assert_allclose(flatten_parameters(actual), flatten_parameters(expected), rtol=1e-13)
    np.testing.assert_allclose(actual.coef_stderr_, expected.coef_stderr_, rtol=1e-8)


def test_gd_regressor_converges_on_partitions_sorted_by_feature():
    X, y, _ = DatasetSpec(40_000, 6).create_arrays()
    X = np.cumsum(X, axis=1) * np.logspace(-4, 4, 6) + 50
    order = X[:, 3].argsort()
    X, y = X[order], y[order]
    model = cgd.GDRegressor().fit(da.from_array(X, (5000, -1)), da.from_array(y, 5000))
    assert model.converged_
    assert compute_relative_suboptimality(model, X, y) < 1e-3


@pytest.mark.parametrize("create_estimator", LINEAR_FACTORIES[::2])
def test_sparse_blocks_match_local_fit(create_estimator):
    X, y, _ = DatasetSpec(2000, 30, layout="csr").create_arrays()
    lazy = da.from_array(X.toarray(), (300, -1)).map_blocks(sparse.csr_matrix)
    assert_close(
        flatten_parameters(create_estimator().fit(lazy, y)),
        flatten_parameters(create_estimator().fit(X, y)),
        1e-6,
    )


@pytest.mark.parametrize(
    ("estimator", "max_partition_fraction", "min_score"),
    [
        (cgd.LinearRegression(), 0.1, 0.8),
        (cgd.MLPRegressor(16, max_iter=4, tol=None, random_state=0), 0.25, 0.95),
    ],
    ids=["linear", "network"],
)
def test_dask_fit_uses_all_workers_without_transferring_rows(
    estimator, max_partition_fraction, min_score, client
):
    X = da.random.default_rng(0).standard_normal((200_000, 10), chunks=(25_000, 10)).persist()
    y = (X.sum(axis=1) + X[:, 0] ** 2).persist()
    wait([X, y])
    initial_bytes = get_transferred_bytes(client)
    with get_task_stream(client) as stream:
        estimator.fit(X, y)
    assert len({task["worker"] for task in stream.data if "cgd-" in str(task["key"])}) == 2
    transferred_bytes = get_transferred_bytes(client) - initial_bytes
    assert transferred_bytes < max_partition_fraction * X.nbytes / X.npartitions
    assert estimator.score(X, y) > min_score


def test_failed_fit_releases_its_partitions(client):
    X, y, _ = DatasetSpec(400, 3).create_arrays()
    X[350, 0] = np.nan
    with pytest.raises(ValueError, match="partition 3"):
        cgd.LinearRegression().fit(da.from_array(X, (100, -1)), y)
    client.submit(int).result()  # after which the client has processed each release
    assert not [key for key in client.futures if "cgd-cache" in str(key)]


def test_predictions_on_dask_arrays_are_lazy():
    X, y, _ = DatasetSpec(300, 3).create_arrays()
    fit_parameters = {"max_iter": 2, "tol": None}
    classifier = cgd.MLPClassifier(**fit_parameters).fit(X, np.where(y > 2, "high", "low"))
    models = (
        *(create_estimator().fit(X, y) for create_estimator in LINEAR_FACTORIES),
        cgd.MLPRegressor(**fit_parameters).fit(X, y),
        cgd.least_squares(X, y),
    )
    for predict in classifier.predict, classifier.predict_proba, *(m.predict for m in models):
        lazy = predict(da.from_array(X, ((100, 0, 200), 2)))
        assert isinstance(lazy, da.Array)
        assert lazy.shape == predict(X).shape
        if lazy.dtype.kind == "f":
            assert_close(lazy.compute(), predict(X))
        else:
            np.testing.assert_array_equal(lazy.compute(), predict(X))


def test_refitting_does_not_change_pending_predictions():
    X, y, _ = DatasetSpec(300, 3).create_arrays()
    model = cgd.LinearRegression().fit(X, y)
    expected, lazy = model.predict(X), model.predict(da.from_array(X, 100))
    model.fit(X, -y)
    assert_close(lazy.compute(), expected)


@pytest.mark.parametrize(
    "model", [cgd.GDRegressor(batch_size=32), cgd.GDRegressor(learning_rate=0.1)], ids=str
)
def test_sequential_solver_error_recommends_partial_fit(model):
    with pytest.raises(ValueError, match="partial_fit"):
        model.fit(da.ones((10, 2)), da.ones(10))


def test_invalid_input_error_names_partition_and_position():
    X, y, _ = DatasetSpec(300, 3).create_arrays()
    with pytest.raises(ValueError, match="300 and 299"):
        cgd.LinearRegression().fit(da.from_array(X, 100), da.from_array(y[1:], 100))
    X[150, 2] = np.nan
    frame = dd.from_pandas(create_frame(X, y), npartitions=3)
    with pytest.raises(ValueError, match=r"partition 1: X has .* row 50, column 2 \('c2'\)"):
        cgd.GDRegressor().fit(frame.drop(columns="y"), frame.y)


def test_misaligned_index_raises_and_score_matches_local():
    frame = create_frame(*DatasetSpec(300, 2).create_arrays()[:2])
    lazy, model = dd.from_pandas(frame, npartitions=3), cgd.LinearRegression()
    X = lazy.drop(columns="y")
    score = model.fit(X, lazy.y).score(X, lazy.y)
    assert score == pytest.approx(model.score(frame.drop(columns="y"), frame.y))
    for method in model.fit, model.score:
        for pair in (X.sort_values("c0"), lazy.y), (X, frame.y[::-1]):
            with pytest.raises(ValueError, match="different orders"):
                method(*pair)


@pytest.mark.parametrize("name", ["merge", "set_index"])
def test_peer_to_peer_shuffle_inputs_are_paired_or_raise(name):
    check_shuffled_inputs(SHUFFLES[name])
