"""Least squares under any penalty, from the covariances and with no pass over the rows."""

import functools

import numpy as np
lazy from sklearn.exceptions import ConvergenceWarning

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._data.encoding import Encoding
from cgd._exceptions import emit_warning
from cgd._linalg import add_to_diagonal, compute_inverse_sqrt, invert_scaled
from cgd._penalties import Penalty, PenaltyOptions
from cgd._reductions.covariance import Covariance, compute_covariance, create_raw_basis
from cgd._reductions.levels import LevelSummary, get_dense_summary
from cgd._reductions.qr.summary import QRSummary
from cgd._solvers.coordinate_descent import CoordinateSolver
from cgd._solvers.direct.solver import LeastSquaresSolution
from cgd._types import Array

MIN_RECIPROCAL_CONDITION = 1e-14
MAX_FACTORIZATIONS = 2  # for L2 penalties, beyond which one eigendecomposition serves all
MAX_EIGENVALUE_RATIO = 1e7  # of the largest over the smallest plus the penalty, for that to hold


class CovarianceSolver:
    """Solves for one penalty after another, each from the last solution."""

    has_converged = True
    spectrum: tuple[Array, Array, Array] | None = None

    def __init__(self, backend: Backend, covariance: Covariance, fit_intercept: bool) -> None:
        self.backend, d, means = backend, covariance.column_count, covariance.means
        self.means, is_varying = means * fit_intercept, covariance.compute_variances() > 0
        matrix = covariance.matrix[:, :d] * is_varying[:d] * is_varying[:, None]
        if not fit_intercept:
            matrix += means[:d] * means[:, None]
        # The intercept's coordinate has zeros, and so stays 0.
        self.hessian, self.cross = np.pad(matrix[:d], (0, 1)), np.pad(matrix[d:], ((0, 0), (0, 1)))
        self.gradient, self.coefficients = self.cross.copy(), np.zeros(self.cross.shape)

    @functools.cached_property
    def solver(self) -> CoordinateSolver:
        return CoordinateSolver(self.backend, self.hessian)

    def solve(self, penalties: list[Penalty]) -> Array:
        """Return shape (penalty_count, output_count, column_count + 1), in raw units."""
        result, self.has_converged = np.zeros((len(penalties), *self.cross.shape)), True
        count = sum(not penalty.is_smooth for penalty in penalties)  # they precede the others
        self._run_coordinate_descent(penalties[:count], result[:count])
        count += self._solve_by_spectrum(penalties[count:], result[count:])
        for i in range(count, len(penalties)):
            if (coef := self._solve_ridge(penalties[i])) is None:
                self._run_coordinate_descent(penalties[i : i + 1], result[i : i + 1])
            else:
                result[i, :, :-1] = coef
        d = len(self.hessian) - 1
        result[..., -1] = self.means[d:] - np.einsum("pkj,j->pk", result[..., :d], self.means[:d])
        return result

    def _run_coordinate_descent(self, penalties: list[Penalty], out: Array) -> None:
        for k in range(len(self.cross) if penalties else 0):
            state = self.gradient[k, None], self.coefficients[k, None]
            out[:, k, None] = self.solver.minimize(*state, penalties)
            self.has_converged &= self.solver.has_converged

    def _solve_by_spectrum(self, penalties: list[Penalty], out: Array) -> int:
        """Solve the first L2 penalties, as far as that is accurate, and return their count."""
        hessian, cross = self.hessian[:-1, :-1], self.cross[:, :-1]
        if len(penalties) > MAX_FACTORIZATIONS and self.spectrum is None:
            squares = np.where(hessian.diagonal() > 0, penalties[0].squared_scales, 1)
            if squares.all():
                scale = squares**-0.5
                eigenvalues, vectors = np.linalg.eigh(hessian * scale * scale[:, None])
                vectors *= (scale * (hessian.diagonal() > 0))[:, None]
                self.spectrum = eigenvalues.clip(0), vectors, np.einsum("kj,jr", cross, vectors)
        if self.spectrum is None:
            return 0
        (eigenvalues, vectors, projections), l2 = self.spectrum, np.array([p.l2 for p in penalties])
        l2 = l2[eigenvalues[-1] < MAX_EIGENVALUE_RATIO * (eigenvalues[0] + l2), None, None]
        out[: len(l2), :, :-1] = np.einsum("pkr,jr->pkj", projections / (eigenvalues + l2), vectors)
        return len(l2)

    def _solve_ridge(self, penalty: Penalty) -> Array | None:
        """Return None if it is singular to working precision."""
        hessian, cross = self.hessian[:-1, :-1], self.cross[:, :-1]
        matrix = hessian.copy()
        add_to_diagonal(matrix, penalty.column_strengths)
        solve, reciprocal_condition = invert_scaled(matrix, compute_inverse_sqrt(matrix.diagonal()))
        return solve(cross.T).T if reciprocal_condition > MIN_RECIPROCAL_CONDITION else None


def resolve_penalty(
    options: PenaltyOptions, covariance: Covariance, term_count: int, nonzero_fraction: Array | None
) -> Penalty:
    terms = slice(term_count)
    fraction = np.ones(1) if nonzero_fraction is None else nonzero_fraction
    statistics = covariance.means[terms], covariance.compute_variances()[terms], fraction
    return options.resolve(1, statistics, covariance.column_count - term_count)


def wrap_solution(coefficients: Array, basis: Basis) -> LeastSquaresSolution:
    """A polynomial's terms are raw powers."""
    if basis.scale is None:
        return LeastSquaresSolution(coefficients)
    return LeastSquaresSolution(coefficients, create_raw_basis(basis), coefficients)


def solve_penalized(
    backend: Backend,
    summary: QRSummary | LevelSummary,
    encoding: Encoding | None,
    options: PenaltyOptions,
) -> LeastSquaresSolution:
    dense, covariance = get_dense_summary(summary), compute_covariance(backend, summary, encoding)
    fit_intercept = summary.fit_intercept
    solver = CovarianceSolver(backend, covariance, fit_intercept)
    penalty = resolve_penalty(options, covariance, dense.term_count, None)
    coefficients = solver.solve([penalty])[0]
    if not solver.has_converged:
        emit_warning("Coordinate descent did not converge. Raise l1 or l2.", ConvergenceWarning)
    if encoding and fit_intercept:
        normalize_sparse_effects(coefficients, encoding, penalty)
    return wrap_solution(coefficients, dense.basis)


def normalize_sparse_effects(coefficients: Array, encoding: Encoding, penalty: Penalty) -> None:
    """Without `l2`, a column's levels may all shift at no cost. Make a median or the lowest 0."""
    effects = coefficients[:, coefficients.shape[1] - 1 - encoding.level_count : -1]
    for _, start, size, is_complete in () if penalty.l2 or penalty.is_smooth else encoding.groups:
        if is_complete:
            block = effects[:, start : start + size]
            rank = (size - 1) // 2 * (not penalty.is_positive)
            shift = np.partition(block, rank, axis=1)[:, rank]
            block -= shift[:, None]
            coefficients[:, -1] += shift
