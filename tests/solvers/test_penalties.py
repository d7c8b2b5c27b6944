"""L1 penalties, sign constraints and standardization, against exact oracles."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.preprocessing import PolynomialFeatures
from support.frames import encode_one_hot, make_frame
from support.losses import (
    LINEAR_ESTIMATORS,
    compute_objective,
    draw_targets,
    make_loss_dataset,
    predict_means,
)
from support.penalties import assert_optimal, solve_lasso

import cgd
from cgd._backends import get_backend

SMOOTH_LOSSES = [name for name in LINEAR_ESTIMATORS if name != "quantile"]


def make_correlated_dataset(name, row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)) + 0.5 * rng.normal(size=(row_count, 1))
    X *= rng.random(X.shape) < 0.4
    return X, draw_targets(name, X[:, 3:9] @ rng.normal(size=6), rng)


@pytest.mark.parametrize("seed", range(12))
def test_kernel_meets_the_optimality_conditions(seed, instruction_set):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.integers(2, 90, 2)
    X = rng.normal(size=(row_count, column_count)) + 3 * rng.normal(size=(row_count, 1))
    X = X[:, rng.integers(column_count, size=column_count)]
    X *= 10.0 ** rng.integers(-2, 3, column_count)
    y, w = rng.normal(size=row_count), np.zeros(column_count)
    kernel, gradient = get_backend("cython", 1).create_coordinate_kernel(X.T @ X), y @ X
    norms = np.linalg.norm(X, axis=0)
    for l1, l2 in (0.3, 0), (0.01, 0), (0.02, 0.1), (1e-4, 0):
        costs = np.array([l2 * norms**2, l1 * norms, l1 * norms + [0, np.inf][seed % 2]])
        assert kernel.minimize(gradient, w, costs, 0.0)
        negative_gradient = (y - X @ w) @ X - costs[0] * w
        assert_allclose((negative_gradient / norms)[w != 0], l1 * np.sign(w[w != 0]), atol=1e-9)
        assert (
            np.maximum(negative_gradient - costs[1], -negative_gradient - costs[2]) < 1e-9 * norms
        ).all()


@pytest.mark.parametrize("l1", [0.3, 1e-2, 1e-6])
@pytest.mark.parametrize("shape", [(200, 30), (30, 200), (25, 1500)])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_lasso_equals_the_homotopy(shape, l1, convert, backend):
    X, y = make_correlated_dataset("squared", *shape)
    weights = np.random.default_rng(1).uniform(0.2, 3, len(y))
    model = cgd.LinearRegression(l1=l1, backend=backend).fit(convert(X), y, weights)
    coef, intercept = solve_lasso(X, y, l1, weights)
    assert_array_equal(model.coef_ != 0, np.abs(coef) > 1e-12)
    assert_allclose(np.append(model.coef_, model.intercept_), [*coef, intercept], atol=1e-8)


def test_small_penalty_on_wide_data_finds_the_support():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 3000))
    model = cgd.LinearRegression(l1=1e-8).fit(X, X[:, :6] @ np.arange(1.0, 7))
    assert_allclose(model.coef_, np.pad(np.arange(1.0, 7), (0, 2994)), atol=1e-7)


@pytest.mark.parametrize("shape", [(200, 30), (2000, 1100)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_positive_equals_nnls(shape, fit_intercept):
    X, y = make_correlated_dataset("squared", *shape)
    model = cgd.LinearRegression(positive=True, fit_intercept=fit_intercept).fit(X, y)
    expected = optimize.nnls(X - X.mean(0) * fit_intercept, y - y.mean() * fit_intercept)[0]
    assert_allclose(model.coef_, expected, atol=1e-9)
    assert_array_equal(model.coef_ == 0, expected == 0)


@pytest.mark.parametrize("name", SMOOTH_LOSSES)
@pytest.mark.parametrize("shape", [(300, 12), (150, 1100)])
@pytest.mark.parametrize(
    "options",
    [
        {"l1": 0.03},
        {"l1": 0.02, "l2": 0.05, "standardize": True},
        {"l1": 0.03, "positive": True, "fit_intercept": False},
        {"l2": 0.1, "positive": True},
    ],
    ids=str,
)
def test_solution_meets_the_optimality_conditions(name, shape, options):
    X, y = make_correlated_dataset(
        name, shape[0], shape[1] if name == "squared" else min(shape[1], 250)
    )
    weights = np.random.default_rng(1).integers(0, 4, len(y)).astype(float)
    if name == "huber" and shape[1] > shape[0]:  # a weaker penalty gives a scale of 0
        options = options | {"l1": 0.2}
    for features in X, sparse.csr_array(X):
        assert_optimal(
            name, LINEAR_ESTIMATORS[name](**options).fit(features, y, weights), X, y, weights, 1e-3
        )


@pytest.mark.parametrize("name", SMOOTH_LOSSES)
def test_standardized_l1_is_optimal_on_unscaled_columns(name, backend):
    X, y = make_loss_dataset(name, column_count=24)
    model = LINEAR_ESTIMATORS[name](l1=0.03, standardize=True, backend=backend).fit(X, y)
    assert_optimal(name, model, X, y)
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size


@pytest.mark.parametrize("shape", [(200, 10), (60, 300), (9000, 10)])
@pytest.mark.parametrize("positive", [False, True])
def test_quantile_equals_the_linear_program(shape, positive):
    X, y = make_correlated_dataset("quantile", *shape)
    model = LINEAR_ESTIMATORS["quantile"](l1=0.02, positive=positive).fit(X, y)
    constraints = np.vstack([X.T] if positive else [X.T, -X.T])
    bounds = np.full(len(constraints), 0.02 * len(y))
    dual = optimize.linprog(-y, constraints, bounds, np.ones((1, len(y))), [0], (-0.7, 0.3))
    actual = compute_objective("quantile", model, X, y) + 0.02 * np.abs(model.coef_).sum()
    assert actual == pytest.approx(-dual.fun / len(y), rel=1e-7)
    assert np.count_nonzero(model.coef_) == np.count_nonzero(dual.ineqlin.marginals)


@pytest.mark.parametrize("name", ["squared", "logistic", "multinomial", "huber"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("level_count", [5, 1500])
def test_frame_is_optimal_on_its_one_hot_design(name, fit_intercept, level_count):
    (X, signal), rng = make_frame(2000), np.random.default_rng(0)
    X = X[["town", "rooms", "grade", "has_garden"]]
    X = X.assign(shop=[f"s{i}" for i in rng.integers(level_count, size=len(X))])
    y = draw_targets(name, (signal - signal.mean()) / signal.std(), rng)
    model = LINEAR_ESTIMATORS[name](l1=0.002, fit_intercept=fit_intercept).fit(X, y)
    assert_optimal(name, model, encode_one_hot(X), y)


@pytest.mark.parametrize("options", [{"l1": 0.02}, {"l2": 0.1}, {"l1": 0.01, "positive": True}])
@pytest.mark.parametrize("degree", [1, 2])
def test_partial_fit_equals_fit(options, degree):
    X, y = make_frame()
    X = X[["area", "town", "rooms", "grade"]].sort_values("town")
    y = np.column_stack([y[X.index], X.rooms**2 + y])
    expected = cgd.PolynomialRegression(degree, standardize=True, **options).fit(X, y)
    streamed = cgd.PolynomialRegression(degree, standardize=True, **options).fit(X[:50], y[:50])
    for row_indices in np.array_split(np.arange(50, len(X)), 7):
        streamed = pickle.loads(
            pickle.dumps(streamed.partial_fit(X.iloc[row_indices], y[row_indices]))
        )
    assert_allclose(streamed.coef_, expected.coef_, rtol=1e-7, atol=1e-11)
    assert_allclose(streamed.predict(X), expected.predict(X), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_polynomial_penalizes_uncentered_monomials(fit_intercept):
    X, y = make_loss_dataset("squared", column_count=2)
    options = {"l1": 0.01, "l2": 1e-3, "standardize": True, "fit_intercept": fit_intercept}
    model = cgd.PolynomialRegression(3, **options).fit(X, y)
    terms = PolynomialFeatures(3, include_bias=False).fit_transform(X)
    assert_optimal("squared", model, terms, y, tolerance=1e-7)
    assert_allclose(model.predict(X), terms @ model.coef_ + model.intercept_, rtol=1e-8)


@pytest.mark.parametrize("shape", [(400, 8), (50, 1200)])
def test_standardized_ridge_equals_ridge_on_scaled_columns(shape):
    X, y = make_loss_dataset("squared", *shape)
    expected = cgd.LinearRegression(l2=0.1).fit(X / X.std(0), y).coef_
    model = cgd.LinearRegression(l2=0.1, standardize=True).fit(X, y)
    assert_allclose(model.coef_ * X.std(0), expected, atol=1e-8)


@pytest.mark.parametrize("name", ["squared", "logistic", "quantile"])
def test_predictions_are_invariant_to_constant_and_duplicate_columns(name):
    X, y = make_loss_dataset(name)
    model = LINEAR_ESTIMATORS[name](l1=0.01, standardize=True)
    expected = predict_means(model.fit(X, y), X)
    X = np.column_stack([X, X[:, :2], np.full(len(X), 0.1)])
    assert_allclose(predict_means(model.fit(X, y), X), expected, atol=1e-5)
    assert not model.coef_[..., -1].any()


def test_l1_replaces_the_automatic_l2():
    X, y = make_loss_dataset("logistic")
    models = [cgd.LogisticRegression(l1=0.01, l2=l2).fit(X, y) for l2 in ("auto", 0)]
    assert_array_equal(models[0].coef_, models[1].coef_)


@pytest.mark.parametrize("name", ["squared", "poisson"])
@pytest.mark.parametrize("options", [{"l1": 0.1}, {"positive": True}])
def test_summary_with_l1_or_positive_raises_not_available_error(name, options):
    model = LINEAR_ESTIMATORS[name](**options).fit(*make_loss_dataset(name))
    with pytest.raises(cgd.NotAvailableError, match="penalized fit or a constrained one"):
        model.summary()


@pytest.mark.parametrize("name", ["squared", "poisson"])
@pytest.mark.parametrize("options", [{"l1": -1}, {"positive": "yes"}, {"standardize": "no"}])
def test_invalid_parameter_error_names_parameter(name, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        LINEAR_ESTIMATORS[name](**options).fit(*make_loss_dataset(name))
