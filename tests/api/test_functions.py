"""The public functions against exact arithmetic and finite differences."""

import collections
import dataclasses
import pickle
from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse, stats
from support import cases
from support.arrays import assert_close
from support.execution import measure_peak_bytes
from support.oracles import compute_objective, solve_with_lapack
from support.specs import DatasetSpec

import cgd


def test_cost_and_gradient_are_exact_on_small_integers(backend):
    X, y, sample_weight = [[1, 2], [3, 4], [5, 7]], [1, 0, 2], [1, 2, 3]
    # The residuals are 1 - 1, 0 - 3 and 2 - 4.
    assert (
        cgd.sum_squared_error(X, y, [2, -1], 1, sample_weight=sample_weight, backend=backend) == 15
    )
    assert cgd.quadratic_cost(X, y, [2, -1], 1, sample_weight=sample_weight, backend=backend) == 2.5
    coef_gradient, intercept_gradient = cgd.gradient(
        X, y, [2, -1], 1, sample_weight=sample_weight, backend=backend
    )
    assert (coef_gradient.tolist(), intercept_gradient) == ([48, 66], 12)


def test_gradient_matches_finite_differences(backend):
    X, y, sample_weight = DatasetSpec(50, 4, is_weighted=True, output_count=2).create_arrays()
    parameters = np.random.default_rng(0).standard_normal((2, 5))

    def compute_error(parameters):
        return cgd.sum_squared_error(
            X, y, parameters[:, :4], parameters[:, 4], sample_weight=sample_weight, backend=backend
        )

    perturbations = 1e-4 * np.eye(10).reshape(10, 2, 5)
    expected = np.reshape(
        [
            (compute_error(parameters + h) - compute_error(parameters - h)) / 2e-4
            for h in perturbations
        ],
        (2, 5),
    )
    actual = cgd.gradient(
        X, y, parameters[:, :4], parameters[:, 4], sample_weight=sample_weight, backend=backend
    )
    assert_close(np.column_stack(actual), expected, 1e-8)


def test_single_step_matches_analytic_value(backend):
    case = cases.make_one_minibatch_step_case()
    options = {"learning_rate": 0.1, "epochs": 1, "fit_intercept": False, "backend": backend}
    data = case["X"], case["y"]
    assert cgd.minibatch_gd(*data, batch_size=4, **options).coef == pytest.approx([case["coef"]])
    assert cgd.batch_gd(*data, **options).coef == pytest.approx([case["coef"]])
    summed = cgd.batch_gd(*data, reduction="sum", **options | {"learning_rate": 0.025})
    assert summed.coef == pytest.approx([case["coef"]])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_steps_match_exact_arithmetic(backend, batch_size):
    """Cover sample_weight, l2 and a partial last batch, which is also divided by batch_size."""
    rng = np.random.default_rng(0)
    X, y, sample_weight = (rng.integers(1, 5, shape) for shape in ((9, 2), 9, 9))
    parameters, learning_rate, l2 = (
        np.array([Fraction(1), Fraction(-1), Fraction(2)]),
        Fraction(1, 64),
        Fraction(1, 2),
    )
    step_scale, total_cost = learning_rate / (batch_size * Fraction(int(sample_weight.sum()), 9)), 0
    for start in range(0, 9, batch_size):
        step = 0
        for i in range(start, min(9, start + batch_size)):
            x = np.array([*X[i].tolist(), 1], object)
            residual = int(y[i]) - parameters @ x
            step += int(sample_weight[i]) * (residual * x - l2 * parameters * [1, 1, 0])
            total_cost += int(sample_weight[i]) * residual**2 / 2
        parameters = parameters + step_scale * step
    fit = cgd.minibatch_gd(
        X,
        y,
        learning_rate=1 / 64,
        epochs=1,
        batch_size=batch_size,
        sampling="in_order",
        l2=0.5,
        sample_weight=sample_weight,
        initial_coef=[1, -1],
        initial_intercept=2,
        backend=backend,
    )
    assert_close(np.append(fit.coef, fit.intercept), parameters.astype(float), 1e-14)
    assert_close(fit.loss_curve, [float(total_cost / int(sample_weight.sum()))], 1e-14)


def record_batch_indices(sampling, batch_size, epochs):
    """Return the row indices of each batch. With X = I, a step updates only those coefficients."""
    fit = cgd.minibatch_gd(
        np.eye(4),
        np.ones(4),
        learning_rate=1e-6,
        epochs=epochs,
        batch_size=batch_size,
        sampling=sampling,
        fit_intercept=False,
        keep_path="step",
        random_state=0,
    )
    return [tuple(np.flatnonzero(change)) for change in np.diff(fit.coef_path, axis=0)]


