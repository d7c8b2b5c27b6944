"""GDRegressor with SGD: learning rates, schedules, stopping and warm starts."""

import numpy as np
import pytest
from comparison.synthetic import make_correlated
from scipy import sparse
from support.arrays import assert_close, flatten_parameters
from support.oracles import (
    SUBOPTIMALITY_TOLERANCE,
    compute_objective,
    compute_relative_suboptimality,
)
from support.specs import DatasetSpec

import cgd


@pytest.mark.parametrize("batch_size", ["auto", 1, 16, "full"])
def test_predictions_are_invariant_to_shift_and_scale(batch_size):
    X, y, sample_weight = DatasetSpec(500, 5, is_weighted=True).create_arrays()
    options = {"batch_size": batch_size, "max_iter": 5, "tol": None, "random_state": 0}
    shift, scale = np.array([0, 1e6, -3, 0, 1e3]), np.array([1e-90, 1, 1e5, 1e90, 2])
    expected = cgd.GDRegressor(**options).fit(X, y, sample_weight)
    actual = cgd.GDRegressor(**options).fit(
        (X + shift) * scale, y * 1e20 + 1e25, sample_weight * 1e-12
    )
    assert_close((actual.predict((X + shift) * scale) - 1e25) / 1e20, expected.predict(X), 1e-7)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("batch_size", [1, 7, 256, "full"])
@pytest.mark.parametrize(
    "options", [{}, {"l2": 1e6}, {"momentum": 0.9}, {"average": False}], ids=str
)
def test_automatic_rate_never_diverges(seed, batch_size, options):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(1.2, (1500, 6)) * 10.0 ** rng.integers(-3, 4, 6)
    y, sample_weight = (
        X @ (1 / X.std(axis=0)) + rng.standard_normal(1500) / 3,
        rng.lognormal(0, seed, 1500),
    )
    if seed % 2:
        X = sparse.csr_array(X * (rng.random(X.shape) < 0.3))
    model = cgd.GDRegressor(batch_size=batch_size, max_iter=30, tol=None, random_state=0, **options)
    model.fit(X, y, sample_weight)
    final_objective = compute_objective(
        X, y, model.coef_, model.intercept_, sample_weight, model.l2
    )
    constant_model_objective = compute_objective(
        X, y, np.zeros(6), np.average(y, weights=sample_weight), sample_weight
    )
    assert final_objective < constant_model_objective * (
        1.05 if options.get("average", True) else 3
    )


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("layout", ["C", "csr"])
@pytest.mark.parametrize("l2", [0, 0.1])
def test_stochastic_steps_converge(batch_size, layout, l2):
    X, y, sample_weight = DatasetSpec(3000, 12, layout=layout, is_weighted=True).create_arrays()
    model = cgd.GDRegressor(batch_size=batch_size, l2=l2, random_state=0).fit(X, y, sample_weight)
    assert model.converged_
    assert compute_relative_suboptimality(model, X, y, sample_weight, l2) < SUBOPTIMALITY_TOLERANCE


@pytest.mark.parametrize("options", [{"max_iter": 2, "batch_size": 500}, {"learning_rate": 1e-16}])
def test_reaching_max_iter_emits_convergence_warning(options):
    with pytest.warns(cgd.ConvergenceWarning, match="above its minimum"):
        model = cgd.GDRegressor(**options).fit(*make_correlated(1000))
    assert not model.converged_


@pytest.mark.parametrize("layout", ["C", "csr"])
def test_numeric_learning_rate_matches_sgd_function(layout):
    X, y, sample_weight = DatasetSpec(200, 6, layout=layout, is_weighted=True).create_arrays()
    common_options = {"learning_rate": 0.01, "l2": 0.1, "random_state": 3}
    model = cgd.GDRegressor(max_iter=4, tol=None, **common_options).fit(X, y, sample_weight)
    fit = cgd.sgd(X, y, epochs=4, sample_weight=sample_weight, **common_options)
    np.testing.assert_array_equal(flatten_parameters(model), flatten_parameters(fit))
    assert model.loss_curve_ == fit.loss_curve.tolist()


