"""Least squares against certified values and exact arithmetic, and its invariances."""

import numpy as np
import pytest
from comparison import datasets
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from support import cases
from support.arrays import assert_close, flatten_parameters, to_dense
from support.oracles import assert_exact, solve_ols_exactly, solve_with_lapack
from support.specs import DatasetSpec, parametrize_datasets
from support.streams import fit_batch_and_streamed, fit_in_chunks

import cgd

SEEDS = range(8)


def prepend_intercept(coef, intercept, options):
    return np.append(intercept, coef) if options["fit_intercept"] else coef


@pytest.mark.parametrize("name", datasets.NIST)
def test_nist_coefficients_and_stderr_match_certified_values(name, backend, instruction_set):
    X, y, options, coef, stderr = datasets.load_nist(name)
    model = cgd.PolynomialRegression(**options, backend=backend).fit(X, y)
    assert (
        datasets.count_correct_digits(
            prepend_intercept(model.coef_, model.intercept_, options), coef
        )
        >= 13
    )
    actual_stderr = prepend_intercept(model.coef_stderr_, model.intercept_stderr_, options)
    assert datasets.count_correct_digits(actual_stderr, stderr) >= 10
    fit = cgd.least_squares(X, y, **options, backend=backend)
    np.testing.assert_array_equal(flatten_parameters(fit), flatten_parameters(model))


@pytest.mark.parametrize("name", datasets.NIST)
def test_single_row_partial_fit_matches_nist_certified_values(name):
    X, y, options, coef, _ = datasets.load_nist(name)
    model = fit_in_chunks(cgd.PolynomialRegression(**options), X, y, 1)
    digits = datasets.count_correct_digits(
        prepend_intercept(model.coef_, model.intercept_, options), coef
    )
    assert digits >= (7 if name.startswith("Wampler") else 11)


@pytest.mark.parametrize("name", datasets.NIST)
def test_tiled_nist_data_matches_certified_values(name):
    X, y, options, coef, _ = datasets.load_nist(name)
    model = cgd.PolynomialRegression(**options).fit(np.tile(X, (5000, 1)), np.tile(y, 5000))
    assert (
        datasets.count_correct_digits(
            prepend_intercept(model.coef_, model.intercept_, options), coef
        )
        >= 9
    )


@pytest.mark.parametrize(
    "make_case",
    [
        cases.make_timestamp_plus_indicator_case,
        cases.make_millisecond_trend_case,
        cases.make_sparse_mixed_scale_case,
        cases.make_sgd_sparse_intercept_case,
        cases.make_sgd_weight_scale_case,
    ],
)
def test_badly_scaled_data_matches_exact_solution(make_case, backend):
    case = make_case()
    model = cgd.LinearRegression(backend=backend).fit(**case)
    exact = solve_ols_exactly(**case | {"X": to_dense(case["X"])})
    assert_exact(model, exact)
    np.testing.assert_allclose(model.coef_stderr_, exact["stderr"], rtol=1e-9)
    assert model.rank_ == case["X"].shape[1]


@pytest.mark.parametrize("order", "CF")
def test_float32_with_many_rows_matches_exact_solution(order):
    case = cases.make_float32_many_rows_case()
    assert_exact(
        cgd.LinearRegression().fit(np.asarray(case["X"], order=order), case["y"]), case, 1e-9
    )


def test_zero_weights_remove_rows():
    case = cases.make_zero_weights_case()
    X, y, sample_weight = (a[:4] for a in case.values())
    model = cgd.LinearRegression().fit(**case)
    assert_close(
        flatten_parameters(model),
        flatten_parameters(cgd.LinearRegression().fit(X, y, sample_weight)),
        1e-12,
    )
    assert_close(model.predict(X), y, 1e-13)