def test_shuffles_are_uniform():
    batches = record_batch_indices("shuffle", 1, 6000)
    counts = collections.Counter(tuple(batches[i : i + 4]) for i in range(0, len(batches), 4))
    assert len(counts) == 24 and all(len(set(order)) == 4 for order in counts)
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_draws_are_uniform_distinct_and_independent():
    batches = record_batch_indices("draw", 2, 6000)
    assert all(len(batch) == 2 for batch in batches)
    counts = collections.Counter(zip(batches[::2], batches[1::2], strict=True))
    assert len(counts) == 36
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize("l2", [0, 0.5])
def test_batch_descent_reaches_the_closed_form(backend, l2):
    X, y, sample_weight = DatasetSpec(200, 5, is_weighted=True, output_count=2).create_arrays()
    fit = cgd.batch_gd(
        X, y, learning_rate=0.4, epochs=300, l2=l2, sample_weight=sample_weight, backend=backend
    )
    coef, intercept = solve_with_lapack(X, y, sample_weight, l2)
    assert_close(fit.coef, coef)
    assert_close(fit.intercept, intercept)


def test_mean_reduction_is_invariant_to_sample_weight_scale():
    X, y, sample_weight = DatasetSpec(100, 3, is_weighted=True).create_arrays()
    expected, actual = (
        cgd.sgd(
            X, y, learning_rate=0.01, epochs=2, sample_weight=sample_weight * scale, random_state=0
        )
        for scale in (1, 1e9)
    )
    assert_close(expected.coef, actual.coef)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_sparse_updates_match_dense_updates(batch_size):
    X, y, sample_weight = DatasetSpec(400, 30, layout="csr", is_weighted=True).create_arrays()
    options = {
        "learning_rate": 0.05,
        "epochs": 3,
        "l2": 4.0,
        "random_state": 0,
        "sample_weight": sample_weight,
    }
    fits = [
        cgd.minibatch_gd(matrix, y, batch_size=batch_size, **options) for matrix in (X, X.toarray())
    ]
    assert_close(fits[0].coef, fits[1].coef)


def test_float32_sums_over_many_rows_are_accurate():
    X = np.full((3_000_000, 2), 0.1, np.float32)
    y, coef = np.ones(len(X), np.float32), np.zeros(2, np.float32)
    assert cgd.sum_squared_error(X, X[:, 0], coef) == pytest.approx(len(X) * 0.005, rel=1e-6)
    coef_gradient = cgd.gradient(X, y, coef)[0]
    assert coef_gradient.dtype == np.float32 and coef_gradient == pytest.approx(
        [-0.1 * len(X)] * 2, rel=1e-6
    )


def test_paths_loss_curve_and_callback_are_consistent():
    X, y, _ = DatasetSpec(10, 2).create_arrays()
    callback_fits = []
    fit = cgd.minibatch_gd(
        X,
        y,
        learning_rate=0.1,
        epochs=9,
        batch_size=4,
        keep_path="step",
        initial_coef=[1, 2],
        callback=lambda fit: callback_fits.append(fit) or len(callback_fits) == 3,
    )
    assert (fit.coef_path.shape, fit.intercept_path.shape, fit.loss_curve.shape) == (
        (10, 2),
        (10,),
        (3,),
    )
    assert fit.coef_path[0].tolist() == [1, 2]
    np.testing.assert_array_equal([f.coef for f in callback_fits], fit.coef_path[3::3])
    batch = cgd.batch_gd(X, y, learning_rate=0.1, epochs=3, keep_path="epoch")
    path_objectives = [
        compute_objective(X, y, c, b)
        for c, b in zip(batch.coef_path, batch.intercept_path, strict=True)
    ]
    assert_close(batch.loss_curve, path_objectives[:-1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = None


@pytest.mark.parametrize("create_random_state", [int, np.random.default_rng, np.random.RandomState])
def test_random_state_determines_result(create_random_state):
    X, y, _ = DatasetSpec(50, 2).create_arrays()
    expected, same_seed, other_seed = (
        cgd.sgd(X, y, learning_rate=0.1, epochs=1, random_state=create_random_state(seed)).coef
        for seed in (1, 1, 2)
    )
    assert (expected == same_seed).all() and (expected != other_seed).all()


@pytest.mark.parametrize("batch_size", [1, 16, 500])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, np.float32])
def test_divergence_error_suggests_stable_learning_rate(backend, batch_size, reduction, convert):
    X, y, sample_weight = DatasetSpec(500, 4, is_weighted=True).create_arrays()
    X = convert(X * [1, 10, 1000, 1])
    options = {
        "epochs": 20,
        "batch_size": batch_size,
        "reduction": reduction,
        "sample_weight": sample_weight,
    }
    with pytest.raises(
        cgd.DivergenceError, match=r"epoch \d+.*Try learning_rate="
    ) as exception_info:
        cgd.minibatch_gd(X, y, learning_rate=0.01, keep_path="epoch", backend=backend, **options)
    error = pickle.loads(pickle.dumps(exception_info.value))
    assert len(error.loss_curve) == error.epoch == len(error.coef_path) - 1
    fit = cgd.minibatch_gd(X, y, learning_rate=error.suggested_rate, random_state=0, **options)
    assert compute_objective(X, y, fit.coef, fit.intercept, sample_weight) < compute_objective(
        X, y, np.zeros(4), 0, sample_weight
    )


