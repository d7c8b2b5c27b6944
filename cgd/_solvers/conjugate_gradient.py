"""Preconditioned conjugate gradients on a quadratic objective, with one pass for each epoch."""

import math
from typing import NamedTuple

import numpy as np

from cgd._data.transforms import IDENTITY
from cgd._linalg import compute_row_dots
from cgd._solvers.iteration import IterationResult, Solver
from cgd._solvers.objective import MAX_UNSHIFTED_MEAN, LinearObjective, propagate_column_errors
from cgd._solvers.preconditioner import TYPICAL_PASS_COUNT, Preconditioner
from cgd._types import EPS, Array

OBJECTIVE_FLOOR = 1e-12  # of the loss of a constant
# Outliers inflate the loss of a constant, so the floor starts lower. The slow fits that interpolate
# wide data get OBJECTIVE_FLOOR, of a loss that ignores outliers.
STRICT_OBJECTIVE_FLOOR = 1e-20
STRICT_EPOCH_COUNT = 300
WEAK_EIGENVALUE_BOUND = 1e-8  # below this, certifying convergence takes many extra iterations
LOW_CURVATURE = 1e-7  # the Rayleigh quotient that indicates nearly dependent columns
MIN_CYCLE_DECREASE = 1e-6  # of the objective, for a cycle to be followed by another
SLOW_CONTRACTION = 0.05  # of residual_dot in each step, above which the preconditioner is improved
MAX_CANCELLATION = 1e-7  # the decrease of the updated objective after which it is recomputed


class Optimum(NamedTuple):
    objective: float
    rounding_error: float
    is_certified: bool  # otherwise `objective` is only an upper bound on the minimum


