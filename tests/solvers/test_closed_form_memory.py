"""Peak memory, pickle size and size limits of the closed form."""

import functools
import pickle

import dask.array as da
import numpy as np
import pytest
from support import cases
from support.arrays import assert_close
from support.execution import measure_peak_bytes
from support.oracles import compute_objective, compute_rmse, solve_with_lapack
from support.specs import DatasetSpec
from support.streams import fit_in_chunks

import cgd


def test_partial_fit_above_column_limit_raises_value_error():
    with pytest.raises(ValueError, match="GDRegressor"):
        cgd.LinearRegression().partial_fit(np.ones((2, 10_001)), [1, 2])


@pytest.mark.parametrize("l2", [0, 0.1])
def test_wide_fit_allocates_no_gram_matrix(l2):
    X, y, _ = DatasetSpec(30, 60_000).create_arrays()
    model = cgd.LinearRegression(l2=l2)
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 8 * X.nbytes
    negative_gradient = (y - model.predict(X)) @ X / len(y)
    np.testing.assert_allclose(negative_gradient, l2 * model.coef_, atol=1e-12)


def test_polynomial_fit_does_not_materialize_design_matrix():
    X, y, degree = cases.make_poly_memory_case().values()
    model = cgd.PolynomialRegression(degree)
    assert measure_peak_bytes(lambda: model.fit(X, y).predict(X)) < 15e6
    assert compute_rmse(model, X, y) == pytest.approx(0.1, rel=0.03)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_memory_map_is_not_copied(tmp_path, dtype):
    X, y, _ = DatasetSpec(200_000, 50).create_arrays()
    X = X.astype(dtype)
    minimum = compute_objective(X, y, *solve_with_lapack(X, y))
    for order in "CF":
        path, model = tmp_path / f"{order}.npy", cgd.LinearRegression()
        np.save(path, np.asarray(X, order=order))
        mapped = np.load(path, mmap_mode="r")
        assert measure_peak_bytes(functools.partial(model.fit, mapped, y)) < 2e6
        assert compute_objective(X, y, model.coef_, model.intercept_) / minimum - 1 < 1e-12


@pytest.mark.parametrize("method", ["fit", "partial_fit", "dask"])
def test_memory_and_storage_are_linear_in_output_count(method):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((60, 3)), rng.standard_normal((60, 5000))
    model, features = cgd.LinearRegression(), da.from_array(X, (30, -1))
    fit_model = {
        "fit": lambda: model.fit(X, y),
        "partial_fit": lambda: fit_in_chunks(model, X, y, 20),
        "dask": lambda: model.fit(features, y),
    }[method]
    assert measure_peak_bytes(fit_model) < 8 * y.nbytes
    assert len(pickle.dumps(model)) < y.nbytes / 4
    assert_close(model.coef_, np.linalg.lstsq(X - X.mean(axis=0), y)[0].T)
