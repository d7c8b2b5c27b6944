"""From a summary to coefficients, refined against the rows where their error requires it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._linalg import run_interruptibly
from cgd._reductions.covariance import create_raw_basis
from cgd._reductions.derivatives import CompensatedGradient
from cgd._reductions.executor import Executor
from cgd._reductions.qr.reduction import MAX_SHORTCUT_WIDTH
from cgd._reductions.qr.summary import QRSummary, change_basis, convert_to_raw_powers
from cgd._solvers.direct import dense
from cgd._solvers.direct.system import ScaledSystem
from cgd._types import EPS, Array

ALWAYS_REFINED_ELEMENTS = 1 << 17  # up to which the cost of refinement is negligible
MAX_RELATIVE_ERROR = 1e-9  # of any coefficient of a larger dataset, beyond which it is refined
MIN_RELATIVE_SQUARES = 1e-7  # a smaller residual sum of squares has lost digits
MAX_REFINEMENTS = 8
MIN_WIDE_TERMS = 512
MAX_DENSE_PENALTY_TERMS = 2048


class LeastSquaresSolution(NamedTuple):
    coefficients: Array  # (output_count, term_count + 1), for powers of the raw inputs
    # A polynomial is evaluated accurately only in the basis that it was solved in.
    basis: Basis | None = None
    basis_coefficients: Array | None = None
    residual_sum_of_squares: Array | None = None  # for each output, if there is no penalty
    rank: int | None = None  # if there is no penalty

    def get_evaluated_coefficients(self) -> Array:
        """Return those that predictions use: of `basis` if there is one, and else the raw ones."""
        return self.coefficients if self.basis_coefficients is None else self.basis_coefficients


def solve_least_squares(
    backend: Backend,
    summary: QRSummary,
    l2: float,
    executor: Executor | None = None,
    needs_residual: bool = True,
) -> LeastSquaresSolution:
    """Given the `executor` of the summary's rows, refine the solution if it needs it."""
    (order, width), p, shortcuts = summary.factor.shape, summary.term_count, backend.get_shortcuts()
    if shortcuts and order == p + 1 and width <= MAX_SHORTCUT_WIDTH and summary.basis.scale is None:
        refinement, dataset, epsilon = None, None, EPS
        if executor:
            max_error = MAX_RELATIVE_ERROR * (summary.row_count * p > ALWAYS_REFINED_ELEMENTS)
            refinement = max_error, MIN_RELATIVE_SQUARES * (needs_residual and not l2)
            dataset = executor.dataset if executor.is_local else None
        if (statistics := summary.rounding_statistics) is not None and not l2:
            epsilon += math.sqrt((statistics[1] / statistics[0]).max()) * max(1, math.sqrt(p) / 6)
        if result := shortcuts.solve_summary(summary, l2, epsilon, refinement, dataset):
            return LeastSquaresSolution(
                result[0], None, None, *((None, None) if l2 else (result[1], p))
            )
    with np.errstate(all="ignore"):
        solver = run_interruptibly(summary.factor.shape, DirectSolver, backend, summary, l2)
        if executor and solver.needs_refinement(needs_residual):
            return solver.create_solution(solver.refine(executor))
        return solver.create_solution(solver.compute_raw_coefficients())


