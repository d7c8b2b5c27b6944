"""Thread count selection, thread-invariant results and the floating-point mode."""

import os

import numpy as np
import pytest
from support.execution import run_python
from support.specs import SHORT_FIT_PARAMETERS, DatasetSpec
from threadpoolctl import threadpool_limits

import cgd
from cgd._backends import machine

LARGE_DATASET_SPECS = [
    DatasetSpec(60_000, 9),
    DatasetSpec(20_000, 37, "float32", "F", True, 2),
    DatasetSpec(2500, 400, is_weighted=True),
    DatasetSpec(20_000, 200, layout="csr"),
    DatasetSpec(3000, 300, output_count=9),
    DatasetSpec(6000, 1500, "float32", "csr64", output_count=3),
]


@pytest.mark.parametrize("spec", LARGE_DATASET_SPECS, ids=str)
def test_results_are_bitwise_equal_across_thread_counts(spec, instruction_set):
    X, y, sample_weight = spec.create_arrays()
    descent_options = {"learning_rate": 1e-4, "epochs": 2, "sample_weight": sample_weight}

    def generate_results(n_jobs):
        coef = np.ones((*y.shape[1:], spec.column_count), spec.dtype)
        yield cgd.sum_squared_error(X, y, coef, sample_weight=sample_weight, n_jobs=n_jobs)
        yield cgd.gradient(X, y, coef, sample_weight=sample_weight, n_jobs=n_jobs)[0]
        yield cgd.batch_gd(X, y, **descent_options, n_jobs=n_jobs).coef
        for batch_size in 1, 32, 1024:
            fit = cgd.minibatch_gd(
                X, y, **descent_options, batch_size=batch_size, random_state=0, n_jobs=n_jobs
            )
            yield from (fit.coef, fit.loss_curve)
        yield cgd.least_squares(X, y, sample_weight=sample_weight, n_jobs=n_jobs).coef
        yield cgd.least_squares(X[:, :3], y, degree=4, n_jobs=n_jobs).coef
        for model in (
            cgd.GDRegressor(**SHORT_FIT_PARAMETERS),
            cgd.GDRegressor(batch_size=4, l2=0.1, **SHORT_FIT_PARAMETERS),
            cgd.MLPRegressor((40, 30), **SHORT_FIT_PARAMETERS),
            cgd.MLPRegressor((30,), solver="sgd", batch_size=700, **SHORT_FIT_PARAMETERS),
            cgd.MLPRegressor(
                (30,), solver="sgd", momentum=0, batch_size=20, **SHORT_FIT_PARAMETERS
            ),
        ):
            model.set_params(n_jobs=n_jobs).fit(X, y, sample_weight)
            yield from (model.predict(X), model.loss_curve_)

    for expected, with_two_threads, with_three_threads in zip(
        generate_results(1), generate_results(2), generate_results(3), strict=True
    ):
        np.testing.assert_array_equal(expected, with_two_threads)
        np.testing.assert_array_equal(expected, with_three_threads)


def test_fit_preserves_subnormal_mode():
    X, y, _ = DatasetSpec(5000, 40).create_arrays()
    cgd.MLPRegressor(n_jobs=2, **SHORT_FIT_PARAMETERS).fit(X, y)
    subnormals = np.full((200_000, 1), 5e-324)
    assert (subnormals * 2).all()
    assert cgd.Fit(np.array([2.0]), 0.0).predict(subnormals, n_jobs=2).all()


def test_thread_count_respects_threadpoolctl_and_environment():
    with threadpool_limits(1):
        assert machine.count_usable_threads() == 1
    assert "threads: 1" in run_python("-c", "import cgd; cgd.show_config()", OMP_NUM_THREADS="1")


@pytest.mark.parametrize(
    "source",
    [
        "import cgd, threadpoolctl\nwith threadpoolctl.threadpool_limits(1): cgd.show_config()",
        "import cgd, os; os.environ['OMP_NUM_THREADS'] = '1'; cgd.show_config()",
        "import cgd, os; os.environ['LOKY_MAX_CPU_COUNT'] = '1'; cgd.show_config()",
        "import os; os.environ['OMP_THREAD_LIMIT'] = '1'; import cgd; cgd.show_config()",
    ],
)
def test_thread_limit_applies_to_first_call(source):
    assert "threads: 1\n" in run_python("-c", source)


requires_two_cores = pytest.mark.skipif(
    machine.count_usable_threads() < 2 or not hasattr(os, "sched_setaffinity"),
    reason="requires OpenMP, two cores and sched_setaffinity",
)
AFFINITY_SCRIPT = """
import os, cgd
cores = sorted(os.sched_getaffinity(0))
for core_count in 1, 2, 1:
    os.sched_setaffinity(0, cores[:core_count])
    print(cgd._backends.machine.count_usable_threads())
"""


@requires_two_cores
def test_thread_binding_does_not_reduce_thread_count():
    variables = {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    assert "threads: 2\n" in run_python("-c", "import cgd; cgd.show_config()", **variables)


@requires_two_cores
def test_thread_count_follows_affinity_changes():
    assert run_python("-c", AFFINITY_SCRIPT).split() == ["1", "2", "1"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, machine.MAX_THREADS),
        ({"cpu.max": "max 100000\n"}, machine.MAX_THREADS),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "1\n"}, machine.MAX_THREADS),
    ],
)
def test_cpu_quota_is_read_from_cgroup(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_DIRECTORY", tmp_path)
    assert machine._read_cpu_quota.__wrapped__() == expected
