"""MLP gradients, optimizers, input scaling and resumed training."""

import itertools
import pickle

import numpy as np
import pytest
from scipy import special
from support import cases
from support.arrays import assert_close, flatten_parameters
from support.execution import measure_peak_bytes
from support.mlp import ACTIVATIONS, compute_raw_predictions
from support.specs import DatasetSpec

import cgd

UNSCALED_SGD_OPTIONS = {"solver": "sgd", "standardize": False, "tol": None}


def compute_binary_cross_entropy(z, Y):
    return np.logaddexp(0, z) - Y * z


LABELS = np.arange(12) % 3
ONE_HOT = np.eye(3)[LABELS]
PROBLEMS = {
    "regression": (
        cgd.MLPRegressor,
        {},
        ONE_HOT * 3 - 1,
        3,
        lambda z: (z - ONE_HOT * 3 + 1) ** 2 / 2,
    ),
    "softmax": (cgd.MLPClassifier, {}, LABELS, 3, lambda z: -ONE_HOT * special.log_softmax(z, 1)),
    "binary": (
        cgd.MLPClassifier,
        {},
        LABELS == 0,
        1,
        lambda z: compute_binary_cross_entropy(z, ONE_HOT[:, :1]),
    ),
    "multilabel": (
        cgd.MLPClassifier,
        {},
        1 - ONE_HOT,
        3,
        lambda z: compute_binary_cross_entropy(z, 1 - ONE_HOT),
    ),
    "quadratic": (
        cgd.MLPClassifier,
        {"loss": "quadratic"},
        LABELS,
        3,
        lambda z: (special.expit(z) - ONE_HOT) ** 2 / 2,
    ),
}