class DirectSolver:
    """The coefficients are high + low, for the summary's terms and centered targets."""

    def __init__(self, backend: Backend, summary: QRSummary, l2: float) -> None:
        self.backend, self.l2, self.term_count = backend, l2, summary.term_count
        self.penalty_scale = math.sqrt(l2) * math.sqrt(summary.total_weight)
        self.refined_squares: Array | None = None
        if l2 and summary.rounding_statistics is not None:  # the solution is unique at any rank
            summary = summary._replace(rounding_statistics=None)
        self._solve(summary)
        basis, is_deficient = summary.basis, not l2 and self.solution.rank < self.term_count
        if is_deficient and basis.scale is not None and summary.is_centered:
            # The minimum norm depends on the center, so use the means, not a sample's medians.
            center = np.append(summary.compute_input_moments()[0], basis.center[len(basis.scale) :])
            self._solve(change_basis(backend, summary, replace(basis, center=center)))

    @property
    def summary(self) -> QRSummary:
        return self.system.summary

    def _solve(self, summary: QRSummary) -> None:
        self.system = ScaledSystem(summary, keeps_products=self.l2 > 0)
        is_ridge = self.l2 and self.system.A.size
        self.solution = self._solve_ridge() if is_ridge else self.system.solve_min_norm()
        target_means = self.summary.means[self.term_count :]
        self.high = self.system.convert_solution(self.solution.x, target_means)
        self.low = np.zeros(self.high.shape)

    def _solve_ridge(self) -> dense.DenseSolution:
        system, basis, p = self.system, self.summary.basis, self.term_count
        is_wide = len(system.norms) > max(MIN_WIDE_TERMS, 2 * len(system.A))
        if is_wide and (solution := self._solve_wide_ridge()):
            return solution
        self.penalty = self.penalty_scale / system.norms  # P, or its diagonal
        if basis.scale is not None:
            raw_powers = convert_to_raw_powers(self.backend, basis, np.eye(p, p + 1)[system.active])
            self.penalty = raw_powers[0][:, :p].T * self.penalty
            _check_finite_coefficients(self.penalty**2)
        return dense.solve_ridge(system.A, system.z, system.errors, self.penalty)

    def _solve_wide_ridge(self) -> dense.DenseSolution | None:
        """Solve in raw terms, whose penalty is diagonal; return None if that is inaccurate."""
        system = self._create_raw_system()
        A, z, scale = system.A, system.z, system.norms / self.penalty_scale
        Px = dense.solve_wide_ridge(A * scale, z)
        x = Px * scale[:, None]
        if dense.is_sensitive_to_rounding(A, z, system.errors, x, Px):
            if self.summary.basis.scale is not None and self.term_count <= MAX_DENSE_PENALTY_TERMS:
                return None
            scale = 1 / np.hypot(1 / scale, system.errors)
            x = dense.solve_wide_ridge(A * scale, z) * scale[:, None]
        self.system = system
        return dense.DenseSolution(x, len(x), math.inf, None)

    def _create_raw_system(self) -> ScaledSystem:
        basis = self.summary.basis
        if basis.scale is None:
            return self.system
        return ScaledSystem(change_basis(self.backend, self.summary, create_raw_basis(basis)))

    def _estimate_cancellation(self) -> Array:
        """Return the rounding error of P x for a polynomial, shape (term_count, output_count)."""
        return EPS * (np.abs(self.penalty) @ np.abs(self.solution.x))

    def _correct_cancellation(self, raw: Array) -> None:
        """Replace a penalized polynomial's raw coefficients where cancellation corrupted them."""
        Px, scale, actual = self.solution.penalty_product, self.penalty_scale, raw[:, :-1].T
        if Px is None or self.penalty.ndim == 1:
            return
        errors = np.minimum(self._estimate_cancellation(), np.abs(scale * actual - Px))
        tolerance = 1e-11 * np.hypot.reduce(Px) + 64 * EPS * np.hypot.reduce(self.system.z)
        np.copyto(actual, Px / scale, where=errors > tolerance)
        # With more terms than rows, the penalty can be too small for P x to resolve.
        is_unresolved = np.hypot.reduce(Px) < 1e6 * tolerance
        if len(self.system.A) < self.term_count and is_unresolved.any():
            self._interpolate_in_raw_terms(raw, is_unresolved)

    def _interpolate_in_raw_terms(self, raw: Array, is_selected: Array) -> None:
        """Replace the selected outputs of `raw` by the solution in raw terms, if it is accurate."""
        system = self._create_raw_system()
        scale, z = system.norms / self.penalty_scale, system.z
        if not system.A.size or not np.isfinite(scale).all():
            return
        x = dense.solve_wide_ridge(system.A * scale, z) * scale[:, None]
        errors = np.hypot.reduce(np.concatenate([system.A @ x - z, system.errors[:, None] * x]))
        is_selected = is_selected & (errors < 0.01 * np.hypot.reduce(z))
        coefficients = system.convert_solution(x, system.summary.means[self.term_count :])
        raw[is_selected] = coefficients[is_selected]

    def compute_raw_coefficients(self) -> Array:
        basis = self.summary.basis
        high, low = convert_to_raw_powers(self.backend, basis, self.high, self.low)
        high[:, -1] += basis.center[basis.monomials.column_count :]
        return np.add(high, low, order="C")

    def _compute_residual_squares(self) -> Array:
        if self.refined_squares is not None:
            return self.refined_squares
        factor, p = self.summary.factor, self.term_count
        if self.system.is_triangular and self.solution.rank == p:
            residuals = factor[p:, p:]
        else:
            residuals = factor[:, p:] - factor[:, :p] @ self.high[:, :p].T
        return np.einsum("ik,ik->k", residuals, residuals)

    def needs_refinement(self, needs_residual: bool) -> bool:
        summary, system, apply_inverse = self.summary, self.system, self.solution.apply_inverse
        if apply_inverse is None or not system.A.size:
            return False
        # The gradient of a polynomial's penalty can be mostly rounding error, and then diverges.
        if self.l2 and self.penalty.ndim == 2:  # noqa: SIM102
            if (self._estimate_cancellation() > 1e-3 * np.hypot.reduce(system.z)).any():
                return False
        if summary.row_count * self.term_count <= ALWAYS_REFINED_ELEMENTS:
            return True
        target_norms = summary.compute_column_norms()[self.term_count :]
        min_squares = MIN_RELATIVE_SQUARES * target_norms**2
        if (
            needs_residual
            and not self.l2
            and (self._compute_residual_squares() < min_squares).any()
        ):
            return True
        # Propagate three sign patterns of rounding errors through the solution.
        magnitudes = EPS * (np.hypot.reduce(self.solution.x, axis=0) + target_norms)
        signs = np.sign(np.sin(np.outer(np.arange(1.0, len(system.norms) + 1) ** 2, [1, 2, 3])))
        mean_errors = np.array([1, -1, 1]) / math.sqrt(summary.total_weight)
        probes = system.convert_solution(apply_inverse(signs), mean_errors)
        errors = np.abs(convert_to_raw_powers(self.backend, summary.basis, probes)[0]).mean(axis=0)
        limits = MAX_RELATIVE_ERROR * np.abs(self.compute_raw_coefficients())
        return bool((magnitudes[:, None] * errors > limits).any())

    def refine(self, executor: Executor) -> Array:
        """Take Newton steps on a double-double gradient, and return the raw coefficients."""
        summary, system, p = self.summary, self.system, self.term_count
        assert self.solution.apply_inverse is not None
        is_small = summary.row_count * p <= ALWAYS_REFINED_ELEMENTS
        tolerance = EPS / 4 if is_small else MAX_RELATIVE_ERROR / 100
        contraction = min(1.0, 16 * EPS * self.solution.condition**2)
        raw, checkpoint = self.compute_raw_coefficients(), (self.high, self.low)
        previous_decrease = math.inf
        for _ in range(MAX_REFINEMENTS):
            squares, sums = executor.reduce(CompensatedGradient(summary.basis, self.high, self.low))
            centered_sums = sums[:, :p] - sums[:, p:] * summary.means[:p]
            residual = (centered_sums[:, system.active] / system.norms).T
            if self.l2:
                Px = raw[:, :p].T * self.penalty_scale
                if self.penalty.ndim == 1:
                    residual -= self.penalty[:, None] * Px[system.active]
                else:
                    residual -= self.penalty.T @ Px
            x = self.solution.apply_inverse(residual)
            mean_residual = sums[:, p] * (summary.is_centered / summary.total_weight)
            decreases = np.add.reduce(x * residual) + mean_residual * sums[:, p]
            decrease = np.add.reduce(decreases)
            if not decrease < previous_decrease:
                self.high, self.low = checkpoint
                return self.compute_raw_coefficients()
            self.refined_squares = np.maximum(squares - decreases, 0)
            checkpoint = self.high, self.low
            step = self.low + system.convert_solution(x, mean_residual)
            high = self.high + step
            self.high, self.low = high, step - (high - self.high)
            previous_raw, raw = raw, self.compute_raw_coefficients()
            next_changes = (contraction - tolerance) * np.abs(raw - previous_raw)
            is_changing = np.count_nonzero(next_changes > tolerance * np.abs(raw))
            if decrease > previous_decrease / 4 or not is_changing:
                break
            previous_decrease = decrease
        return raw

    def create_solution(self, raw: Array) -> LeastSquaresSolution:
        self._correct_cancellation(raw)
        _check_finite_coefficients(raw)
        squares = None if self.l2 else self._compute_residual_squares()
        basis, rank = self.summary.basis, None if self.l2 else self.solution.rank
        if basis.scale is None:
            return LeastSquaresSolution(raw, None, None, squares, rank)
        coefficients = self.high + self.low
        coefficients[:, -1] += basis.center[len(basis.scale) :]
        return LeastSquaresSolution(raw, basis, coefficients, squares, rank)


def _check_finite_coefficients(coefficients: Array) -> None:
    if np.count_nonzero(np.isfinite(coefficients)) < coefficients.size:
        raise ValueError(
            "The coefficients of the raw inputs overflow float64. Rescale the columns of X toward "
            "1, or lower the degree."
        )