@pytest.mark.parametrize("row_count", [20, 100_000])
def test_divergence_on_last_step_raises(row_count):
    X, y = np.zeros((row_count, 2)), np.ones(row_count)
    X[-1] = 1e4
    y[-1] = 2
    with pytest.raises(cgd.DivergenceError):
        cgd.sgd(X, y, learning_rate=0.1, epochs=1, sampling="in_order")


def test_batch_gd_above_stability_limit_raises():
    X, y, _ = DatasetSpec(300, 3).create_arrays()
    A = np.column_stack([X, np.ones(300)])
    limit = 2 / np.linalg.eigvalsh(A.T @ A / 300)[-1]
    assert np.diff(cgd.batch_gd(X, y, learning_rate=0.99 * limit, epochs=50).loss_curve).max() < 0
    with pytest.raises(cgd.DivergenceError):
        cgd.batch_gd(X, y, learning_rate=1.01 * limit, epochs=50)


def test_unsampled_outlying_target_does_not_raise_divergence_error():
    X, _, _ = DatasetSpec(50_000, 3).create_arrays()
    y = np.zeros(len(X))
    y[12_345] = 1e6
    fit = cgd.sgd(X, y, learning_rate=1e-3, epochs=2, random_state=0)
    assert compute_objective(X, y, fit.coef, fit.intercept) < 1.1 * compute_objective(
        X, y, np.zeros(3), 0
    )


def test_minimize_returns_path_and_validates_gradient():
    path = cgd.minimize(lambda v: 2 * v, [[1, 2]], learning_rate=0.25, steps=3)
    np.testing.assert_array_equal(path, 0.5 ** np.arange(4)[:, None, None] * [[1, 2]])
    assert cgd.minimize(lambda v: 2 * v, 4, learning_rate=0.25, steps=2).tolist() == [4, 2, 1]
    for step_count in 50, 5000:
        with pytest.raises(cgd.DivergenceError):
            cgd.minimize(lambda v: 2 * v, 1.0, learning_rate=1.5, steps=step_count)
    with pytest.raises(ValueError, match="grad returned shape"):
        cgd.minimize(lambda v: 1.0, [1, 2], learning_rate=0.1, steps=1)


@pytest.mark.parametrize(
    "spec",
    [DatasetSpec(400_000, 5, is_weighted=True), DatasetSpec(400_000, 5, "float32", "F")],
    ids=str,
)
def test_functions_do_not_copy_features(spec):
    X, y, sample_weight = spec.create_arrays()
    options = {"sample_weight": sample_weight, "n_jobs": 2}
    assert measure_peak_bytes(lambda: cgd.gradient(X, y, np.ones(5), **options)) < len(y) / 2
    assert (
        measure_peak_bytes(lambda: cgd.sum_squared_error(X, y, np.ones(5), **options)) < len(y) / 2
    )
    X = np.ascontiguousarray(X)
    assert measure_peak_bytes(
        lambda: cgd.sgd(X, y, learning_rate=0.01, epochs=2, **options)
    ) < 6 * len(y)


@pytest.mark.parametrize(
    "spec", [DatasetSpec(43, 3), DatasetSpec(43, 17, "float32", "F", True, 3)], ids=str
)
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("batch_size", [1, 8, 43])
@pytest.mark.parametrize("l2", [0, 0.3])
@pytest.mark.parametrize("keep_path", [None, "step"])
def test_fixed_intercept_equals_shifted_target(backend, spec, is_sparse, batch_size, l2, keep_path):
    X, y, sample_weight = spec.create_arrays()
    X, intercept = sparse.csr_array(X) if is_sparse else X, np.array([5.0, 0.0, -2.0])
    intercept = intercept if spec.output_count else intercept[0]
    options = {"learning_rate": 0.01, "epochs": 2, "batch_size": batch_size, "l2": l2}
    options |= {"fit_intercept": False, "sample_weight": sample_weight, "random_state": 0}
    expected = cgd.minibatch_gd(X, y - intercept, backend="numpy", **options)
    actual = cgd.minibatch_gd(
        X, y, initial_intercept=intercept, keep_path=keep_path, backend=backend, **options
    )
    assert_close(actual.coef, expected.coef, spec.tolerance)
    assert_close(actual.loss_curve, expected.loss_curve, spec.tolerance)
    assert np.all((actual.intercept_path if keep_path else actual.intercept) == intercept)


@pytest.mark.parametrize("batch_size", [1, 8, 600])  # 600 rows of this length are read in place
def test_fixed_intercept_equals_shifted_target_with_multiple_threads(batch_size):
    X, y, _ = DatasetSpec(4500, 131).create_arrays()
    options = {"learning_rate": 1e-3, "epochs": 1, "batch_size": batch_size, "random_state": 0}
    options |= {"fit_intercept": False, "n_jobs": 2}
    actual = cgd.minibatch_gd(X, y, initial_intercept=5, **options)
    assert_close(actual.coef, cgd.minibatch_gd(X, y - 5, **options).coef)
