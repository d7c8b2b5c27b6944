"""Shuffled Dask frames, and the row pairing check shared by both schedulers."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cgd

X = np.random.default_rng(0).standard_normal((240, 3))
COEF, NAMES = [1.0, 2.0, 3.0], ["a", "b", "c"]
y = X @ COEF
FRAME = pd.DataFrame(X, columns=NAMES).assign(y=y, weight=1 + y**2, key=np.arange(240) % 40)
KEYS = pd.DataFrame({"key": np.arange(40), "z": 0.0})
SHUFFLES = {
    "merge": lambda f: f.merge(dd.from_pandas(KEYS, npartitions=2), on="key", broadcast=False),
    "broadcast": lambda f: f.merge(dd.from_pandas(KEYS, npartitions=2), on="key", broadcast=True),
    "sort": lambda f: f.sort_values("key"),
    "shuffle": lambda f: f.shuffle("key", ignore_index=True),
    "set_index": lambda f: f.set_index("key"),
    "groupby": lambda f: f.groupby("key").mean(split_out=2),
    "drop_duplicates": lambda f: f.drop_duplicates(split_out=2),
}


def check_shuffled_inputs(shuffle):
    frame = shuffle(dd.from_pandas(FRAME, npartitions=3))
    features, model = frame.drop(columns="y")[NAMES], cgd.LinearRegression()
    array = frame[[*NAMES, "y"]].to_dask_array()
    for inputs in (
        (features, frame.y, frame.weight),
        (features, frame.y.repartition(npartitions=1), 2.0),
        (array[:, :3], array[:, 3]),
    ):
        assert_allclose(model.fit(*inputs).coef_, COEF)
    assert cgd.LinearRegression().fit(FRAME[NAMES], y).score(features, frame.y) == pytest.approx(1)
    persisted = frame.persist()
    targets = persisted.y.compute()
    for inputs in (
        (features, targets),
        (features, persisted.y),
        (features, frame.y, np.ones(len(targets))),
        (features.to_dask_array(), frame.y.to_dask_array()),
    ):
        for method in model.fit, model.score:
            try:
                method(*inputs)
            except ValueError as error:
                assert "persist()" in str(error)
            else:
                # The optimizer may give both arrays the same shuffle.
                assert isinstance(inputs[1], da.Array)
                assert_allclose(model.coef_, COEF)
                assert model.score(*inputs) == pytest.approx(1)
    assert_allclose(model.fit(persisted[NAMES].to_dask_array(), targets).coef_, COEF)