@pytest.mark.parametrize("batch_size", [1, 5, "full"])
@pytest.mark.parametrize(
    "options", [{"l2": 3.0}, {"l2": 0.1, "average": True}, {"momentum": 0.5}], ids=str
)
def test_sparse_updates_match_dense_updates(batch_size, options):
    X, y, sample_weight = DatasetSpec(
        700, 30, layout="csr", is_weighted=True, output_count=2
    ).create_arrays()
    model = cgd.GDRegressor(
        learning_rate=0.02, batch_size=batch_size, max_iter=3, tol=None, random_state=0, **options
    )
    assert_close(
        flatten_parameters(model.fit(X, y, sample_weight)),
        flatten_parameters(model.fit(X.toarray(), y, sample_weight)),
        1e-9,
    )


@pytest.mark.parametrize(
    ("schedule", "rate_multipliers"),
    [
        ("constant", [1, 1, 1]),
        ("invscaling", [1, 2**-0.5, 3**-0.5]),
        ("cosine", [1, 0.75, 0.25]),
        (lambda epoch: 0.5**epoch, [1, 0.5, 0.25]),
    ],
)
def test_schedule_momentum_and_averaging_match_recurrence(schedule, rate_multipliers):
    coefficient, velocity, path = 0, 0, []
    for rate_multiplier in rate_multipliers:
        velocity = 0.5 * velocity + 0.1 * rate_multiplier * (6 - 2 * coefficient) * 2
        path.append(coefficient := coefficient + velocity)
    for average, expected in (False, coefficient), (True, np.mean(path)):
        model = cgd.GDRegressor(
            learning_rate=0.1,
            schedule=schedule,
            momentum=0.5,
            average=average,
            max_iter=3,
            tol=None,
            fit_intercept=False,
        )
        assert model.fit([[2]], [6]).coef_[0] == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("layout", ["C", "csr"])
def test_warm_start_and_partial_fit_match_single_fit(layout):
    X, y, sample_weight = DatasetSpec(150, 6, layout=layout, is_weighted=True).create_arrays()
    options = {"learning_rate": 0.01, "batch_size": 4, "momentum": 0.6, "average": True}
    options |= {"tol": None, "random_state": 0}
    expected = cgd.GDRegressor(max_iter=5, **options).fit(X, y, sample_weight)
    warm_started = cgd.GDRegressor(max_iter=1, warm_start=True, **options)
    streamed = cgd.GDRegressor(**options)
    for _ in range(5):
        warm_started.fit(X, y, sample_weight)
        streamed.partial_fit(X, y, sample_weight)
    for model in warm_started, streamed:
        np.testing.assert_array_equal(flatten_parameters(model), flatten_parameters(expected))
        assert model.loss_curve_ == expected.loss_curve_


def test_early_stopping_restores_best_coefficients():
    X, y, _ = DatasetSpec(100, 80).create_arrays()
    parameter_history = []
    model = cgd.GDRegressor(
        batch_size=8,
        early_stopping=True,
        validation_fraction=0.3,
        random_state=0,
        callback=lambda model: parameter_history.append(flatten_parameters(model)),
    ).fit(X, y + X[:, 0] ** 3)
    best_epoch = np.argmin(model.validation_loss_curve_)
    assert best_epoch < model.n_iter_ - 1 < 100
    assert_close(flatten_parameters(model), parameter_history[best_epoch])


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": "full", "momentum": 0.9},
        {"batch_size": "full", "momentum": 0.95, "learning_rate": 0.1},
        {"learning_rate": 0.01, "schedule": "cosine", "max_iter": 100},
    ],
    ids=str,
)
def test_loss_increase_from_momentum_or_schedule_does_not_stop_fit(options):
    X, y, _ = DatasetSpec(2000, 5).create_arrays()
    assert (
        compute_relative_suboptimality(cgd.GDRegressor(random_state=0, **options).fit(X, y), X, y)
        < SUBOPTIMALITY_TOLERANCE
    )


def test_warm_start_uses_new_parameters_and_sample_weight():
    X, y, _ = DatasetSpec(2000, 5).create_arrays()
    model = cgd.GDRegressor(warm_start=True, batch_size=8, random_state=0)
    model.fit(X, y, np.full(2000, 1e6)).set_params(fit_intercept=False).fit(X, -y)
    assert model.intercept_ == 0
    assert (
        compute_relative_suboptimality(model, X, -y, fit_intercept=False) < SUBOPTIMALITY_TOLERANCE
    )
