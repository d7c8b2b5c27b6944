"""Interrupts, forks, Python threads, other OpenMP runtimes, memory leaks and imports."""

import _thread
import gc
import importlib.util
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.execution import PROJECT_DIRECTORY, run_python
from support.specs import SHORT_FIT_PARAMETERS, DatasetSpec

import cgd


@pytest.fixture(autouse=True)
def enable_sigint_handler():
    """Install the default SIGINT handler, because background jobs inherit SIG_IGN."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def fit_all_estimators(X, y):
    models = (
        cgd.LinearRegression(),
        cgd.GDRegressor(**SHORT_FIT_PARAMETERS),
        cgd.GDRegressor(batch_size=1, **SHORT_FIT_PARAMETERS),
        cgd.MLPRegressor(20, **SHORT_FIT_PARAMETERS),
    )
    return np.concatenate([model.fit(X, y).predict(X[:9]) for model in models])


@pytest.mark.parametrize(
    "model",
    [
        cgd.GDRegressor(batch_size=1, max_iter=10**9, tol=None),
        cgd.GDRegressor(learning_rate=1e-3, max_iter=10**9, tol=None),
        cgd.MLPRegressor(max_iter=10**9, tol=None),
    ],
    ids=str,
)
def test_keyboard_interrupt_keeps_current_parameters(model):
    X, y, _ = DatasetSpec(20_000, 10).create_arrays()
    timer = threading.Timer(0.01, _thread.interrupt_main)
    model.callback = lambda model: timer.start() if model.n_iter_ == 2 else None
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert model.score(X, y) > 0.8
    assert not model.converged_


def test_keyboard_interrupt_is_delivered_within_epoch():
    X, y, _ = DatasetSpec(400_000, 4).create_arrays()
    model = cgd.MLPRegressor((700, 700), batch_size=1, max_iter=1, tol=None)
    timer = threading.Timer(2, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert model.n_iter_ == 0


FORK_SCRIPT = """
import multiprocessing, numpy as np, cgd
from support import cases, oracles
X, y = cases.make_fit_then_fork_case().values()
def fit_models(_=None):
    sgd_fit = cgd.sgd(X, y, learning_rate=1e-3, epochs=1, random_state=0, n_jobs=2)
    return cgd.least_squares(X, y, n_jobs=2).coef, sgd_fit.coef
expected = fit_models()
with multiprocessing.get_context("fork").Pool(2) as pool:
    np.testing.assert_equal(pool.map_async(fit_models, range(4)).get(120), [expected] * 4)
np.testing.assert_allclose(fit_models()[0], oracles.solve_ols_exactly(X, y)["coef"], 1e-12)
print("done")
"""


def test_fit_in_forked_child_matches_parent():
    assert "done" in run_python("-c", FORK_SCRIPT, cwd=PROJECT_DIRECTORY / "tests")


def test_concurrent_fits_match_sequential_fit():
    X, y, _ = DatasetSpec(40_000, 12).create_arrays()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: fit_all_estimators(X, y), range(8)))
    np.testing.assert_equal(results, [fit_all_estimators(X, y)] * 8)


OTHER_RUNTIMES = {
    "sklearn": "from sklearn.cluster import KMeans; KMeans(3, n_init=1).fit(X)",
    "torch": "import torch; torch.from_numpy(X).exp().sum()",
}


@pytest.mark.parametrize("library", OTHER_RUNTIMES)
@pytest.mark.parametrize("import_order", [1, -1])
def test_fit_is_correct_with_another_openmp_runtime(library, import_order):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    setup_source = "import numpy as np; X = np.random.default_rng(0).random((100_000, 8))"
    fit_source = (
        "import cgd; print(cgd.least_squares(X, X.sum(axis=1), n_jobs=2).coef.sum().round(9))"
    )
    assert (
        run_python(
            "-c",
            "\n".join([setup_source, *[fit_source, OTHER_RUNTIMES[library]][::import_order] * 2]),
        ).split()
        == ["8.0"] * 2
    )


def test_repeated_fits_do_not_leak_memory():
    X, y, _ = DatasetSpec(20, 3).create_arrays()

    def measure_memory_after_fits(repeat_count):
        for _ in range(repeat_count):
            fit_all_estimators(X, y)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    initial_bytes, final_bytes = measure_memory_after_fits(100), measure_memory_after_fits(300)
    tracemalloc.stop()
    assert final_bytes - initial_bytes < 10_000


def test_import_loads_no_optional_or_large_dependencies():
    source = (
        "import sys, cgd; cgd.sgd([1, 2], [1, 2], learning_rate=0.1, epochs=1); print(*sys.modules)"
    )
    assert not {"sklearn", "scipy", "pandas", "matplotlib", "dask", "tqdm"} & set(
        run_python("-c", source).split()
    )


def test_large_fit_runs_after_main_thread_exits():
    source = """
import atexit, threading, numpy as np
from cgd import LinearRegression
X = np.random.default_rng(0).standard_normal((800, 610))
def fit_model():
    print(LinearRegression().fit(X, X[:, 0]).coef_[0].round(6))
threading.Thread(target=lambda: (threading.main_thread().join(), fit_model())).start()
atexit.register(fit_model)
"""
    assert run_python("-c", source).split() == ["1.0", "1.0"]
