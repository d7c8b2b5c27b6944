"""Stochastic steps and networks under the losses other than squared error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from support.losses import (
    ESTIMATORS,
    compute_objective,
    draw_targets,
    make_loss_dataset,
    parametrize_losses,
    predict_means,
)
from support.mlp import compute_raw_predictions
from support.streams import fit_in_chunks

import cgd

NEGATIVE_GRADIENTS = {
    "logistic": lambda z, y: y - special.expit(z),
    "multinomial": lambda z, y: np.eye(3)[y] - special.softmax(z),
    "poisson": lambda z, y: y - np.exp(z),
    "gamma": lambda z, y: y * np.exp(-z) - 1,
    "tweedie": lambda z, y: y * np.exp(-z / 2) - np.exp(z / 2),
    "huber": lambda z, y: np.clip(y - z, -1.35, 1.35),
    "quantile": lambda z, y: 0.3 - (y < z),
}


def create_gd_estimator(name, **options):
    if name in ("logistic", "multinomial"):
        return cgd.GDClassifier(**{"l2": 0, "random_state": 0} | options)
    return cgd.GDRegressor(loss=name, quantile=0.3, random_state=0, **options)


def train_on_stream(model, X, y, chunk_size):
    options = {"classes": np.unique(y)} if hasattr(model, "predict_proba") else {}
    return fit_in_chunks(model, X, y, chunk_size, **options)


def compute_relative_suboptimality(name, model, X, y):
    return (
        compute_objective(name, model, X, y)
        / compute_objective(name, ESTIMATORS[name]().fit(X, y), X, y)
        - 1
    )


@parametrize_losses
@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
@pytest.mark.parametrize("standardize", [False, True])
def test_numeric_rate_matches_reference_updates(name, batch_size, convert, standardize, backend):
    X, y = make_loss_dataset(name, 40, 8)
    X = X / np.abs(X).max(axis=0) * (np.sin(X) > 0.3)
    design, penalty = (
        np.column_stack([X, np.ones(40)]),
        0.1 * np.append(X.var(axis=0) ** standardize, 0),
    )
    w = np.zeros((3 if name == "multinomial" else 1, 9))
    for row_indices in np.tile(np.arange(40), 2).reshape(-1, batch_size):
        directions = [
            np.outer(NEGATIVE_GRADIENTS[name](w @ design[i], y[i]), design[i]) for i in row_indices
        ]
        w += 0.05 * (np.mean(directions, axis=0) - penalty * w)
    options = {"learning_rate": 0.05, "max_iter": 2, "tol": None, "sampling": "in_order", "l2": 0.1}
    model = create_gd_estimator(
        name, batch_size=batch_size, backend=backend, standardize=standardize, **options
    )
    assert_allclose(np.atleast_2d(model.fit(convert(X), y).coef_), w[:, :-1], atol=1e-12)
    assert_allclose(model.intercept_, w[:, -1], atol=1e-12)


@parametrize_losses
@pytest.mark.parametrize("batch_size", [1, 7])
def test_automatic_steps_agree_across_backends(name, batch_size, instruction_set):
    X, y = make_loss_dataset(name, 60)
    actual, expected = (
        predict_means(
            train_on_stream(
                create_gd_estimator(
                    name, batch_size=batch_size, l2=1e-4, standardize=True, backend=backend
                ),
                X,
                y,
                30,
            ),
            X,
        )
        for backend in ("cython", "numpy")
    )
    assert_allclose(actual, expected, rtol=1e-7)


@parametrize_losses
@pytest.mark.parametrize("batch_size", ["auto", 1, 32])
def test_fit_ends_within_tol(name, batch_size):
    X, y = make_loss_dataset(name, 2000)
    model = create_gd_estimator(name, batch_size=batch_size).fit(X, y)
    assert model.converged_ and compute_relative_suboptimality(name, model, X, y) < 1e-3


@parametrize_losses
def test_one_streamed_pass_is_near_the_minimum(name):
    X, y = make_loss_dataset(name, 400_000 if name == "logistic" else 60_000, 12)
    model = train_on_stream(create_gd_estimator(name), X, y, 2000)
    assert compute_relative_suboptimality(name, model, X, y) < 2e-3


@pytest.mark.parametrize("name", ["logistic", "poisson"])
def test_stream_of_rare_events_approaches_minimum(name):
    X, rng = make_loss_dataset(name, 400_000, 12)[0], np.random.default_rng(0)
    y = rng.binomial(1, special.expit(1.2 * (X[:, 0] - X[:, 0].mean()) / X[:, 0].std() - 5))
    model = train_on_stream(create_gd_estimator(name), X, y, 2000)
    assert compute_relative_suboptimality(name, model, X, y) < 2e-3


@pytest.mark.parametrize("name", ["logistic", "poisson", "quantile"])
def test_stream_sorted_by_target_approaches_minimum(name):
    X, y = make_loss_dataset(name, 20_000)
    order = np.argsort(y, kind="stable")
    model = train_on_stream(create_gd_estimator(name), X[order], y[order], 500)
    assert compute_relative_suboptimality(name, model, X, y) < 0.03


@parametrize_losses
def test_automatic_steps_stay_finite_with_outlying_rows(name):
    X, y = make_loss_dataset(name, 5000)
    X[::500] *= 1e4
    model = train_on_stream(create_gd_estimator(name), X, y, 250)
    assert np.isfinite(predict_means(model, X)).all()


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie", "huber", "quantile"])
def test_network_has_lower_test_loss_than_linear_model(name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 3))
    y = 1000 * draw_targets(name, 2 * np.abs(X[:, 0]) + X[:, 1] * X[:, 2].clip(-1, 1) - 1, rng)
    network = cgd.MLPRegressor(32, loss=name, quantile=0.3, random_state=0).fit(X[:4000], y[:4000])
    linear = ESTIMATORS[name]().fit(X[:4000], y[:4000])
    baseline = compute_objective(name, linear, X[4000:], y[4000:])
    raw_prediction = compute_raw_predictions(X[4000:], network.coefs_, network.intercepts_)
    linear.coef_, linear.intercept_ = [1, 0, 0], 0
    assert_allclose(
        network.predict(X[4000:]), linear.predict(raw_prediction * [1, 0, 0]), rtol=1e-9
    )
    assert compute_objective(name, linear, raw_prediction * [1, 0, 0], y[4000:]) < 0.92 * baseline


@pytest.mark.parametrize("estimator", [cgd.GDClassifier, cgd.MLPClassifier])
def test_class_weight_equals_sample_weight(estimator):
    X, y = make_loss_dataset("logistic")
    expected = estimator(random_state=0).fit(X, y, np.where(y, 3.0, 1.0)).predict_proba(X)
    assert_allclose(
        estimator(class_weight={1: 3}, random_state=0).fit(X, y).predict_proba(X), expected
    )
    with pytest.raises(ValueError, match="partial_fit"):
        estimator(class_weight="balanced").partial_fit(X, y, classes=[0, 1])


@pytest.mark.parametrize("target_scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize("constant_count", [0, 40])
@pytest.mark.parametrize("loss", ["huber", "quantile"])
@pytest.mark.parametrize("estimator", [cgd.GDRegressor, cgd.MLPRegressor])
def test_single_row_stream_adapts_to_target_scale(estimator, loss, constant_count, target_scale):
    rng, model = np.random.default_rng(0), estimator(loss=loss, random_state=0)
    X = rng.normal(size=(1000, 3))
    y = target_scale * (X @ [1, -0.5, 0.2] + 3 + 0.3 * rng.normal(size=1000))
    y[:constant_count] = 3 * target_scale
    train_on_stream(model, X[:800], y[:800], 1)
    assert model.score(X[800:], y[800:]) > 0.8
