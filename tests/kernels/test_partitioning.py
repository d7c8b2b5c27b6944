"""Partition counts, and equal results when the thread count exceeds the core count."""

import numpy as np
import pytest
from comparison.synthetic import make_gaussian, make_sparse
from numpy.testing import assert_array_equal
from support.specs import SHORT_FIT_PARAMETERS

import cgd
from cgd._backends import machine

CALLS = {
    "gradient": lambda X, y, n_jobs: cgd.gradient(X, y, np.ones(X.shape[1]), n_jobs=n_jobs)[0],
    "sgd": lambda X, y, n_jobs: (
        cgd.sgd(X, y, learning_rate=1e-4, epochs=2, random_state=0, n_jobs=n_jobs).coef
    ),
    "mini-batch": lambda X, y, n_jobs: (
        cgd.GDRegressor(batch_size=8, n_jobs=n_jobs, **SHORT_FIT_PARAMETERS).fit(X, y).coef_
    ),
    "ridge": lambda X, y, n_jobs: cgd.LinearRegression(l2=0.1, n_jobs=n_jobs).fit(X, y).coef_,
    "network": lambda X, y, n_jobs: (
        cgd.MLPRegressor(32, n_jobs=n_jobs, **SHORT_FIT_PARAMETERS).fit(X, y).coefs_[0]
    ),
}


@pytest.mark.parametrize(("column_count", "expected"), [(32_768, 64), (131_072, 64), (10**6, 8)])
def test_wide_pass_has_many_partitions(column_count, expected):
    assert machine.load_runtime().count_partitions(10**6, 160, column_count) == expected


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_results_are_equal_with_more_threads_than_cores(call, is_sparse):
    X, y = make_sparse(20_000, 5000, 40) if is_sparse else make_gaussian(8000, 330)
    expected = call(X, y, 1)
    for thread_count in 16, 64:
        assert_array_equal(call(X, y, thread_count), expected)
