"""`converged_` against the exact optimum, on ill-conditioned data."""

from dataclasses import dataclass, replace
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from comparison import datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, sparse
from support.oracles import compute_relative_suboptimality

import cgd
from cgd._solvers import conjugate_gradient, preconditioner
from cgd._training import gradient_descent


@dataclass(frozen=True)
class ProblemSpec:
    seed: int = 0
    row_count: int = 2000
    column_count: int = 12
    output_count: int = 1
    pair_differences: tuple[float, ...] = ()  # relative, between two nearly equal columns
    outlier_count: int = 0
    outlier_size: float = 1e6
    large_weight_count: int = 0
    large_weight: float = 1e12
    has_dependent_columns: bool = False
    density: float = 1.0
    offset: float = 0.0
    is_sorted: bool = False
    l2: float = 0.0
    fit_intercept: bool = True
    container: str = "dense"
    dtype: str = "float64"
    backend: str = "auto"
    allows_gram: bool = True  # False forces the path for column_count > MAX_COLUMNS


class Problem:
    """X, y and sample_weight, with a well-conditioned basis of X's columns for the oracle."""

    def __init__(self, spec):
        self.spec, rng = spec, np.random.default_rng(spec.seed)
        row_count, column_count, pair_count = (
            spec.row_count,
            spec.column_count,
            len(spec.pair_differences),
        )
        X = rng.standard_normal((row_count, column_count)) + spec.offset * (
            rng.random(column_count) < 0.3
        )
        X *= rng.random((row_count, column_count)) < np.where(
            rng.random(column_count) < 0.1, 1, spec.density
        )
        X *= 10.0 ** rng.integers(-2, 3, column_count)
        factors = rng.standard_normal((row_count, pair_count))
        signal = factors * X[:, :pair_count]
        signal /= signal.std(axis=0)
        y = (
            X
            / (X.std(axis=0) + ~X.any(axis=0))
            @ rng.standard_normal((column_count, spec.output_count))
        )
        y = y / column_count**0.5 + signal @ rng.standard_normal((pair_count, spec.output_count))
        y += 0.3 * rng.standard_normal(y.shape)
        copies = X[:, :pair_count] * (1 + factors * spec.pair_differences)
        outliers = rng.choice(row_count, spec.outlier_count, replace=False)
        X[outliers, pair_count:] = spec.outlier_size * rng.uniform(
            size=(len(outliers), column_count - pair_count)
        ) ** (spec.seed % 2)
        X, copies = X.astype(spec.dtype), copies.astype(spec.dtype)
        # X = basis @ mixing holds exactly, because nearly equal numbers subtract without error.
        basis = np.column_stack([X, copies - X[:, :pair_count]]).astype(np.float64)
        X, mixing = np.column_stack([X, copies]), np.eye(column_count + pair_count)
        mixing[range(pair_count), range(column_count, column_count + pair_count)] = 1
        if spec.has_dependent_columns:
            levels = np.eye(4, dtype=spec.dtype)[rng.integers(4, size=row_count)]
            X = np.column_stack([X, levels, X[:, -1], levels[:, 0] + levels[:, 1]])
            basis, mixing = np.column_stack([basis, levels]), linalg.block_diag(mixing, np.eye(4))
            mixing = np.column_stack([mixing, mixing[:, -5], mixing[:, -4] + mixing[:, -3]])
        sample_weight = np.ones(row_count)
        sample_weight[rng.choice(row_count, spec.large_weight_count, replace=False)] = (
            spec.large_weight
        )
        order = np.argsort(y[:, 0]) if spec.is_sorted else np.arange(row_count)
        self.X, self.y, self.sample_weight = X[order], y[order], sample_weight[order]
        self.basis, self.mixing = basis[order], mixing

    def fit_model(self, model):
        spec, X = self.spec, self.X
        if spec.container == "csr":
            X = sparse.csr_array(X)
        elif spec.container == "dask":
            X = da.from_array(X, (len(X) // 3 + 1, -1))
        model.set_params(l2=spec.l2, fit_intercept=spec.fit_intercept, backend=spec.backend)
        max_columns = preconditioner.MAX_COLUMNS * spec.allows_gram
        with mock.patch.object(preconditioner, "MAX_COLUMNS", max_columns):
            return model.fit(X, self.y, self.sample_weight if spec.large_weight_count else None)

    def compute_objectives(self, model):
        coef = model.coef_.astype(np.longdouble)
        residuals = self.y - self.X @ coef.T - model.intercept_
        mean_squares = np.average(residuals**2, axis=0, weights=self.sample_weight)
        return (mean_squares + self.spec.l2 * (coef**2).sum(axis=1)).astype(np.float64) / 2

    def compute_minima(self):
        """Solve by Householder QR with sorted rows and pivoted columns, stable for any weights."""
        spec, basis = self.spec, self.basis
        penalty = np.zeros((0, basis.shape[1]))
        if spec.l2:
            # The minimum ‖coef‖ with mixing @ coef = v is ‖pinv(mixing) @ v‖.
            penalty = spec.l2**0.5 * np.linalg.pinv(self.mixing)
        elif spec.has_dependent_columns and spec.fit_intercept:
            basis, penalty = basis[:, :-1], penalty[:, :-1]
        if spec.fit_intercept:
            basis, penalty = (
                np.pad(basis, [(0, 0), (0, 1)], constant_values=1),
                np.pad(penalty, [(0, 0), (0, 1)]),
            )
        sqrt_weights = np.sqrt(self.sample_weight / self.sample_weight.sum())[:, None]
        A = np.vstack([basis * sqrt_weights, penalty])
        targets = np.pad(self.y * sqrt_weights, [(0, len(penalty)), (0, 0)])
        A = A[:, A.any(axis=0)]
        A /= [np.median(np.abs(column[column != 0])) for column in A.T]
        order = np.argsort(-np.abs(A).max(axis=1))
        Q = linalg.qr(A[order], mode="economic", pivoting=True)[0]
        residuals = targets[order] - Q @ (Q.T @ targets[order])
        return (residuals**2).sum(axis=0) / 2


@st.composite
def draw_spec(draw):
    def choose(*values):
        return draw(st.sampled_from(values))

    outlier_count, large_weight_count = choose(0, 0, 1, 3), choose(0, 0, 1, 2, 5)
    dtype, large_weight = choose("float64", "float64", "float32"), choose(1e3, 1e8, 1e12)
    # A difference must exceed the rounding error of its columns' weighted norms.
    min_exponent = -11 if not large_weight_count else -11 + int(np.log10(large_weight)) // 2
    exponents = st.integers(max(min_exponent, -5 if dtype == "float32" else -11), -3)
    return ProblemSpec(
        seed=draw(st.integers(0, 1000)),
        row_count=choose(400, 400, 2000, 13_000),
        column_count=choose(5, 12, 30),
        output_count=choose(1, 1, 3),
        pair_differences=tuple(10.0**e for e in draw(st.lists(exponents, max_size=4))),
        outlier_count=outlier_count,
        outlier_size=choose(1e3, 1e6, 1e8),
        large_weight_count=large_weight_count,
        large_weight=large_weight,
        has_dependent_columns=choose(False, True),
        density=choose(1.0, 0.1),
        offset=choose(0.0, 50.0, 1e4),
        is_sorted=choose(False, True),
        l2=choose(0.0, 0.0, 1e-12, 1e-3),
        fit_intercept=choose(True, False),
        container=choose("dense", "dense", "csr", "csr", "dask"),
        dtype=dtype,
        backend=choose("auto", "auto", "numpy"),
        allows_gram=choose(True, False),
    )


def assert_reaches_optimum(spec, **parameters):
    problem = Problem(spec)
    model = problem.fit_model(cgd.GDRegressor(**parameters))
    assert model.converged_
    # A row that is an outlier and has a large weight amplifies coefficient rounding.
    row_errors = np.abs(problem.X) @ np.spacing(np.abs(model.coef_.T))
    rounding_error = np.average(row_errors**2, axis=0, weights=problem.sample_weight)
    limits = (1 + model.tol) * problem.compute_minima() + rounding_error
    assert (problem.compute_objectives(model) <= limits).all()
    return model


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(draw_spec())
def test_fit_converges_to_exact_optimum(spec):
    assert_reaches_optimum(spec)


@pytest.mark.parametrize(
    "spec",
    [
        ProblemSpec(14, 400, 5, 3, (1e-5,), 3, 1e8, 5, 1e3, density=0.1, offset=50, is_sorted=True),
        ProblemSpec(952, 400, 12, 3, (), 3, 1e8, 1, 1e3, density=0.1, offset=1e4, is_sorted=True),
        ProblemSpec(
            862, 400, 12, 3, (1e-3,) * 4, 3, 1e8, 1, fit_intercept=False, allows_gram=False
        ),
        ProblemSpec(287, 400, 30, 3, (1e-9,), 3, 1e8, 2, 1e3, density=0.1, is_sorted=True),
        ProblemSpec(
            546,
            400,
            12,
            1,
            (1e-11,),
            1,
            1e8,
            density=0.1,
            offset=1e4,
            fit_intercept=False,
            container="csr",
            allows_gram=False,
        ),
    ],
    ids=[
        "nearly equal rare columns",
        "rare large values among outliers",
        "outlier of large weight",
        "pair that is stored only in outlying rows",
        "such a pair without a Gram matrix",
    ],
)
def test_fit_with_outliers_reaches_optimum(spec):
    assert_reaches_optimum(spec)


@pytest.mark.parametrize("outlier", [0, 1e8])
def test_slow_interpolation_is_exact_beside_outlying_target(outlier):
    rng = np.random.default_rng(0)
    X = sparse.random_array((300, 5000), density=0.02, format="csr", rng=rng)
    X, y = sparse.csr_array(X * 10.0 ** rng.uniform(-3, 0, (300, 1))), rng.normal(size=300)
    y[0] += outlier
    model = cgd.GDRegressor(max_iter=5000).fit(X, y)
    assert model.converged_
    assert model.n_iter_ > conjugate_gradient.STRICT_EPOCH_COUNT
    np.testing.assert_allclose(model.predict(X), y, rtol=0, atol=1e-3)


def test_slow_overdetermined_fit_keeps_strict_tolerance():
    spec = ProblemSpec(856, 400, 30, pair_differences=(1e-4, 1e-5, 1e-5), large_weight_count=5)
    spec = replace(spec, has_dependent_columns=True, density=0.1, offset=1e4, is_sorted=True)
    problem = Problem(replace(spec, fit_intercept=False, container="csr", allows_gram=False))
    with pytest.warns(cgd.ConvergenceWarning):
        model = problem.fit_model(cgd.GDRegressor(max_iter=400))
    assert problem.compute_objectives(model) > 1.01 * problem.compute_minima()
    assert not model.converged_


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("allows_gram", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"pair_differences": (1e-11, 1e-11, 1e-9, 1e-6), "has_dependent_columns": True},
        {"pair_differences": (1e-11, 1e-8), "density": 0.1, "container": "csr", "output_count": 3},
        {"outlier_count": 3, "outlier_size": 1e8, "pair_differences": (1e-4,), "seed": 1},
        {"pair_differences": (1e-3, 1e-11, 1e-10), "offset": 50.0},
        {"large_weight_count": 2, "container": "dask"},
    ],
    ids=str,
)
def test_fit_converges_on_each_kind_of_ill_conditioning(options, allows_gram, fit_intercept):
    options = options | {"allows_gram": allows_gram, "fit_intercept": fit_intercept}
    assert_reaches_optimum(ProblemSpec(row_count=13_000, column_count=20, **options))


