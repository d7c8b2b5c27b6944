"""partial_fit on ordered and shuffled streams."""

import pickle

import numpy as np
import pytest
from comparison.synthetic import make_correlated
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from support.arrays import assert_close, flatten_parameters
from support.oracles import SUBOPTIMALITY_TOLERANCE, compute_relative_suboptimality
from support.specs import DatasetSpec
from support.streams import fit_in_chunks

import cgd
from cgd._solvers import reservoir


def make_regression(row_count, column_count, density=1.0):
    rng = np.random.default_rng(column_count)
    X = rng.standard_normal((row_count, column_count))
    if density < 1:
        X = sparse.random_array(X.shape, density=density, format="csr", rng=rng)
    y = X @ rng.standard_normal(column_count)
    return X, y + 0.5 * y.std() * rng.standard_normal(row_count)


@pytest.mark.parametrize("column_count", [3, 64, 150])
@pytest.mark.parametrize("options", [{}, {"l2": 0.1, "fit_intercept": False}], ids=str)
def test_default_linear_stream_sorted_by_target_is_exact(column_count, options, backend):
    X, y = make_regression(3000, column_count)
    sample_weight = np.arange(3000) % 4
    model = cgd.GDRegressor(backend=backend, **options)
    fit_in_chunks(model, X, y, 100, sample_weight, order=y.argsort())
    assert compute_relative_suboptimality(model, X, y, sample_weight, **options) < 1e-9
    assert model.n_iter_ == 30


@pytest.mark.parametrize("chunk_size", [3, 200, 2000])
@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 16, "momentum": 0.5}])
@pytest.mark.parametrize("sort_key", ["target", "column"])
def test_automatic_steps_on_sorted_stream_approach_optimum(chunk_size, options, sort_key):
    X, y = make_regression(6000, 4)
    y += X[:, 0] ** 2
    order = (y if sort_key == "target" else X[:, 0]).argsort()
    model = fit_in_chunks(cgd.GDRegressor(random_state=0, **options), X, y, chunk_size, order=order)
    assert compute_relative_suboptimality(model, X, y) < 0.05


def test_wide_sparse_stream_sorted_by_target_approaches_optimum():
    X, y = make_regression(20_000, 1100, density=0.01)
    model = fit_in_chunks(cgd.GDRegressor(random_state=0), X, y, 200, order=y.argsort())
    assert model.score(X, y) > cgd.GDRegressor().fit(X, y).score(X, y) - 0.03


@pytest.mark.parametrize("model", [cgd.GDRegressor(batch_size=1), cgd.MLPRegressor()], ids=str)
def test_stream_whose_coefficients_drift_fits_all_rows(model):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 3))
    y = X[:, 0] * np.linspace(-1, 3, len(X)) + 0.1 * rng.standard_normal(len(X))
    model = fit_in_chunks(clone(model).set_params(random_state=0), X, y, 200)
    assert model.score(X, y) > cgd.LinearRegression().fit(X, y).score(X, y) - 0.03


@pytest.mark.parametrize("model", [cgd.GDRegressor(batch_size=1), cgd.MLPRegressor()], ids=str)
def test_sorted_stream_larger_than_reservoir_approaches_optimum(model, monkeypatch):
    monkeypatch.setattr(reservoir, "ORDERED_CAPACITY", 10_000)
    X, y = make_regression(20_000, 3)
    model = fit_in_chunks(clone(model).set_params(random_state=0), X, y, 100, order=y.argsort())
    assert model._model.reservoir.stored_count <= 10_000
    assert model.score(X, y) > cgd.LinearRegression().fit(X, y).score(X, y) - 0.02


@pytest.mark.parametrize("chunk_size", [20, 180])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_classifier_learns_stream_sorted_by_class(chunk_size, convert):
    X, y = load_digits(return_X_y=True)
    order = np.flatnonzero(np.arange(len(y)) % 4)
    model = cgd.MLPClassifier(random_state=0)
    fit_in_chunks(
        model, convert(X), y, chunk_size, order=order[y[order].argsort()], classes=range(10)
    )
    assert model.score(X[::4], y[::4]) > 0.9


@pytest.mark.parametrize("model", [cgd.GDRegressor(), cgd.MLPRegressor()], ids=str)
def test_sorted_stream_after_fit_retains_earlier_rows(model):
    X, y = make_regression(10_000, 3)
    model = clone(model).set_params(random_state=0).fit(X[:5000], y[:5000])
    fit_in_chunks(model, X, y, 100, order=5000 + y[5000:].argsort()[:2000])
    training_indices = np.append(np.arange(5000), 5000 + y[5000:].argsort()[:2000])
    expected = (
        cgd.LinearRegression()
        .fit(X[training_indices], y[training_indices])
        .score(X[training_indices], y[training_indices])
    )
    assert model.score(X[training_indices], y[training_indices]) > expected - 0.02