@parametrize_datasets
@pytest.mark.parametrize("l2", [0, 0.3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_fit_and_partial_fit_match_lapack(spec, l2, fit_intercept):
    X, y, sample_weight = spec.create_arrays()
    expected = np.append(*solve_with_lapack(X, y, sample_weight, l2, fit_intercept))
    model = cgd.LinearRegression(l2=l2, fit_intercept=fit_intercept)
    assert_close(flatten_parameters(model.fit(X, y, sample_weight)), expected, 1e-9)
    model = cgd.LinearRegression(l2=l2, fit_intercept=fit_intercept)
    assert_close(
        flatten_parameters(fit_in_chunks(model, X, y, 1 + spec.row_count // 5, sample_weight)),
        expected,
        1e-9,
    )


def make_random_dataset(seed):
    """Return (rng, X, y). X may be underdetermined; odd seeds add a dependent column."""
    rng = np.random.default_rng(seed)
    row_count, column_count = int(rng.choice([6, 40, 5000])), int(rng.integers(2, 12))
    X = rng.integers(-1000, 1000, (row_count, column_count)) / 64
    if seed % 2:
        X[:, -1] = X[:, 0] * 2
    return rng, X, X.sum(axis=1) + rng.standard_normal(row_count)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("degree", [1, 2])
def test_predictions_are_invariant_to_column_shift_and_scale(seed, degree):
    rng, X, y = make_random_dataset(seed)
    X_new = X[:5] + rng.standard_normal(X[:5].shape).round(1)
    shift = rng.integers(-(10**5), 10**5, X.shape[1])
    scale = 10.0 ** rng.integers(-30, 30, X.shape[1])
    expected = cgd.PolynomialRegression(degree).fit(X, y)
    actual = cgd.PolynomialRegression(degree).fit((X + shift) * scale, y)
    assert actual.rank_ == expected.rank_
    assert_close(actual.predict((X_new + shift) * scale), expected.predict(X_new), 1e-8)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("l2", [0, 0.5])
def test_integer_weights_repeat_or_remove_rows(seed, degree, l2):
    rng, X, y = make_random_dataset(seed)
    counts = np.append(2, rng.integers(0, 4, len(y) - 1))
    actual = cgd.least_squares(X, y, degree=degree, l2=l2, sample_weight=counts)
    expected = cgd.least_squares(X.repeat(counts, axis=0), y.repeat(counts), degree=degree, l2=l2)
    assert_close(flatten_parameters(actual), flatten_parameters(expected), 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("degree", [1, 3])
def test_partial_fit_is_invariant_to_chunking_and_order(seed, degree):
    rng, X, y = make_random_dataset(seed)
    X, sample_weight = X[:, -4:] + 100, rng.uniform(0.1, 2, len(y))
    expected = cgd.PolynomialRegression(degree).fit(X, y, sample_weight)
    first_chunk, *remaining_chunks = np.split(
        np.argsort(X[:, 0]), np.sort(rng.integers(1, len(y), 6))
    )
    model = cgd.PolynomialRegression(degree).fit(
        X[first_chunk], y[first_chunk], sample_weight[first_chunk]
    )
    for row_indices in remaining_chunks[::-1]:
        model.partial_fit(X[row_indices], y[row_indices], sample_weight[row_indices])
    assert model.rank_ == expected.rank_
    assert_close(model.predict(X + 1), expected.predict(X + 1), 1e-8)


def test_partial_fit_on_sorted_chunks_matches_exact_solution():
    X, y, chunk_size = cases.make_sorted_chunks_case().values()
    model, exact = fit_in_chunks(cgd.LinearRegression(), X, y, chunk_size), solve_ols_exactly(X, y)
    assert_exact(model, exact)
    assert_close(model.coef_stderr_, exact["stderr"], 1e-12)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("design", ["dense", "sparse", "dependent", "ill-conditioned", "wide"])
def test_many_outputs_match_separate_fits(design, fit_intercept, backend):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4 if design == "wide" else 1500, 6))
    if design == "sparse":
        X = sparse.csr_array(X * (X > 1.4))
    elif design != "dense":
        X[:, 0] = X[:, 1] + 1e-5 * X[:, 0] * (design == "ill-conditioned")
    y, sample_weight = 5 + rng.standard_normal((X.shape[0], 150)), 0.5 + rng.random(X.shape[0])
    estimator = cgd.LinearRegression(fit_intercept=fit_intercept, backend=backend)
    for model in fit_batch_and_streamed(estimator, X, y, sample_weight):
        for k in 0, 64, 149:
            expected = clone(estimator).fit(X, y[:, k], sample_weight)
            assert_close(model.coef_[k], expected.coef_, 1e-8)
            np.testing.assert_allclose(model.coef_stderr_[k], expected.coef_stderr_, rtol=1e-7)


@pytest.mark.parametrize("row_count", [0, 10])
def test_zero_weight_first_chunk_leaves_linear_regression_unfitted(row_count):
    X, y, _ = DatasetSpec(60, 3).create_arrays()
    model = cgd.LinearRegression().partial_fit(X[:row_count], y[:row_count], np.zeros(row_count))
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert_exact(model.partial_fit(X, y), solve_ols_exactly(X, y), 1e-10)