def test_tiny_eigenvalues_in_one_block_of_gram_matrix_are_detected():
    options = {"large_weight_count": 1, "offset": 1e4, "l2": 1e-3, "has_dependent_columns": True}
    assert_reaches_optimum(ProblemSpec(2052, 14_000, 60, 3, fit_intercept=False, **options))


def test_sample_without_outlying_row_does_not_certify_convergence():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((14_000, 250))
    y = X @ rng.standard_normal(250) / 250**0.5 + 0.3 * rng.standard_normal(len(X))
    X[7] = 999_999
    model = cgd.GDRegressor().fit(X, y)
    assert model.converged_
    assert compute_relative_suboptimality(model, X, y) < model.tol


@pytest.mark.parametrize("estimator_class", [cgd.GDRegressor, cgd.LinearRegression])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_wide_sparse_fit_resolves_nearly_equal_columns(estimator_class, is_sorted):
    rng, row_count = np.random.default_rng(0), 20_000
    levels = np.arange(row_count) % 4200
    indicators = sparse.csr_array((np.ones(row_count), (np.arange(row_count), levels)))
    originals = rng.standard_normal((row_count, 4)) * (
        rng.random((row_count, 4)) < [1, 1, 0.1, 0.02]
    )
    near_copies = originals * (
        1 + rng.standard_normal(originals.shape) * [1e-11, 1e-7, 1e-11, 1e-9]
    )
    differences = (near_copies - originals) / (near_copies - originals).std(axis=0)
    y = differences.sum(axis=1) + levels % 3 + 0.3 * rng.standard_normal(row_count)
    # Subtracting each level's means eliminates the indicators exactly.
    columns = np.column_stack([originals, differences, y])
    columns -= (indicators.T @ columns / np.bincount(levels)[:, None])[levels]
    expected = np.linalg.lstsq(columns[:, :-1], columns[:, -1])[1][0]
    order = np.argsort(y) if is_sorted else slice(None)
    X, y = sparse.hstack([indicators, originals, near_copies]).tocsr()[order], y[order]
    model = estimator_class().fit(X, y)
    assert np.sum((model.predict(X) - y) ** 2) == pytest.approx(expected, rel=1e-4)
    assert np.abs(model.coef_[:4200]).max() < 10


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_huge_offset_is_fitted_with_intercept_and_rejected_without(container, backend):
    X = np.random.default_rng(0).standard_normal((200, 2))
    y = X @ [1, 2]
    X[:, 0] = 1e155 + 1e145 * X[:, 0]
    model = cgd.GDRegressor(backend=backend).fit(container(X), y)
    np.testing.assert_allclose(model.coef_, [1e-145, 2], rtol=1e-4)
    with pytest.raises(ValueError, match="overflow"):
        cgd.GDRegressor(fit_intercept=False, backend=backend).fit(container(X), y)


