"""Fitted state under assignment, concurrent calls and inspection."""

import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.validation import validate_data
from support.arrays import assert_close, flatten_parameters
from support.specs import DatasetSpec

import cgd
from cgd._exceptions import NotAvailableError

LINEAR_ESTIMATORS = [cgd.LinearRegression(), cgd.GDRegressor(), cgd.GDRegressor(batch_size=8)]
parametrize_linear = pytest.mark.parametrize("estimator", LINEAR_ESTIMATORS, ids=str)


@pytest.fixture
def short_switch_interval():
    """Switch threads often: more interleavings, and less waiting for the GIL."""
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(previous_interval)


@parametrize_linear
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("output_count", [0, 2])
def test_assigned_coefficients_reach_predictions_and_pickles(estimator, method, output_count):
    X, y, _ = DatasetSpec(200, 3, output_count=output_count).create_arrays()
    model = getattr(clone(estimator), method)(X, y)
    coef = 2 * model.coef_
    model.coef_ *= 2
    model.intercept_ = 1.0
    model.coef_[..., 0] = coef[..., 0] = 7
    for restored in model, pickle.loads(pickle.dumps(model)):
        assert_close(restored.predict(X), X @ coef.T + 1)


@parametrize_linear
def test_invalid_assignment_leaves_model_unchanged(estimator):
    X, y, _ = DatasetSpec(200, 3).create_arrays()
    model = clone(estimator).fit(X, y)
    expected = model.predict(X)
    for name, value in ("coef_", [1, 2]), ("coef_", [1, 2, np.nan]), ("intercept_", [1, 2]):
        with pytest.raises(ValueError, match=name):
            setattr(model, name, value)
    np.testing.assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_numeric_rate_resumes_from_assigned_coefficients(is_in_place):
    X, y, _ = DatasetSpec(50, 3).create_arrays()
    options = {"learning_rate": 0.01, "sampling": "in_order"}
    model = cgd.GDRegressor(**options).partial_fit(X, y)
    if is_in_place:
        model.coef_[:] = [1, 2, 3]
    else:
        model.coef_ = [1, 2, 3]
    initial_values = {"initial_coef": [1, 2, 3], "initial_intercept": model.intercept_}
    expected = cgd.sgd(X, y, epochs=1, **initial_values, **options)
    assert_close(flatten_parameters(model.partial_fit(X, y)), flatten_parameters(expected))


@pytest.mark.parametrize("estimator", [*LINEAR_ESTIMATORS, cgd.MLPRegressor(8)], ids=str)
@pytest.mark.usefixtures("short_switch_interval")
def test_predict_during_partial_fit_uses_a_complete_model(estimator):
    X = np.random.default_rng(0).normal(1000, 100, (30_000, 5))
    y = X.sum(axis=1)
    model = clone(estimator).partial_fit(X, y)
    thread = threading.Thread(target=lambda: [model.partial_fit(X, y) for _ in range(5)])
    thread.start()
    errors = [0.0]
    while thread.is_alive():
        errors.append(abs(model.predict(X[:1])[0] - y[0]))
    assert max(errors) < 0.5 * y.std()


@pytest.mark.parametrize("estimator", [*LINEAR_ESTIMATORS, cgd.MLPRegressor(8)], ids=str)
def test_concurrent_partial_fit_counts_every_chunk(estimator):
    X, y, _ = DatasetSpec(100_000, 10).create_arrays()
    model = clone(estimator)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: model.partial_fit(X[start::20], y[start::20]), range(20)))
    if isinstance(model, cgd.LinearRegression):
        assert model.summary().rows == len(X)
    else:
        assert (model.n_iter_, model._model.history.row_count) == (20, len(X))


@pytest.mark.parametrize("estimator", [*LINEAR_ESTIMATORS, cgd.MLPRegressor(8)], ids=str)
def test_first_chunk_may_have_zero_weight(estimator):
    X, y, _ = DatasetSpec(200, 3).create_arrays()
    model = clone(estimator).partial_fit(X, y, np.zeros(200))
    assert not hasattr(model, "n_features_in_")
    assert model.partial_fit(X, y).n_features_in_ == 3


def test_source_of_every_public_class_can_be_inspected():
    for name in set(cgd.__all__) - {"plot"}:
        assert name in inspect.getsource(getattr(cgd, name))


def test_modified_coefficients_are_used_until_partial_fit():
    X, y, _ = DatasetSpec(60, 3).create_arrays()
    expected = cgd.LinearRegression().fit(X, y)
    mutated, assigned = (cgd.LinearRegression().fit(X[:40], y[:40]) for _ in range(2))
    mutated.summary()
    mutated.coef_[:] = 1, 2, 3
    assigned.coef_ = [1, 2, 3]
    for model in mutated, assigned, pickle.loads(pickle.dumps(mutated)):
        assert_close(model.predict(X), X @ [1, 2, 3] + model.intercept_)
        with pytest.raises(NotAvailableError, match="modified"):
            model.summary()
        assert not hasattr(model, "coef_stderr_")
        assert_close(model.partial_fit(X[40:], y[40:]).summary().t, expected.summary().t)


@pytest.mark.parametrize("degree", [1, 2])
def test_polynomial_coefficients_are_read_only(degree):
    X, y, _ = DatasetSpec(60, 3, output_count=2).create_arrays()
    model = cgd.PolynomialRegression(degree).fit(X, y)
    expected = flatten_parameters(model)
    for array in model.coef_, model.intercept_, pickle.loads(pickle.dumps(model)).coef_:
        with pytest.raises(ValueError, match="read-only"):
            array *= 2
    with pytest.raises(AttributeError):
        model.coef_ = 2 * model.coef_
    np.testing.assert_array_equal(flatten_parameters(model), expected)


@pytest.mark.parametrize("estimator", [cgd.MLPRegressor, cgd.GDRegressor])
@pytest.mark.usefixtures("short_switch_interval")
def test_concurrent_predict_uses_committed_model(estimator):
    X = np.random.default_rng(0).normal(1000, 100, (30_000, 5))
    model = estimator(random_state=0).partial_fit(X, X.sum(axis=1))
    expected = {model.predict(X[:1])[0]}
    model.callback = lambda model: expected.add(model.predict(X[:1])[0])
    thread = threading.Thread(target=model.partial_fit, args=(X, X.sum(axis=1)))
    thread.start()
    actual = set()
    while thread.is_alive():
        actual.add(model.predict(X[:1])[0])
    assert actual <= expected


def test_subclass_can_call_validate_data():
    class Validating(cgd.LinearRegression):
        def fit(self, X, y):
            return super().fit(*validate_data(self, X, y))

    X, y, _ = DatasetSpec(60, 3).create_arrays()
    model = Validating().fit(X, y)
    assert model.fit(X[:, :2], y).n_features_in_ == 2
    assert_close(model.coef_, cgd.LinearRegression().fit(X[:, :2], y).coef_)
