"""Compare the Cython and NumPy backends on datasets and options that are all drawn together.

CGD_EXAMPLE_COUNT sets the number of examples for each test.
"""

import itertools
import os
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import PolynomialFeatures
from support.arrays import flatten_parameters, to_dense
from support.execution import run_both_backends
from support.oracles import compute_objective
from support.specs import LAYOUTS

import cgd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
seeded_settings = settings(
    max_examples=int(os.environ.get("CGD_EXAMPLE_COUNT", 40)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def sample_values(*values):
    return st.sampled_from(values)


@dataclass(frozen=True)
class RandomDatasetSpec:
    seed: int
    row_count: int
    column_count: int
    output_shape: tuple
    dtype: str
    target_dtype: str
    layout: str
    density: float
    weighting: str | None
    outlier_scale: float
    column_difference: float | None  # between the first and the last column

    @property
    def tolerance(self):
        return 1e-3 if self.dtype == "float32" else 1e-8

    def create_arrays(self):
        rng = np.random.default_rng(self.seed)
        X = rng.standard_normal((self.row_count, self.column_count)) + 0.3
        X *= rng.random(X.shape) < self.density
        if self.column_difference is not None:
            X[:, -1] = X[:, 0] * (1 + self.column_difference * rng.standard_normal(len(X)))
        y = X @ rng.standard_normal((self.column_count, *self.output_shape))
        y = y / self.column_count**0.5 + 2 + 0.3 * rng.standard_normal(y.shape)
        X[rng.integers(len(X))] *= self.outlier_scale
        sample_weight = rng.uniform(0.5, 3, len(X)) if self.weighting else None
        if self.weighting in ("zeros", "zeros and large"):
            sample_weight[rng.permutation(len(X))[: len(X) // 2]] = 0
        if self.weighting in ("large", "zeros and large"):
            sample_weight[rng.integers(len(X))] = 1e4
        X = LAYOUTS[self.layout](X.astype(self.dtype))
        return X, y.astype(self.target_dtype), sample_weight


DATASET_STRATEGY = st.builds(
    RandomDatasetSpec,
    seed=st.integers(0, 2**16),
    row_count=st.integers(1, 70) | sample_values(131, 600),
    column_count=st.integers(1, 18) | sample_values(33, 131),
    output_shape=sample_values((), (1,), (2,), (5,)),
    dtype=sample_values("float64", "float32"),
    target_dtype=sample_values("float64", "float32"),
    layout=sample_values(*LAYOUTS),
    density=sample_values(1.0, 0.5, 0.05, 0.0),
    weighting=sample_values(None, "uniform", "zeros", "large", "zeros and large"),
    outlier_scale=sample_values(1.0, 30.0, 1e4),
    column_difference=sample_values(None, 1e-2, 1e-5, 0.0),
)
BATCH_SIZES = sample_values(1, 2, 8, 37, 1000)
SAMPLINGS = sample_values("shuffle", "draw", "in_order")
RATE_FRACTIONS = sample_values(0.5, 0.05)
COMMON_OPTIONS = {"l2": sample_values(0.0, 1e-3, 0.5), "n_jobs": sample_values(None, 1, 2, 3)}
LINEAR_OPTIONS = COMMON_OPTIONS | {"fit_intercept": st.booleans()}
TRAINING_OPTIONS = {
    "batch_size": BATCH_SIZES | sample_values("auto", "full"),
    "schedule": sample_values("auto", "constant", "invscaling", "cosine", "adaptive"),
    "momentum": sample_values("auto", 0.0, 0.5, 0.9),
    "sampling": SAMPLINGS,
    "max_iter": st.integers(1, 3),
    "tol": st.none(),
    "warm_start": st.booleans(),
    "random_state": st.integers(0, 99),
}
CALL_SEQUENCES = st.lists(sample_values("fit", "partial_fit"), min_size=1, max_size=2)


def assert_close_at_unit_scale(actual, expected, tolerance):
    """Use `tolerance` relative to the largest entry, and to the targets' order of magnitude, 1."""
    assert np.shape(actual) == np.shape(expected)
    atol = tolerance * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)


def compute_stable_rate(X, sample_weight, l2):
    """Return a learning rate at which no step with the mean reduction can overshoot."""
    curvatures = (to_dense(X) ** 2).sum(axis=1) + 1 + l2
    if sample_weight is not None:
        curvatures *= sample_weight / sample_weight.mean()
    return 1 / curvatures.max()


def run_calls(model, method_names, X, y, sample_weight, **options_by_method):
    for name in method_names:
        getattr(model, name)(X, y, sample_weight=sample_weight, **options_by_method.get(name, {}))
    return model


@seeded_settings
@given(spec=DATASET_STRATEGY, n_jobs=COMMON_OPTIONS["n_jobs"], coef_dtype=sample_values("f4", "f8"))
def test_cost_functions_agree_across_backends(spec, n_jobs, coef_dtype):
    X, y, sample_weight = spec.create_arrays()
    rng = np.random.default_rng(spec.seed)
    coef = rng.standard_normal((*spec.output_shape, spec.column_count)).astype(coef_dtype)
    arguments = X, y, coef, rng.standard_normal(spec.output_shape)

    def evaluate_functions(backend):
        options = {"sample_weight": sample_weight, "n_jobs": n_jobs, "backend": backend}
        return (
            cgd.sum_squared_error(*arguments, **options),
            cgd.quadratic_cost(*arguments, **options),
            np.append(*cgd.gradient(*arguments, **options)),
        )

    for actual, expected in zip(*run_both_backends(evaluate_functions), strict=True):
        assert_close_at_unit_scale(actual, expected, spec.tolerance)


@seeded_settings
@given(
    spec=DATASET_STRATEGY,
    options=st.fixed_dictionaries(
        LINEAR_OPTIONS
        | {
            "epochs": st.integers(0, 3),
            "batch_size": st.just(1) | BATCH_SIZES,
            "reduction": sample_values("mean", "sum"),
            "sampling": SAMPLINGS,
            "random_state": st.integers(0, 99),
            "keep_path": sample_values(None, "epoch", "step"),
        }
    ),
    rate_fraction=RATE_FRACTIONS,
    has_initial_coef=st.booleans(),
    has_initial_intercept=st.booleans(),
)
def test_minibatch_gd_agrees_across_backends(
    spec, options, rate_fraction, has_initial_coef, has_initial_intercept
):
    X, y, sample_weight = spec.create_arrays()
    rng = np.random.default_rng(spec.seed)
    learning_rate = rate_fraction * compute_stable_rate(X, sample_weight, options["l2"])
    if options["reduction"] == "sum":
        mean_weight = 1 if sample_weight is None else sample_weight.mean()
        learning_rate /= min(options["batch_size"], spec.row_count) * mean_weight
    options = options | {"learning_rate": learning_rate, "sample_weight": sample_weight}
    if has_initial_coef:
        options["initial_coef"] = rng.standard_normal((*spec.output_shape, spec.column_count))
    if has_initial_intercept:
        options["initial_intercept"] = 3 * rng.standard_normal(spec.output_shape)
    actual, expected = run_both_backends(
        lambda backend: cgd.minibatch_gd(X, y, backend=backend, **options)
    )
    names = ["coef", "intercept", "loss_curve"]
    for name in names + ["coef_path", "intercept_path"] * bool(options["keep_path"]):
        assert_close_at_unit_scale(getattr(actual, name), getattr(expected, name), spec.tolerance)


@pytest.mark.parametrize("is_rate_automatic", [False, True])
@seeded_settings
@given(
    spec=DATASET_STRATEGY,
    options=st.fixed_dictionaries(
        LINEAR_OPTIONS | TRAINING_OPTIONS | {"average": sample_values("auto", False, True)}
    ),
    rate_fraction=RATE_FRACTIONS,
    method_names=CALL_SEQUENCES,
)
def test_gd_regressor_steps_agree_across_backends(
    is_rate_automatic, spec, options, rate_fraction, method_names
):
    X, y, sample_weight = spec.create_arrays()
    learning_rate = rate_fraction * compute_stable_rate(X, sample_weight, options["l2"])
    learning_rate *= 0.1 if options["momentum"] in (0.5, 0.9) else 1
    options = options | {"learning_rate": "auto" if is_rate_automatic else learning_rate}
    # Rounding changes the iterates of conjugate gradients; the next test compares their results.
    is_untuned = options["schedule"] == options["momentum"] == options["average"] == "auto"
    assume(not (is_rate_automatic and is_untuned and options["batch_size"] in ("auto", "full")))
    actual, expected = run_both_backends(
        lambda backend: run_calls(
            cgd.GDRegressor(backend=backend, **options), method_names, X, y, sample_weight
        )
    )
    assert_close_at_unit_scale(
        flatten_parameters(actual), flatten_parameters(expected), spec.tolerance
    )
    assert_close_at_unit_scale(actual.loss_curve_, expected.loss_curve_, spec.tolerance)


@seeded_settings
@given(
    spec=DATASET_STRATEGY, options=st.fixed_dictionaries(LINEAR_OPTIONS), warm_start=st.booleans()
)
def test_converged_gd_regressor_objective_agrees_across_backends(spec, options, warm_start):
    X, y, sample_weight = spec.create_arrays()
    method_names = ["fit"] * (1 + warm_start)
    models = run_both_backends(
        lambda backend: run_calls(
            cgd.GDRegressor(backend=backend, warm_start=warm_start, **options),
            method_names,
            X,
            y,
            sample_weight,
        )
    )
    assume(all(model.converged_ for model in models))
    actual, expected = (
        compute_objective(
            to_dense(X), y, model.coef_, model.intercept_, sample_weight, options["l2"]
        )
        for model in models
    )
    assert actual == pytest.approx(expected, rel=2 * models[0].tol, abs=spec.tolerance)


@seeded_settings
@given(
    spec=DATASET_STRATEGY, options=st.fixed_dictionaries(LINEAR_OPTIONS), degree=st.integers(1, 3)
)
def test_least_squares_agrees_across_backends(spec, options, degree):
    X, y, sample_weight = spec.create_arrays()
    options = options | {"degree": degree if spec.column_count <= 6 else 1}
    actual, expected = run_both_backends(
        lambda backend: cgd.least_squares(
            X, y, sample_weight=sample_weight, backend=backend, **options
        )
    )
    # Rows of zero weight may lie where the data does not determine the prediction.
    X = X if sample_weight is None else X[sample_weight > 0]
    terms = PolynomialFeatures(options["degree"], include_bias=False).fit_transform(to_dense(X))
    rounding_error = 100 * np.finfo(float).eps * (np.abs(terms) @ np.abs(expected.coef.T)).max()
    tolerance = max(spec.tolerance, 1e-6) + rounding_error
    assert_close_at_unit_scale(actual.predict(X), expected.predict(X, backend="numpy"), tolerance)


@pytest.mark.parametrize("task", ["regression", "classification"])
@seeded_settings
@given(
    spec=DATASET_STRATEGY,
    options=st.fixed_dictionaries(
        COMMON_OPTIONS
        | TRAINING_OPTIONS
        | {
            "hidden_layer_sizes": st.lists(sample_values(1, 3, 8, 17), max_size=2),
            "activation": sample_values("relu", "sigmoid", "tanh", "identity"),
            "solver": sample_values("sgd", "adam"),
            "standardize": sample_values("auto", False, True),
        }
    ),
    loss=sample_values("cross_entropy", "quadratic"),
    class_count=st.integers(2, 4),
    has_initial_parameters=st.booleans(),
    method_names=CALL_SEQUENCES,
)
def test_network_agrees_across_backends(
    task, spec, options, loss, class_count, has_initial_parameters, method_names
):
    # Adam normalizes gradients, so float32 rounding of one that cancels changes a whole step.
    assume(options["solver"] == "sgd" or spec.dtype == "float64")
    X, y, sample_weight = spec.create_arrays()
    learning_rate = min(1e-3, 0.05 * compute_stable_rate(X, sample_weight, options["l2"]))
    options = options | {"learning_rate": learning_rate}
    estimator_class, partial_fit_options = cgd.MLPRegressor, {}
    output_count = y[0].size
    if task == "classification":
        assume(spec.row_count >= class_count)
        estimator_class, options["loss"] = cgd.MLPClassifier, loss
        if spec.output_shape in ((), (1,)):
            y = y.ravel().argsort() % class_count
            partial_fit_options = {"classes": np.arange(class_count)}
            output_count = 1 if (class_count, loss) == (2, "cross_entropy") else class_count
        else:
            y = (y > 2).astype(int)
        assume(sample_weight is None or len(np.unique(y[sample_weight > 0])) > 1)
    fit_options = {}
    if has_initial_parameters:
        rng = np.random.default_rng(spec.seed)
        sizes = [spec.column_count, *options["hidden_layer_sizes"], output_count]
        fit_options = {
            "initial_coefs": [rng.normal(0, 0.1, shape) for shape in itertools.pairwise(sizes)],
            "initial_intercepts": [rng.normal(0, 0.1, size) for size in sizes[1:]],
        }
    actual, expected = run_both_backends(
        lambda backend: run_calls(
            estimator_class(backend=backend, **options),
            method_names,
            X,
            y,
            sample_weight,
            fit=fit_options,
            partial_fit=partial_fit_options,
        )
    )
    tolerance = max(spec.tolerance, 1e-6)
    assert_close_at_unit_scale(flatten_parameters(actual), flatten_parameters(expected), tolerance)
    assert_close_at_unit_scale(actual.loss_curve_, expected.loss_curve_, tolerance)