@pytest.mark.parametrize("tol", [None, 1e-18])
@pytest.mark.parametrize("allows_gram", [True, False])
@pytest.mark.parametrize("seed", [0, 2, 9, 23])
def test_iterating_to_rounding_error_keeps_dependent_coefficients_bounded(seed, tol, allows_gram):
    spec = ProblemSpec(
        seed,
        pair_differences=(1e-9,),
        has_dependent_columns=True,
        is_sorted=True,
        allows_gram=allows_gram,
    )
    problem = Problem(spec)
    model = problem.fit_model(cgd.GDRegressor(tol=tol, max_iter=300))
    assert problem.compute_objectives(model) == pytest.approx(problem.compute_minima(), rel=1e-6)
    assert np.abs(model.coef_[:, -6:-2]).max() < 1 + 1e-6 * np.abs(model.coef_).max()


def test_stochastic_fit_is_checked_against_exact_optimum():
    with pytest.warns(cgd.ConvergenceWarning, match="above its minimum"):
        model = cgd.GDRegressor(batch_size=16, max_iter=30, random_state=0)
        Problem(ProblemSpec(row_count=14_000, pair_differences=(1e-11,))).fit_model(model)
    assert not model.converged_


def test_stochastic_fit_does_not_converge_to_uncertified_optimum(monkeypatch):
    monkeypatch.setattr(gradient_descent, "MAX_OPTIMUM_PASSES", 1)
    with pytest.warns(cgd.ConvergenceWarning):
        model = cgd.GDRegressor(batch_size=16, max_iter=30, random_state=0)
        Problem(ProblemSpec(pair_differences=(1e-11,), allows_gram=False)).fit_model(model)
    assert not model.converged_


@pytest.mark.parametrize(
    ("name", "max_epochs"), [("diabetes", 1), ("california", 4), ("diamonds", 4)]
)
def test_convergence_check_adds_no_epochs_on_real_datasets(name, max_epochs):
    assert cgd.GDRegressor().fit(*datasets.REAL[name]()).n_iter_ <= max_epochs


@pytest.mark.parametrize("seed", [5066, 1, 2, 3])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_closed_form_preserves_rank_with_several_nearly_equal_pairs(seed, fit_intercept):
    differences = 1e-3, 1e-11, 1e-10, 1e-10
    spec = ProblemSpec(seed, 14_000, 5, 1, differences, offset=50.0, fit_intercept=fit_intercept)
    problem = Problem(spec)
    model = cgd.LinearRegression(fit_intercept=fit_intercept).fit(problem.X, problem.y)
    assert model.rank_ == 9
    assert np.mean((model.predict(problem.X) - problem.y) ** 2) < 1.05 * 0.3**2
