"""Parameter validation, rollback on errors, class labels and verbose output."""

import numpy as np
import pytest
from support.arrays import assert_close, flatten_parameters
from support.entry_points import make_dataset, parametrize_estimators
from support.execution import measure_peak_bytes
from support.specs import SHORT_FIT_PARAMETERS, DatasetSpec

import cgd

INVALID_PARAMETERS = {
    "l2": [-1, np.nan, "1"],
    "fit_intercept": ["no"],
    "degree": [0, 1.5, 51],
    "n_jobs": [0, 1.5],
    "backend": ["c"],
    "learning_rate": [0, np.inf, "adaptive"],
    "batch_size": [0, 2.5, "all"],
    "schedule": ["linear"],
    "momentum": [1, -0.1],
    "max_iter": [0],
    "tol": [-1],
    "n_iter_no_change": [0],
    "sampling": ["random"],
    "validation_fraction": [0, 1],
    "random_state": [-1, "seed"],
    "callback": [3],
    "average": [2],
    "hidden_layer_sizes": [(0,), (2.5,), "wide"],
    "activation": ["gelu"],
    "solver": ["lbfgs"],
    "standardize": ["yes"],
    "loss": ["hinge"],
}


@pytest.mark.parametrize(
    "create_estimator", [cgd.PolynomialRegression, cgd.GDRegressor, cgd.MLPClassifier]
)
def test_invalid_parameter_error_names_parameter(create_estimator):
    for name in INVALID_PARAMETERS.keys() & create_estimator().get_params().keys():
        for value in INVALID_PARAMETERS[name]:
            with pytest.raises(ValueError, match=name):
                create_estimator(**{name: value}).fit(*make_dataset())


@parametrize_estimators
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_invalid_input_leaves_model_unchanged(create_estimator, method):
    X, y, _ = make_dataset()
    model, reference = create_estimator().fit(X, y), create_estimator().fit(X, y)
    for invalid_inputs in (np.where(X == 4, np.nan, X), y), (X, y[1:]), (X * 1e200, y * 1e200):
        with pytest.raises(ValueError):
            getattr(model, method)(*invalid_inputs)
    np.testing.assert_array_equal(model.predict(X), reference.predict(X))
    np.testing.assert_array_equal(
        model.partial_fit(X, y).predict(X), reference.partial_fit(X, y).predict(X)
    )


@pytest.mark.parametrize(
    "create_estimator", [cgd.GDRegressor, lambda **k: cgd.MLPRegressor(solver="sgd", **k)]
)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_divergence_leaves_model_unchanged(create_estimator, method):
    X, y, _ = make_dataset()
    model = create_estimator(learning_rate=1e-3, **SHORT_FIT_PARAMETERS).fit(X, y)
    expected = model.predict(X), model.loss_curve_
    with pytest.raises(cgd.DivergenceError):
        getattr(model.set_params(learning_rate=1e3), method)(X, y)
    np.testing.assert_equal((model.predict(X), model.loss_curve_), expected)


def test_size_limits_raise_before_allocation():
    X, y, X_tall = np.ones((1000, 200)), np.ones(1000), np.ones((30_000, 250))

    def assert_all_raise():
        for function in (
            lambda: cgd.PolynomialRegression(9).fit(X, y),
            lambda: cgd.PolynomialRegression(10**9).fit(X[:, :1], y),
            lambda: cgd.PolynomialRegression(2).fit(X_tall, X_tall[:, 0]),
            lambda: cgd.MLPRegressor((10**6, 10**6)).fit(X, y),
            lambda: cgd.sgd(X, y, learning_rate=1e-9, epochs=10**7, keep_path="step"),
        ):
            with pytest.raises(ValueError, match=r"limit|at most"):
                function()

    assert measure_peak_bytes(assert_all_raise) < 20e6


@pytest.mark.parametrize("loss", ["cross_entropy", "quadratic"])
@pytest.mark.parametrize(
    "classes",
    [
        ["ant", "bee", "cat"],
        [False, True],
        [-7, 10**12],
        [2.0, 5.0, 9.0],
        np.array([0, 9], "M8[D]"),
        ["one"],
    ],
    ids=str,
)
def test_classifier_accepts_labels_of_any_type(classes, loss):
    class_indices = np.arange(90) % len(classes)
    X, y = (
        class_indices[:, None] + DatasetSpec(90, 2).create_arrays()[0] / 20,
        np.array(classes)[class_indices],
    )
    model = cgd.MLPClassifier((16,), loss=loss, random_state=0).fit(X, y)
    np.testing.assert_array_equal(model.classes_, classes)
    np.testing.assert_array_equal(model.predict(X), y, strict=True)
    assert_close(model.predict_proba(X).sum(axis=1), np.ones(90))


def test_classifier_fits_multilabel_targets():
    X = DatasetSpec(500, 3).create_arrays()[0]
    model = cgd.MLPClassifier(random_state=0).fit(X, X > 0)
    assert model.predict_proba(X).shape == (500, 3)
    assert model.score(X, X > 0) > 0.97


def test_classifier_partial_fit_validates_classes():
    model = cgd.MLPClassifier((3,))
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit([[0]], ["a"])
    assert model.partial_fit([[0]], ["a"], classes=["c", "a", "b"]).predict_proba([[1]]).shape == (
        1,
        3,
    )
    with pytest.raises(ValueError, match="'d' at row 1"):
        model.partial_fit([[0], [1]], ["b", "d"])


def test_verbose_prints_loss_without_changing_fit(capsys):
    X, y, _ = DatasetSpec(50, 3).create_arrays()
    quiet_model, verbose_model = (
        cgd.MLPRegressor(verbose=verbose, **SHORT_FIT_PARAMETERS).fit(X, y)
        for verbose in (False, True)
    )
    assert f"loss={verbose_model.loss_curve_[-1]:.6g}" in capsys.readouterr().err
    np.testing.assert_array_equal(
        flatten_parameters(quiet_model), flatten_parameters(verbose_model)
    )
