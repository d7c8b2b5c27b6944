"""Predictive quality of default MLPs on noisy, sparse and contaminated data."""

import numpy as np
import pytest
from comparison import datasets
from numpy.testing import assert_allclose, assert_array_equal
from reports import network_quality
from scipy import sparse, special
from sklearn.base import clone
from sklearn.datasets import load_digits, make_friedman1
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.mlp import compute_raw_predictions

import cgd

COEFFICIENTS = [1.0, 2.0, 3.0]


@pytest.fixture
def X():
    return np.random.default_rng(0).standard_normal((1500, 3))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_classifier_matches_logistic_regression_on_noisy_data(convert):
    split = network_quality.load_split("credit_data", 3000, 0)
    baseline = make_pipeline(StandardScaler(), LogisticRegression())
    expected = network_quality.compute_test_loss(baseline, *split)
    split[:2] = map(convert, split[:2])
    actual = network_quality.compute_test_loss(cgd.MLPClassifier(random_state=0), *split)
    assert actual < 1.05 * expected


@pytest.mark.parametrize("hidden_layer_sizes", [(100,), (40, 40)])
def test_regressor_matches_least_squares_on_linear_data(hidden_layer_sizes):
    rng = np.random.default_rng(0)
    X = rng.normal(50, 5, (2400, 20))
    y = X @ rng.standard_normal((20, 2)) + rng.standard_normal((2400, 2))
    split, model = (
        (X[:400], X[400:], y[:400], y[400:]),
        cgd.MLPRegressor(hidden_layer_sizes, random_state=0),
    )
    expected = network_quality.compute_test_loss(LinearRegression(), *split)
    assert network_quality.compute_test_loss(model, *split) < 1.1 * expected
    assert_allclose(
        compute_raw_predictions(X, model.coefs_, model.intercepts_), model.predict(X), atol=1e-8
    )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("chunk_count", [1, 10, 200])
def test_outlying_values_do_not_disable_their_column(X, convert, is_regression, chunk_count):
    y = np.sin(2 * X[:, 0]) if is_regression else X[:, 0] > 0
    X[[5, 300, 700], 0] = 9999, -1e9, 500
    model = (cgd.MLPRegressor if is_regression else cgd.MLPClassifier)(random_state=0)
    if chunk_count == 1:
        model.fit(convert(X[:1000]), y[:1000])
    else:
        keywords = {} if is_regression else {"classes": [False, True]}
        for row_indices in np.split(np.arange(1000), chunk_count) * 5:
            model.partial_fit(convert(X[row_indices]), y[row_indices], **keywords)
    assert model.score(X[1000:], y[1000:]) > 0.85


def test_warm_start_learns_previously_constant_column(X):
    X_initial = X * [1, 1, 0]
    model = cgd.MLPRegressor(warm_start=True, random_state=0).fit(
        X_initial, X_initial @ COEFFICIENTS
    )
    assert model.fit(X, X @ COEFFICIENTS).score(X, X @ COEFFICIENTS) > 0.99


@pytest.mark.parametrize("kind", ["binary", "softmax", "multilabel", "quadratic"])
def test_log_probabilities_are_accurate_for_extreme_logits(X, kind):
    y = {"binary": X[:, 0] > 0, "multilabel": X > 0}.get(kind, X.argmax(axis=1))
    loss = "quadratic" if kind == "quadratic" else "cross_entropy"
    model = cgd.MLPClassifier(loss=loss, max_iter=3, tol=None, random_state=0).fit(X, y)
    logits = compute_raw_predictions(1000 * X, model.coefs_, model.intercepts_)
    if kind == "binary":
        logits = np.hstack([np.zeros_like(logits), logits])
    expected = -np.logaddexp(0, -logits) if kind in ("multilabel", "quadratic") else logits
    if kind != "multilabel":
        expected = expected - special.logsumexp(expected, axis=1, keepdims=True)
    assert_allclose(model.predict_log_proba(1000 * X), expected, atol=1e-8)