@pytest.mark.parametrize(
    "model", [cgd.GDRegressor(), cgd.GDRegressor(batch_size=1), cgd.MLPRegressor(20)], ids=str
)
def test_pickle_of_sorted_stream_excludes_rows_and_resumes(model):
    X, y = make_regression(20_000, 3)
    first_half, second_half = np.split(y.argsort(), 2)
    data = pickle.dumps(
        fit_in_chunks(clone(model).set_params(random_state=0), X, y, 200, order=first_half)
    )
    assert len(data) < 10_000
    assert sum(value.tobytes() in data for value in X[first_half, 0]) <= 3  # extremes and a median
    model = fit_in_chunks(pickle.loads(data), X, y, 200, order=second_half)
    assert model.score(X, y) > cgd.LinearRegression().fit(X, y).score(X, y) - 0.05


@pytest.mark.parametrize("model", [cgd.GDRegressor(batch_size=1), cgd.MLPRegressor(20)], ids=str)
def test_shuffled_stream_is_not_replayed_and_resumes_identically(model):
    X, y = make_regression(8000, 5)
    first_half, second_half = np.split(np.arange(len(y)), 2)
    model = fit_in_chunks(clone(model).set_params(random_state=0), X, y, 50, order=first_half)
    models = model, pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(
        *(flatten_parameters(fit_in_chunks(m, X, y, 50, order=second_half)) for m in models)
    )


def test_numeric_rate_on_sorted_stream_matches_sgd_function():
    X, y = make_regression(2000, 3)
    order = y.argsort()
    model = fit_in_chunks(
        cgd.GDRegressor(learning_rate=0.01, sampling="in_order"), X, y, 100, order=order
    )
    expected = cgd.sgd(X[order], y[order], learning_rate=0.01, epochs=1, sampling="in_order")
    assert_close(flatten_parameters(model), flatten_parameters(expected))


def test_reservoir_copies_reused_input_buffer():
    X, y = make_regression(4000, 3)
    model, buffers = (
        cgd.GDRegressor(batch_size=1, random_state=0),
        (np.empty((100, 3)), np.empty(100)),
    )
    for row_indices in np.split(y.argsort(), 40):
        buffers[0][:], buffers[1][:] = X[row_indices], y[row_indices]
        model.partial_fit(*buffers)
    assert compute_relative_suboptimality(model, X, y) < 0.05


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("chunk_size", [1000, 500_000])
def test_single_partial_fit_pass_reaches_optimum(seed, chunk_size):
    X, y = make_correlated(500_000, 10 + 5 * seed, seed=seed)
    model = fit_in_chunks(cgd.GDRegressor(random_state=0), X, y, chunk_size)
    assert compute_relative_suboptimality(model, X, y) < SUBOPTIMALITY_TOLERANCE


def test_single_row_stream_adapts_column_scaling():
    X, y = make_correlated(6000, 4, correlation=0.5)
    X[:500, 0] = X[0, 0]
    model = fit_in_chunks(cgd.GDRegressor(random_state=0), X, y, 1)
    assert compute_relative_suboptimality(model, X, y) < 0.01


def test_partial_fit_resumes_from_fit():
    X, y = make_correlated(20_000)
    model = cgd.GDRegressor(random_state=0).fit(X[:-50], y[:-50]).partial_fit(X[-50:], y[-50:])
    assert compute_relative_suboptimality(model, X, y) < SUBOPTIMALITY_TOLERANCE


def test_stream_of_small_chunks_accounts_for_rare_large_weights():
    rng = np.random.default_rng(0)
    X, sample_weight = (
        rng.standard_normal((100_000, 1)),
        np.where(rng.random(100_000) < 0.01, 100, 1),
    )
    y, model = X[:, 0] * np.where(sample_weight > 1, 4, 1), cgd.GDRegressor(random_state=0)
    fit_in_chunks(model, X, y, 10, sample_weight)
    assert compute_relative_suboptimality(model, X, y, sample_weight) < 0.05


def test_divergence_detection_spans_partial_fit_calls():
    X, y, _ = DatasetSpec(400, 5).create_arrays()
    stable_model = fit_in_chunks(cgd.GDRegressor(learning_rate=0.15), X, y, 1)
    fit = cgd.sgd(X, y, learning_rate=0.15, epochs=1, sampling="in_order")
    assert_close(flatten_parameters(stable_model), flatten_parameters(fit))
    diverging_model = cgd.GDRegressor(learning_rate=1.5, batch_size="full")
    with pytest.raises(cgd.DivergenceError):
        for _ in range(30):
            diverging_model.partial_fit(X, y)
