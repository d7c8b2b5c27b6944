"""The compiled kernels against the NumPy backend, on each instruction set."""

import numpy as np
import pytest
from support.arrays import assert_close, flatten_parameters
from support.execution import run_both_backends
from support.specs import SHORT_FIT_PARAMETERS, parametrize_datasets

import cgd

SAMPLINGS = "shuffle", "draw", "in_order"


@parametrize_datasets
def test_cost_and_gradient_agree_across_backends(spec, instruction_set):
    X, y, sample_weight = spec.create_arrays()
    rng = np.random.default_rng(0)
    coef = rng.standard_normal((*y.shape[1:], spec.column_count)).astype(spec.dtype)
    arguments = X, y, coef, rng.standard_normal(y.shape[1:])
    for function in cgd.sum_squared_error, cgd.quadratic_cost:
        results = run_both_backends(
            lambda function=function, **keywords: function(
                *arguments, sample_weight=sample_weight, **keywords
            )
        )
        assert_close(*results, spec.tolerance)
    results = run_both_backends(
        lambda **keywords: np.concatenate(
            cgd.gradient(*arguments, sample_weight=sample_weight, **keywords), axis=None
        )
    )
    assert_close(*results, spec.tolerance)


@parametrize_datasets
@pytest.mark.parametrize("batch_size", [1, 3, 32, 300, 10**6])
def test_minibatch_gd_agrees_across_backends(spec, instruction_set, batch_size):
    X, y, sample_weight = spec.create_arrays()
    for i, sampling in enumerate(SAMPLINGS):
        variant = i + spec.column_count + batch_size
        options = {
            "learning_rate": 0.1 / (spec.column_count + 1),
            "epochs": 2,
            "batch_size": batch_size,
            "sampling": sampling,
            "l2": 0.3 * (variant % 2),
            "fit_intercept": variant % 5 > 0,
            "keep_path": "step" if variant % 3 == 0 else None,
            "random_state": 1,
        }
        actual, expected = run_both_backends(
            lambda options=options, **keywords: cgd.minibatch_gd(
                X, y, sample_weight=sample_weight, **options, **keywords
            )
        )
        assert actual.coef.dtype == spec.dtype
        assert_close(flatten_parameters(actual), flatten_parameters(expected), spec.tolerance)
        assert_close(actual.loss_curve, expected.loss_curve, spec.tolerance)
        assert_close(actual.predict(X), expected.predict(X, backend="numpy"), spec.tolerance)
        if options["keep_path"]:
            assert_close(actual.coef_path, expected.coef_path, spec.tolerance)


@parametrize_datasets
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l2": 0.1},
        {"batch_size": 1},
        {"batch_size": 1, "l2": 0.2, "fit_intercept": False},
        {"batch_size": 5, "l2": 0.2},
        {"batch_size": 16, "momentum": 0.7, "l2": 0.1},
        {"batch_size": "full", "average": False},
        {"learning_rate": 1e-3, "average": True, "l2": 2.0},
        {"learning_rate": 1e-3, "average": True, "l2": 2.0, "batch_size": 4},
        {"learning_rate": 2e-4, "momentum": 0.5, "schedule": "invscaling"},
    ],
    ids=str,
)
def test_gd_regressor_agrees_across_backends(spec, instruction_set, options):
    X, y, sample_weight = spec.create_arrays()
    actual, expected = run_both_backends(
        lambda **keywords: cgd.GDRegressor(**options, **SHORT_FIT_PARAMETERS, **keywords).fit(
            X, y, sample_weight
        )
    )
    weighted_rows = (
        slice(None) if sample_weight is None else sample_weight > 0
    )  # zero-weight rows may be undetermined
    assert_close(
        actual.predict(X)[weighted_rows],
        expected.predict(X)[weighted_rows],
        max(spec.tolerance, 1e-8),
    )


@parametrize_datasets
@pytest.mark.parametrize("l2", [0, 0.1])
def test_least_squares_agrees_across_backends(spec, instruction_set, l2):
    X, y, sample_weight = spec.create_arrays()
    degree = 3 if spec.column_count < 9 else 2 if spec.column_count < 35 else 1
    polynomial_options = [{"degree": degree}] if degree > 1 else []
    for options in {}, *polynomial_options, {"fit_intercept": False}:
        actual, expected = run_both_backends(
            lambda options=options, **keywords: cgd.least_squares(
                X, y, sample_weight=sample_weight, l2=l2, **options, **keywords
            )
        )
        assert_close(flatten_parameters(actual), flatten_parameters(expected), 1e-9)
        assert_close(actual.predict(X), expected.predict(X, backend="numpy"), 1e-9)


MLP_OPTIONS = [
    {"hidden_layer_sizes": (), "solver": "sgd", "momentum": 0, "batch_size": 1},
    {"hidden_layer_sizes": (17, 5), "activation": "tanh", "batch_size": 10, "l2": 0.01},
    {
        "hidden_layer_sizes": (70,),
        "activation": "sigmoid",
        "solver": "sgd",
        "batch_size": 33,
        "l2": 0.1,
    },
    {"hidden_layer_sizes": (128, 3), "solver": "sgd", "momentum": 0.8, "batch_size": "full"},
    {"hidden_layer_sizes": 4, "activation": "identity", "sampling": "draw", "standardize": True},
    {
        "hidden_layer_sizes": 20,
        "solver": "sgd",
        "sampling": "in_order",
        "standardize": False,
        "l2": 0,
    },
]


@parametrize_datasets
@pytest.mark.parametrize(
    "options", MLP_OPTIONS, ids=lambda options: str(options["hidden_layer_sizes"])
)
def test_mlp_agrees_across_backends(spec, instruction_set, options):
    X, y, sample_weight = spec.create_arrays()
    options = options | SHORT_FIT_PARAMETERS | {"learning_rate": 1e-3}
    tolerance = 2e-3 if spec.dtype == "float32" else 1e-8
    actual, expected = run_both_backends(
        lambda **keywords: cgd.MLPRegressor(**options, **keywords).fit(X, y, sample_weight)
    )
    assert_close(actual.predict(X), expected.predict(X), tolerance)
    assert_close(actual.loss_curve_, expected.loss_curve_, tolerance)
    labels = (
        y > 2 if spec.output_count > 1 else np.arange(spec.row_count) % (2 + spec.column_count % 19)
    )
    loss = "quadratic" if spec.row_count % 3 == 0 else "cross_entropy"
    actual, expected = run_both_backends(
        lambda **keywords: cgd.MLPClassifier(**options, loss=loss, **keywords).fit(
            X, labels, sample_weight
        )
    )
    assert_close(actual.predict_proba(X), expected.predict_proba(X), tolerance)
    assert_close(actual.loss_curve_, expected.loss_curve_, tolerance)