@pytest.mark.parametrize("parameters", [{"learning_rate": 0.01}, {"tol": None, "max_iter": 3}])
def test_automatic_early_stopping_is_off_for_numeric_rate_or_no_tol(X, parameters):
    actual, expected = (
        cgd.MLPRegressor(early_stopping=value, random_state=0, **parameters).fit(X, X[:, 0])
        for value in ("auto", False)
    )
    assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.parametrize("estimator", [cgd.MLPRegressor, cgd.GDRegressor])
def test_partial_fit_ignores_early_stopping(X, estimator):
    actual, expected = (
        estimator(early_stopping=value, random_state=0).partial_fit(X, X[:, 0])
        for value in (True, False)
    )
    assert_array_equal(actual.predict(X), expected.predict(X))


def test_first_chunk_with_zero_weight_leaves_network_unfitted(X):
    sample_weight = np.zeros(len(X))
    for model in (
        cgd.MLPRegressor().partial_fit(X, X[:, 0], sample_weight),
        cgd.MLPClassifier().partial_fit(X, X[:, 0] > 0, sample_weight, classes=[False, True]),
    ):
        with pytest.raises(NotFittedError):
            model.predict(X)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array])
def test_defaults_classify_digits(convert):
    X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    assert (
        cgd.MLPClassifier(random_state=0).fit(convert(X), y).score(convert(X_test), y_test) > 0.96
    )


def test_defaults_classify_mnist():
    X, y = datasets.load_mnist("train")
    model = cgd.MLPClassifier(random_state=0).fit(X.astype(np.float32), y)
    assert model.score(*datasets.load_mnist("t10k")) >= 0.975


def test_nearly_constant_column_does_not_amplify_noise():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.standard_normal(5000), np.arange(5000) == 0])
    model = cgd.MLPRegressor(random_state=0).fit(X, np.sin(X[:, 0]))
    assert model.score(np.column_stack([X[:, 0], np.ones(5000)]), np.sin(X[:, 0])) > 0.8


def test_defaults_neither_underfit_sine_nor_overfit_noisy_data():
    x = np.linspace(-6, 6, 200)[:, None]
    assert cgd.MLPRegressor(random_state=0).fit(x, np.sin(x)).score(x, np.sin(x)) > 0.99
    scores = cross_val_score(cgd.MLPRegressor(random_state=0), *datasets.load_diabetes())
    assert scores.mean() > 0.4


@pytest.mark.parametrize(
    ("hidden_layer_sizes", "activation"),
    [((20,) * 3, "sigmoid"), ((8,) * 6, "relu"), ((1000, 1000), "relu")],
)
def test_defaults_fit_deep_and_wide_networks(hidden_layer_sizes, activation):
    X, y = make_friedman1(300, noise=0.5, random_state=0)
    model = cgd.MLPRegressor(hidden_layer_sizes, activation=activation, random_state=0)
    assert model.fit(X.astype(np.float32), y).score(X, y) > 0.9


@pytest.mark.parametrize("seed", range(2))
def test_sgd_is_stable_at_automatic_learning_rate(seed):
    rng, model = np.random.default_rng(seed), cgd.MLPRegressor(solver="sgd", random_state=seed)
    X, y = load_digits(return_X_y=True)
    assert model.fit(sparse.csr_array(X), y).score(X, y) > 0.7
    (X, y), sample_weight = make_friedman1(1000, random_state=seed), rng.lognormal(0, 3, 1000)
    assert model.fit(X, y, sample_weight).score(X, y, sample_weight) > 0.7
    X, model = rng.lognormal(0, 1.5, (20_000, 4)), clone(model)
    for chunk in np.split(X, 2000):
        model.partial_fit(chunk, np.log(chunk).sum(axis=1))
    assert model.score(X, np.log(X).sum(axis=1)) > 0.5
