"""Pairing of Dask rows and columns, on the threaded scheduler, whose shuffles use the disk."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics import accuracy_score, r2_score
from support.dask_pairing import COEF, FRAME, NAMES, SHUFFLES, X, check_shuffled_inputs, y

import cgd


@pytest.mark.parametrize("shuffle", SHUFFLES.values(), ids=SHUFFLES)
def test_shuffled_inputs_are_paired_or_raise(shuffle):
    check_shuffled_inputs(shuffle)


def test_task_shuffle_inputs_are_paired_or_raise():
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        check_shuffled_inputs(SHUFFLES["sort"])


def test_arrays_share_one_execution_of_their_source():
    rng = np.random.default_rng(0)
    array = da.from_array(np.c_[X, y], (80, -1)).map_blocks(lambda block: rng.permutation(block))
    assert_allclose(cgd.LinearRegression().fit(array[:, :3], array[:, 3]).coef_, COEF)


def test_frames_share_one_execution_with_local_weights():
    frame = dd.from_pandas(FRAME, npartitions=3)
    frame = frame.map_partitions(lambda partition: partition.sample(frac=1, ignore_index=True))
    assert_allclose(cgd.LinearRegression().fit(frame[NAMES], frame.y, np.ones(240)).coef_, COEF)


def create_reordered_frame(frame):
    partitions = [frame.iloc[:100], frame.iloc[100:, ::-1]]
    return dd.from_map(partitions.__getitem__, [0, 1], meta=frame.iloc[:0], enforce_metadata=False)


def test_partition_columns_are_aligned_by_label():
    features, targets = map(create_reordered_frame, (FRAME[NAMES], FRAME[["y", "a"]]))
    for inputs in (features, targets), (features.repartition(npartitions=1), targets):
        model = cgd.LinearRegression().fit(*inputs)
        assert_allclose(model.coef_, [COEF, [1, 0, 0]], atol=1e-12)
        assert model.score(*inputs) == pytest.approx(1)
    assert_allclose(model.predict(features).compute(), FRAME[["y", "a"]])


@pytest.mark.parametrize("argument_index", range(3))
@pytest.mark.parametrize("chunk_size", [None, 2, 80, 100])
def test_masked_values_raise_in_fit_and_score(argument_index, chunk_size):
    inputs = [X, y, np.ones(240)]
    masked = np.ma.masked_array(inputs[argument_index].copy())
    masked[90] = np.ma.masked
    if argument_index == 0:
        inputs[0] = da.from_array(masked, (80, chunk_size or 3))
    else:
        inputs[0] = da.from_array(X, 80)
        inputs[argument_index] = (
            da.from_array(masked, max(chunk_size, 50)) if chunk_size else masked
        )
    model = cgd.LinearRegression().fit(X, y)
    for method in model.fit, model.score:
        with pytest.raises(ValueError, match=r"partition 1: .* missing .* row 10"):
            method(*inputs)


def test_fit_and_score_accept_local_target_forms():
    features = da.from_array(X, ((100, 0, 140), 3))
    for targets in (
        y.tolist(),
        y.astype(object),
        pd.Series(y, dtype="Float64"),
        pl.Series(y),
        pl.DataFrame({"y": y}),
        pa.chunked_array([y]),
        pa.table({"y": y}),
        xr.DataArray(y),
        xr.DataArray(y).chunk(70),
        sparse.coo_array(y[:, None]),
    ):
        model = cgd.LinearRegression().fit(features, targets, 2)
        assert_allclose(model.coef_.ravel(), COEF)
        assert model.score(xr.DataArray(features), targets, 2) == pytest.approx(1)


def test_scores_equal_scikit_learn_metrics():
    features, row_weights = da.from_array(X, ((100, 0, 1, 139), 3)), np.arange(240) // 101
    targets = np.column_stack([1e9 + y**2, np.full(240, 2.0)])
    model = cgd.LinearRegression().fit(X, targets)
    for scored in targets, targets + 1:
        for sample_weight in None, row_weights:
            expected = r2_score(scored, model.predict(X), sample_weight=sample_weight)
            actual = model.score(features, da.from_array(scored, 70), sample_weight)
            assert actual == pytest.approx(expected, rel=1e-9)
    intervals = pd.Series(pd.cut(y, 3))
    for labels in intervals, intervals.astype(str), dd.from_pandas(intervals, npartitions=2):
        local = labels.compute() if dask.is_dask_collection(labels) else labels
        model = cgd.MLPClassifier(3, max_iter=2, tol=None, random_state=0).fit(X, local)
        expected = accuracy_score(
            list(map(str, local)), list(map(str, model.predict(X))), sample_weight=row_weights
        )
        assert model.score(features, labels, row_weights) == pytest.approx(expected)


def test_integer_range_covers_all_partitions():
    offsets = np.repeat(np.arange(3), 80)
    for features, targets in (2**60 + offsets[:, None], offsets), (X, 2**60 + offsets):
        with pytest.raises(ValueError, match="cannot distinguish"):
            cgd.LinearRegression().fit(da.from_array(features, 80), targets)
    features = da.from_array((2**60 + 10**12 * offsets + np.arange(240))[:, None], 80)
    assert cgd.LinearRegression().fit(features, offsets).score(features, offsets) == pytest.approx(
        1
    )