class ConjugateGradientSolver(Solver):
    """Outputs are independent problems that share each pass, so scalars are (output_count,) arrays.

    An output has converged if the Gauss-Radau bound on its suboptimality is within `tol`, or if a
    cycle of iterations from a recomputed gradient reaches rounding error without progress.
    """

    def __init__(self, objective: LinearObjective, start: Array | None = None) -> None:
        self.objective, self.preconditioner = objective, Preconditioner(objective)
        self.may_be_singular = objective.penalty.l2 <= 1e-8 * objective.variance.max()
        self.preconditioner.improve(1)
        self.coefficients = np.zeros((len(objective.target_mean), len(objective.mean) + 1))
        self.coefficients[:, -1] = objective.target_mean
        if start is not None:
            self.set_parameters(start)
            self.coefficients[:, :-1] *= objective.variance > 0
            self.coefficients[:, -1] *= objective.fit_intercept
        self.preconditioned_residual = np.empty_like(self.coefficients)
        self.checkpoint: tuple[Array, Array] | None = None  # coefficients and objective value
        self.is_stationary = np.zeros(len(self.coefficients), bool)
        self.has_converged, self.epoch_count = False, 0
        self._recompute_residual()

    def get_parameters(self) -> Array:
        return self.objective.transform.unscale_coefficients(self.coefficients).copy()

    def set_parameters(self, parameters: Array) -> None:
        self.coefficients = self.objective.transform.convert_coefficients(parameters, IDENTITY)

    def get_optimum(self) -> Optimum:
        error = OBJECTIVE_FLOOR * self.objective.constant_loss + 1e8 * self.objective.rounding_error
        return Optimum(max(0.0, float(self.value.sum())), float(error.sum()), self.has_converged)

    def run_epoch(self, key: int, rate_multiplier: float) -> float:
        self.epoch_count += 1
        if self.is_active.any() and self.step_count >= 3:
            limit = self.initial_residual_dot * SLOW_CONTRACTION**self.step_count
            is_slow = (self.residual_dot > limit)[self.is_active].any()
            if is_slow or self.preconditioner.min_eigenvalue < WEAK_EIGENVALUE_BOUND:
                self._improve_preconditioner()
        if not self._is_idle():
            self._take_step()
            if (self.value < MAX_CANCELLATION * self.recomputed_value).any():
                self._recompute_residual()
        if self._is_idle() and not self.is_stationary.all():
            self._finish_cycle()
        penalty = self.objective.penalty.compute_total(self.coefficients)
        return max(0.0, float(self.value.sum() - penalty))

    def _is_idle(self) -> bool:
        return not self.is_active.any() and self.preconditioner.probe is None

    def _recompute_residual(self) -> None:
        """Replace the recursively updated objective value and negative gradient."""
        self.value, self.residual = self.objective.evaluate(self.coefficients)
        self.recomputed_value, self.is_recomputed = self.value, True
        self._restart_directions()

    def _restart_directions(self) -> None:
        dot = self._precondition_residual()
        self.residual_dot = self.initial_residual_dot = self.direction_norm = dot
        self.direction, self.step_count = self.preconditioned_residual.copy(), 0
        with np.errstate(all="ignore"):
            self.error_bound = np.where(dot > 0, dot / self._get_min_eigenvalue(), 0)
        self.is_active = ~self.is_stationary & self._exceeds_rounding_error()

    def _get_min_eigenvalue(self) -> float:
        return max(self.preconditioner.min_eigenvalue, 1e-100)

    def _exceeds_rounding_error(self) -> Array:
        return np.minimum(self.error_bound, 2 * np.abs(self.value)) > self.objective.rounding_error

    def _precondition_residual(self) -> Array:
        """Set `preconditioned_residual`, and return its dot product with the residual."""
        result, residual = self.preconditioned_residual, self.residual
        coef, mean = result[:, :-1], self.objective.transformed_mean
        np.multiply(residual[:, -1:], mean, out=coef)
        np.subtract(residual[:, :-1], coef, out=coef)
        self.preconditioner.apply(coef)
        result[:, -1] = residual[:, -1] * self.objective.fit_intercept
        result[:, -1] -= np.einsum("kj,j", coef, mean)
        return compute_row_dots(residual, result)

    def _improve_preconditioner(self) -> bool:
        is_improved = self.preconditioner.improve(max(TYPICAL_PASS_COUNT, self.epoch_count))
        if is_improved:
            self._remove_null_components()
            self._restart_directions()
        return is_improved

    def _remove_null_components(self) -> None:
        """Steps under a Gram matrix's ridge drift along exactly dependent columns."""
        whitening, objective = self.preconditioner.whitening, self.objective
        if not (self.preconditioner.is_exact and whitening and whitening.null_basis.size):
            return
        drift = whitening.compute_null_components(self.coefficients[:, :-1])
        intercept = -np.einsum("kj,j", drift, objective.transformed_mean)
        coefficients = self.coefficients - np.column_stack([drift, intercept])
        value, residual = objective.evaluate(coefficients)
        if (value <= (1 + MIN_CYCLE_DECREASE) * self.value + objective.rounding_error).all():
            self.coefficients, self.value, self.residual = coefficients, value, residual
            self.recomputed_value, self.is_recomputed, self.checkpoint = value, True, None

    def _multiply_by_hessian(self) -> tuple[Array, Array]:
        """Return pᵀHp and -Hp for the search directions. The null-space probe shares the pass."""
        objective, mean = self.objective, self.objective.transformed_mean
        if self.preconditioner.probe is None:
            return objective.multiply_by_hessian(self.direction)
        coef = self.preconditioner.probe.direction
        probe = np.column_stack([coef, -np.einsum("kj,j", coef, mean)])
        curvature, change = objective.multiply_by_hessian(np.vstack([self.direction, probe]))
        centered_curvature = curvature[-1] - objective.fit_intercept * change[-1, -1] ** 2
        error = max(propagate_column_errors(probe, objective.value_error)[0] ** 2, 1e-300)
        product = change[-1:, -1:] * mean - change[-1:, :-1]
        if self.preconditioner.update_probe(centered_curvature / error, product):
            self.error_bound = self.residual_dot / self._get_min_eigenvalue()
            self.is_active = ~self.is_stationary & self._exceeds_rounding_error()
        return curvature[:-1], change[:-1]

    @np.errstate(all="ignore")
    def _take_step(self) -> None:
        curvature, change = self._multiply_by_hessian()
        is_flat = self.is_active & (curvature < LOW_CURVATURE * self.direction_norm)
        if is_flat.any() and self.preconditioner.isolate_columns(self.direction[is_flat, :-1]):
            self.checkpoint = None
            return self._restart_directions()
        direction, previous_dot = self.direction, self.residual_dot
        if self.may_be_singular and not self.preconditioner.is_exact:
            # Along exactly dependent columns, gradient and curvature are only rounding errors.
            errors = self.objective.value_error * self.preconditioner.get_inlier_fractions()
            curvature_error = propagate_column_errors(direction, errors) ** 2
            self.is_active &= previous_dot > self._estimate_gradient_error()
            self.is_active &= curvature > curvature_error
        step = np.where(self.is_active, previous_dot / curvature, 0)
        self.coefficients += np.multiply(direction, step[:, None], out=self.preconditioned_residual)
        change *= step[:, None]
        self.residual += change
        self.value, self.is_recomputed = self.value - step * previous_dot / 2, False
        self.residual_dot = dot = self._precondition_residual()
        # The Gauss-Radau bound on twice the suboptimality.
        remainder, eigenvalue = self.error_bound - step * previous_dot, self._get_min_eigenvalue()
        bound = dot / np.where(remainder > 0, eigenvalue + dot / remainder, eigenvalue)
        self.error_bound = np.where(self.is_active, np.abs(bound), self.error_bound)
        self.is_active &= self._exceeds_rounding_error() & (dot > 0)
        beta = np.where(self.is_active, dot / previous_dot, 0)
        direction *= beta[:, None]
        direction += self.preconditioned_residual
        self.direction_norm = dot + beta**2 * self.direction_norm  # pᵀMp
        self.step_count += 1

    def _estimate_prediction_error(self, coefficients: Array) -> Array:
        """Return the arithmetic error of the predictions on rows other than outliers."""
        errors = self.objective.arithmetic_error * self.preconditioner.get_inlier_fractions()
        return propagate_column_errors(coefficients, errors)

    def _estimate_gradient_error(self) -> Array:
        """Return the rounding error of the gradient along each direction.

        The worst case of summation protects progress that a rollback would lose. Without such
        progress the typical error applies, so that directions of very low curvature emerge.
        """
        typical = self._estimate_prediction_error(self.direction) * np.sqrt(self.recomputed_value)
        worst = typical * math.sqrt(self.objective.moments.row_count)
        if self.checkpoint is None:
            return worst
        if self.preconditioner.whitening:
            # The error that a QR block amplifies is a fixed perturbation, which iteration removes.
            typical = 8 * EPS * np.sqrt(self.direction_norm * self.recomputed_value)
        return np.where(self.value < 0.999 * self.checkpoint[1], worst, typical)

    def _finish_cycle(self) -> None:
        """Recompute the gradient, and restart the outputs whose objective had decreased."""
        suboptimality = self._bound_suboptimality() + self._estimate_drift()
        self.is_stationary |= suboptimality <= self.objective.rounding_error
        if self.is_stationary.all():
            return
        if not self.is_recomputed:
            self._recompute_residual()
        is_weak = self.preconditioner.min_eigenvalue < WEAK_EIGENVALUE_BOUND
        is_final = not (is_weak and self._improve_preconditioner())
        if self.checkpoint:
            coefficients, value = self.checkpoint
            error = self._estimate_prediction_error(self.coefficients - coefficients)
            is_spurious = value - self.value <= error * np.sqrt(value)
            is_negligible = value - self.value <= MIN_CYCLE_DECREASE * value
            self.is_stationary |= is_final & (is_spurious | is_negligible)
            is_spurious &= error > 1e-6 * self._estimate_prediction_error(coefficients)
            if is_spurious.any():
                self.coefficients[is_spurious] = coefficients[is_spurious]
                self._recompute_residual()
        self.checkpoint = self.coefficients.copy(), self.value
        self.is_active &= ~self.is_stationary

    def _bound_suboptimality(self) -> Array:
        return np.minimum(self.error_bound / 2, np.abs(self.value))

    def _estimate_drift(self) -> Array | float:
        """Return the suboptimality that rounding errors in the updated gradient could conceal."""
        if self.is_recomputed:
            return 0.0
        relative_error = (MAX_UNSHIFTED_MEAN * EPS) ** 2 * self.preconditioner.max_amplification
        return min(1.0, relative_error) * self.recomputed_value

    def assess_epoch(self, loss: float, tol: float | None) -> IterationResult:
        self.has_converged = tol is not None and self._is_within_tolerance(tol, 0.0)
        if self.has_converged and not self._is_within_tolerance(tol or 0, self._estimate_drift()):
            self._finish_cycle()
            self.has_converged = self._is_within_tolerance(tol or 0, 0.0)
        return IterationResult(loss, -math.inf, self.has_converged)

    def _is_within_tolerance(self, tol: float, drift: Array | float) -> bool:
        if self.preconditioner.probe:
            return False
        can_interpolate = self.objective.moments.row_count <= len(self.objective.mean) + 1
        floor = STRICT_OBJECTIVE_FLOOR * self.objective.constant_loss
        if can_interpolate and self.epoch_count >= STRICT_EPOCH_COUNT:
            floor = np.maximum(floor, OBJECTIVE_FLOOR * self.objective.robust_constant_loss)
        limit = tol * (self.value + floor)
        limit += self.objective.rounding_error
        return bool(((self._bound_suboptimality() + drift <= limit) | self.is_stationary).all())
