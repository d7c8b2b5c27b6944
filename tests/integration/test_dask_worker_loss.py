"""Fits on a cluster that loses a worker."""

import os

import dask.array as da
import pytest
from support.arrays import assert_close, flatten_parameters
from support.cluster import start_cluster
from support.specs import DatasetSpec

import cgd


@pytest.fixture(autouse=True)
def client():
    """Each test has its own cluster, because Dask does not always replace a lost worker."""
    with start_cluster() as client:
        yield client


@pytest.mark.parametrize("estimator", [cgd.MLPRegressor(8), cgd.GDRegressor(loss="huber")], ids=str)
def test_iterative_fit_recomputes_lost_cached_partitions(estimator, client):
    X, y, _ = DatasetSpec(8000, 4).create_arrays()
    inputs = da.from_array(X, ((2000, 0, 3000, 3000), -1)), y

    def restart_worker_once(model):
        if model.n_iter_ == 2:
            client.restart_workers([next(iter(client.scheduler_info()["workers"]))])

    estimator.set_params(max_iter=4, tol=None, random_state=0)
    expected = estimator.fit(*inputs).predict(X)
    assert_close(
        estimator.set_params(callback=restart_worker_once).fit(*inputs).predict(X), expected
    )


@pytest.mark.parametrize(
    "create_estimator", [cgd.LinearRegression, lambda: cgd.GDRegressor(tol=1e-14)]
)
def test_fit_recovers_from_worker_failure(create_estimator, tmp_path):
    X, y, _ = DatasetSpec(4000, 4).create_arrays()
    marker = tmp_path / "worker_exited"

    def exit_worker_once(block, block_id=None):
        if block_id[0] == 5 and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    lazy = da.from_array(X, (500, -1)).map_blocks(exit_worker_once, meta=X[:0])
    model = create_estimator().fit(lazy, y)
    assert marker.exists()
    assert_close(flatten_parameters(model), flatten_parameters(create_estimator().fit(X, y)), 1e-7)
