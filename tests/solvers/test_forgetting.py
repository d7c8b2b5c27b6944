"""half_life, against a fit with each row's final weight."""

import pickle

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.frames import make_frame
from support.losses import make_loss_dataset

import cgd


def compute_weights(row_count, half_life):
    return 0.5 ** (np.arange(row_count)[::-1] / half_life)


@pytest.mark.parametrize(
    "options", [{}, {"fit_intercept": False}, {"degree": 2}, {"l2": 0.1}, {"l1": 0.02}], ids=str
)
@pytest.mark.parametrize("has_levels", [False, True])
def test_any_chunking_equals_the_weighted_fit(options, has_levels, backend):
    (X, y), rng = make_frame(), np.random.default_rng(0)
    X = X[["area", "rooms", "town", "grade"] if has_levels else ["area", "rooms"]]
    weights = rng.uniform(0, 2, len(y)) * (np.arange(len(y)) // 50 != 9)
    options = {"degree": 1, "backend": backend} | options
    expected = cgd.PolynomialRegression(**options).fit(X, y, weights * compute_weights(600, 40))
    stream = cgd.PolynomialRegression(half_life=40, **options)
    for row_indices in np.split(np.arange(600), [1, 2, 30, 30, 450, 500, 501, 599]):
        stream = pickle.loads(
            pickle.dumps(
                stream.partial_fit(X.iloc[row_indices], y[row_indices], weights[row_indices])
            )
        )
    batch_model = cgd.PolynomialRegression(half_life=40, **options).fit(X, y, weights)
    for model in stream, batch_model:
        assert_allclose(model.predict(X), expected.predict(X), rtol=1e-8, atol=1e-9)


def test_dask_equals_the_weighted_fit():
    X, y = make_loss_dataset("squared")
    expected = cgd.LinearRegression().fit(X, y, compute_weights(400, 30)).coef_
    frame = dask.dataframe.from_pandas(pd.DataFrame(X).add_prefix("x").assign(y=y), npartitions=3)
    for inputs in (dask.array.from_array(X, (70, -1)), y), (frame.drop(columns="y"), frame.y):
        assert_allclose(cgd.LinearRegression(half_life=30).fit(*inputs).coef_, expected, rtol=1e-9)


def test_long_drifting_stream_stays_exact_in_constant_memory():
    """After 20,000 half-lives, with a timestamp, a column that stops and a level that stops."""
    rng, model, sizes = np.random.default_rng(0), cgd.LinearRegression(half_life=10), []
    for i in range(400):
        time, x = 1.7e9 + 500 * i + np.arange(500), rng.normal(size=500)
        labels = rng.choice(list("bc" if i else "abc"), 500)
        X = pd.DataFrame({"time": time, "x": x, "old": x**2 * (i == 0), "level": labels})
        y = 1e-3 * time + np.sin(i) * x + (labels == "b") + 0.1 * rng.normal(size=500)
        sizes.append(len(pickle.dumps(model.partial_fit(X, y))))
    recent = X[["time", "x", "level"]]
    expected = cgd.LinearRegression().fit(recent, y, compute_weights(500, 10)).predict(recent)
    assert_allclose(model.predict(X), expected, rtol=0, atol=1e-6)
    assert np.isfinite(model.coef_).all()
    assert sizes[-1] < sizes[1] + 100


def test_zero_weight_rows_count_toward_decay():
    model = cgd.LinearRegression(half_life=1, fit_intercept=False).partial_fit([[1]], [8])
    model.partial_fit([[1], [1]], [0, 0], [0, 0]).partial_fit([[1]], [0])
    assert model.coef_ == pytest.approx(1 / (1 + 1 / 8))


def test_invalid_half_life_and_inference_name_the_cause():
    X, y = make_loss_dataset("squared")
    with pytest.raises(ValueError, match="half_life must be a number above 0"):
        cgd.LinearRegression(half_life=0).fit(X, y)
    with pytest.raises(cgd.NotAvailableError, match="under half_life"):
        cgd.LinearRegression(half_life=50).partial_fit(X, y).summary()


def test_level_that_is_long_absent_keeps_its_effect():
    X = pd.DataFrame({"level": ["old"] * 50 + ["x", "z"] * 2500})
    y, stream = X.level.map({"old": 5.0, "x": 0.0, "z": 2.0}), cgd.LinearRegression(half_life=10)
    for row_indices in np.array_split(np.arange(len(X)), 20):
        stream.partial_fit(X.iloc[row_indices], y.iloc[row_indices])
    for model in stream, cgd.LinearRegression(half_life=10).fit(X, y):
        assert model.predict(X[:1]) == pytest.approx(5)


def test_robust_errors_equal_those_of_the_weighted_fit():
    X, y = make_loss_dataset("squared")
    model = pickle.loads(
        pickle.dumps(cgd.LinearRegression(half_life=90, covariance="HC3").fit(X, y))
    )
    expected = cgd.LinearRegression(covariance="HC3").fit(X, y, compute_weights(400, 90))
    assert_allclose(model.coef_stderr_, expected.coef_stderr_)


@pytest.mark.parametrize("options", [{"degree": 1}, {"degree": 2}], ids=str)
@pytest.mark.parametrize("has_levels", [False, True])
@pytest.mark.parametrize("shifted", ["area", "y"])
@pytest.mark.parametrize(("old_row_count", "chunk_count"), [(30, 60), (800, 1)])
def test_forgotten_rows_at_a_large_offset_cost_no_digits(
    options, has_levels, shifted, old_row_count, chunk_count, backend
):
    rng, columns = np.random.default_rng(0), ["area", "level"][: 1 + has_levels]
    frame = pd.DataFrame({"area": rng.normal(size=1400), "level": np.tile(["a", "b"], 700)})
    frame["y"] = 2 * frame.area + (frame.level == "b") + 0.1 * rng.normal(size=1400)
    frame.loc[: old_row_count - 1, shifted] += 1e9
    stream = cgd.PolynomialRegression(half_life=2, backend=backend, **options)
    for row_indices in np.array_split(np.arange(1400), chunk_count):
        stream.partial_fit(frame.loc[row_indices, columns], frame.y[row_indices])
    X, y = frame[columns][-200:], frame.y[-200:]
    expected = cgd.PolynomialRegression(**options).fit(X, y, compute_weights(200, 2))
    assert_allclose(stream.predict(X), expected.predict(X), rtol=0, atol=1e-11)


@pytest.mark.parametrize(("degree", "factor"), [(1, 1e45), (3, 1e18), (5, 1e12)])
def test_forgotten_rows_in_much_larger_units_have_no_effect(degree, factor):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5200, 1))
    y = 2 * X[:, 0] + 0.1 * rng.normal(size=5200)
    X[:200] *= factor
    expected = cgd.PolynomialRegression(degree).fit(X[-900:], y[-900:], compute_weights(900, 10))
    assert_allclose(cgd.PolynomialRegression(degree, half_life=10).fit(X, y).coef_, expected.coef_)