@pytest.mark.parametrize("hidden_layer_sizes", [(), (5, 4)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_update_matches_finite_difference_gradient(
    problem, activation, hidden_layer_sizes, backend
):
    estimator_class, options, y, output_count, compute_losses = PROBLEMS[problem]
    X, _, sample_weight = DatasetSpec(12, 3, is_weighted=True).create_arrays()
    rng, sizes = np.random.default_rng(0), (3, *hidden_layer_sizes, output_count)
    coefs = [rng.standard_normal(shape) / 2 for shape in itertools.pairwise(sizes)]
    intercepts = [rng.standard_normal(n) for n in sizes[1:]]

    def compute_mean_loss():
        return np.average(
            compute_losses(compute_raw_predictions(X, coefs, intercepts, activation)).sum(axis=1),
            weights=sample_weight,
        )

    def compute_perturbed_objective(array, index, perturbation):
        array[index] += perturbation
        value = compute_mean_loss() + 0.1 * sum((W**2).sum() for W in coefs)
        array[index] -= perturbation
        return value

    model = estimator_class(
        hidden_layer_sizes,
        activation=activation,
        learning_rate=0.01,
        batch_size="full",
        max_iter=1,
        l2=0.2,
        backend=backend,
        **UNSCALED_SGD_OPTIONS,
        **options,
    ).fit(X, y, sample_weight, initial_coefs=coefs, initial_intercepts=intercepts)
    assert model.loss_curve_ == [pytest.approx(compute_mean_loss(), rel=1e-12)]
    for initial, updated in zip(coefs + intercepts, model.coefs_ + model.intercepts_, strict=True):
        numeric_gradient = [
            (
                compute_perturbed_objective(initial, index, 1e-6)
                - compute_perturbed_objective(initial, index, -1e-6)
            )
            / 2e-6
            for index in np.ndindex(initial.shape)
        ]
        np.testing.assert_allclose((initial - updated).ravel() / 0.01, numeric_gradient, atol=1e-7)


def test_first_adam_step_size_equals_learning_rate():
    model = cgd.MLPRegressor((), learning_rate=0.25, standardize=False, l2=0, max_iter=1, tol=None)
    model.fit([[3, -5]], [7], initial_coefs=[np.zeros((2, 1))])
    assert_close(flatten_parameters(model), [0.25, -0.25, 0.25], 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_activations_are_accurate_and_never_overflow(activation, dtype, instruction_set):
    model = cgd.MLPRegressor(
        (1,), activation=activation, learning_rate=1e-30, max_iter=1, l2=0, **UNSCALED_SGD_OPTIONS
    )
    model.fit(np.zeros((1, 1), dtype), [ACTIVATIONS[activation](0.0)], initial_coefs=[[[1]], [[1]]])
    magnitudes = np.concatenate([np.logspace(-20, 30, 500), np.linspace(0, 80, 4000)])
    z = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
    expected = ACTIVATIONS[activation](z.astype(float))
    np.testing.assert_allclose(model.predict(z[:, None]), expected, 4 * np.finfo(dtype).eps, 1e-37)


@pytest.mark.parametrize("seed", range(10))
def test_sigmoid_network_learns_xor(seed):
    X, y = cases.make_mlp_xor_sigmoid_case().values()
    model = cgd.MLPClassifier((8,), activation="sigmoid", random_state=seed).fit(X, y)
    assert model.score(X, y) == 1


def test_stalled_fit_does_not_report_convergence():
    X, y = cases.make_mlp_xor_sigmoid_case().values()
    with pytest.warns(cgd.ConvergenceWarning):
        model = cgd.MLPClassifier((8,), activation="sigmoid", learning_rate=1e-7).fit(X, y)
    assert not model.converged_


@pytest.mark.parametrize(
    "options", [{}, {"solver": "sgd", "momentum": 0.9}, UNSCALED_SGD_OPTIONS], ids=str
)
def test_warm_start_and_partial_fit_match_single_fit(options):
    X, y, epochs = cases.make_mlp_resume_case().values()
    options = options | {"learning_rate": 0.003, "tol": None, "random_state": 0}
    expected = cgd.MLPRegressor((20,), max_iter=epochs, **options).fit(X, y)
    warm_started = cgd.MLPRegressor((20,), max_iter=1, warm_start=True, **options)
    streamed = cgd.MLPRegressor((20,), **options)
    for _ in range(epochs):
        warm_started, streamed = pickle.loads(
            pickle.dumps((warm_started.fit(X, y), streamed.partial_fit(X, y)))
        )
    for model in warm_started, streamed:
        np.testing.assert_array_equal(flatten_parameters(model), flatten_parameters(expected))


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_defaults_fit_nonlinear_target_at_extreme_scales(solver):
    X, y, _ = cases.make_mlp_resume_case().values()
    X, y = (X + 1e4) * [1e-40, 1e40], y * 1e9 - 1e12
    model = cgd.MLPRegressor(solver=solver, random_state=0).fit(X, y)
    assert model.converged_
    assert model.score(X, y) > 0.98
    assert_close(
        compute_raw_predictions(X, model.coefs_, model.intercepts_, "relu")[:, 0], model.predict(X)
    )


def test_unscaled_coefficients_initialize_equivalent_network():
    X, y, _ = DatasetSpec(200, 4).create_arrays()
    X = X * [1, 10, 1e3, 1e-3] + 5
    expected = cgd.MLPRegressor((7, 5), max_iter=3, tol=None).fit(X, y)
    actual = cgd.MLPRegressor((7, 5), learning_rate=1e-30, max_iter=1, tol=None)
    actual.fit(
        X[:50], y[:50], initial_coefs=expected.coefs_, initial_intercepts=expected.intercepts_
    )
    assert_close(actual.predict(X), expected.predict(X))


def test_partial_fit_accepts_single_row_and_constant_column():
    rng = np.random.default_rng(0)
    Z = rng.standard_normal((30_000, 3))
    Z[:2000, 2] = 0
    X, y = Z * [1e-4, 1, 1e6] + 100, 1e3 * (np.sin(Z[:, 0]) + Z[:, 1] * Z[:, 2])
    model = cgd.MLPRegressor(random_state=0)
    for row_indices in np.split(np.arange(len(y)), [1, 2, 3, *range(100, len(y), 100)]):
        model.partial_fit(X[row_indices], y[row_indices])
    assert model.score(X, y) > 0.97


def test_rescaling_in_partial_fit_preserves_predictions():
    X, y, _ = DatasetSpec(400, 3).create_arrays()
    model = cgd.MLPRegressor((9,), learning_rate=0.01).partial_fit(X, y)
    expected = model.predict(X)
    model.set_params(learning_rate=1e-30).partial_fit(3 * X + 2, 5 * y)
    assert_close(model.predict(X), expected)


def test_early_stopping_restores_best_parameters():
    X, y, _ = DatasetSpec(120, 30).create_arrays()
    parameter_history = []
    model = cgd.MLPRegressor(
        early_stopping=True,
        random_state=0,
        callback=lambda model: parameter_history.append(flatten_parameters(model)),
    ).fit(X, y + X[:, 0] ** 3)
    best_epoch = np.argmin(model.validation_loss_curve_)
    assert best_epoch < model.n_iter_ - 1
    np.testing.assert_array_equal(flatten_parameters(model), parameter_history[best_epoch])


def test_large_learning_rate_raises_divergence_error():
    X, y, _ = DatasetSpec(200, 4).create_arrays()
    with pytest.raises(cgd.DivergenceError) as exception_info:
        cgd.MLPRegressor(solver="sgd", learning_rate=50).fit(X, y)
    model = cgd.MLPRegressor(
        solver="sgd", learning_rate=exception_info.value.suggested_rate, max_iter=20, tol=None
    )
    assert model.fit(X, y).score(X, y) > 0.5


def test_prediction_memory_is_bounded():
    X, y, _ = DatasetSpec(100_000, 4).create_arrays()
    model = cgd.MLPRegressor((300,), max_iter=1, tol=None).fit(X[:100], y[:100])
    assert measure_peak_bytes(lambda: model.predict(X)) < y.nbytes + 2e6 + 1e6 * len(model.coefs_)


def test_float32_input_preserves_precision_of_offset_target():
    X, y, _ = DatasetSpec(500, 3, "float32").create_arrays()
    centered_model, offset_model = (
        cgd.MLPRegressor(random_state=0).fit(X, y + np.float64(offset)) for offset in (0, 1.7e9)
    )
    assert centered_model.predict(X).dtype == np.float32
    assert offset_model.score(X, y + np.float64(1.7e9)) > 0.8
