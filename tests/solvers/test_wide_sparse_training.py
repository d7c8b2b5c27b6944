"""Training on wide sparse rows, where an update touches only the columns that they store."""

import copy
import pickle

import numpy as np
import pytest
from comparison.synthetic import make_sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.arrays import assert_close, flatten_parameters
from support.streams import fit_in_chunks

import cgd
from cgd._training import column_subset


def fit_first_rows(X, y, row_count):
    return fit_in_chunks(cgd.GDRegressor(random_state=0), X[:row_count], y[:row_count], 100)


def test_single_occurrence_columns_do_not_degrade_test_score():
    X, y = make_sparse(3000, 200_000, 40)
    assert fit_first_rows(X, y, 2000).score(X[2000:], y[2000:]) > -0.05


def test_gathered_predictions_match_coefficients_and_pickle():
    X, y = make_sparse(600, 100_000, 10)
    model = fit_first_rows(X, y, 500)
    actual = model.predict(X[450:])
    assert_allclose(actual, X[450:] @ model.coef_ + model.intercept_, atol=1e-12)
    models = model, pickle.loads(pickle.dumps(model))
    assert_allclose(*(m.partial_fit(X[500:], y[500:]).coef_ for m in models), atol=1e-12)


def test_callback_error_leaves_stream_unchanged():
    X, y = make_sparse(600, 100_000, 10)
    actual, expected = fit_first_rows(X, y, 400), fit_first_rows(X, y, 400)
    with pytest.raises(ZeroDivisionError):
        actual.set_params(callback=lambda _: 1 / 0).partial_fit(X[400:500], y[400:500])
    actual.set_params(callback=None)
    assert_allclose(
        *(m.partial_fit(X[500:], y[500:]).coef_ for m in (actual, expected)), atol=1e-12
    )


def make_word_counts(row_count, column_count=20_000):
    """Return CSR counts with log-uniform column indices, one column of mean 1000, and 2 outputs."""
    rng = np.random.default_rng(0)
    coordinates = (
        np.repeat(np.arange(row_count), 8),
        (column_count ** rng.random(8 * row_count)).astype(int),
    )
    X = sparse.coo_array(
        (rng.integers(1, 4, 8 * row_count) * 1.0, coordinates), (row_count, column_count)
    ).tolil()
    X[:, [77]] = 1000 + rng.standard_normal((row_count, 1))
    X = X.tocsr()
    return X, X @ rng.standard_normal((column_count, 2)) + rng.standard_normal((row_count, 2))


@pytest.mark.parametrize(
    "options", [{}, {"l2": 0.01}, {"batch_size": 8}, {"average": False}], ids=str
)
def test_column_subset_updates_match_full_updates(options, backend, monkeypatch):
    X, y = make_word_counts(450 if backend == "numpy" else 6000)
    sample_weight = np.random.default_rng(1).integers(0, 4, len(y))

    def train_model():
        model = cgd.GDRegressor(random_state=0, backend=backend, **options)
        return fit_in_chunks(model, X, y, len(y) // 15, sample_weight)

    actual = train_model()
    monkeypatch.setattr(column_subset, "MIN_COLUMNS", 10**9)
    expected = train_model()
    for name in "mean", "variance", "column_density":
        values = (getattr(model._model.moments, name) for model in (actual, expected))
        np.testing.assert_allclose(*values, rtol=1e-9)
    # The rate for batches comes from a few power iterations, whose start depends on the columns.
    tolerance = 5e-3 if "batch_size" in options else 1e-4
    assert_close(*(model.predict(X) - y.mean(axis=0) for model in (actual, expected)), tolerance)
    assert_close(actual.loss_curve_, expected.loss_curve_, tolerance)


def test_column_subset_error_names_original_column_and_preserves_coefficients():
    X, y = make_word_counts(200)
    model = cgd.GDRegressor().partial_fit(X[:100], y[:100])
    coef, expected = model.coef_, flatten_parameters(model)
    for invalid_value in np.nan, 1e-170:
        chunk = sparse.csr_array(
            ([invalid_value, 3 * invalid_value], ([0, 1], [19_999] * 2)), (2, X.shape[1])
        )
        with pytest.raises(ValueError, match="column 19999"):
            model.partial_fit(chunk, y[:2])
    np.testing.assert_array_equal(flatten_parameters(model), expected)
    model.partial_fit(0 * X[:1], y[:1]).partial_fit(X[100:], y[100:])
    np.testing.assert_array_equal(coef.ravel(), expected[:-2])


@pytest.mark.parametrize("learning_rate", ["auto", 1e-8])
@pytest.mark.parametrize("column_count", [100, 20_000])
def test_averaging_can_be_enabled_between_partial_fit_calls(learning_rate, column_count):
    X, y = make_word_counts(500, column_count)
    model = cgd.GDRegressor(learning_rate=learning_rate, average=False, random_state=0).partial_fit(
        X, y
    )
    unaveraged = copy.deepcopy(model).partial_fit(X[:1], y[:1])
    model.set_params(average=True).partial_fit(X[:1], y[:1])
    assert_close(model.coef_, unaveraged.coef_)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("batch_size", [7, 600])
def test_lazy_network_updates_match_numpy(solver, batch_size, instruction_set):
    X, y = make_sparse(700, 3000, 3)
    options = {"solver": solver, "batch_size": batch_size, "l2": 0.01, "max_iter": 2, "tol": None}
    actual, expected = (
        cgd.MLPRegressor(5, random_state=0, backend=backend, **options).fit(X, y)
        for backend in ("cython", "numpy")
    )
    assert_allclose(actual.coefs_[0], expected.coefs_[0], atol=1e-9)


def test_lazy_network_updates_do_not_depend_on_thread_count():
    X, y = make_sparse(2000, 20_000, 30)
    options = {"max_iter": 1, "tol": None, "random_state": 0}
    assert_array_equal(*(cgd.MLPRegressor(n_jobs=n, **options).fit(X, y).coefs_[0] for n in (1, 4)))
