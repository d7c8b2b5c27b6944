"""The Huber and the pinball loss, each as a sequence of smooth problems for the Newton loop."""

import copy
import math
import operator
from abc import abstractmethod
from dataclasses import replace

import numpy as np

from cgd._losses import HuberLoss, Loss, PinballLoss
from cgd._reductions.executor import LocalExecutor
from cgd._reductions.residuals import sum_inliers
from cgd._solvers.newton.aggregation import Aggregation, aggregate_rows
from cgd._solvers.newton.objective import SmoothObjective
from cgd._solvers.newton.solver import NewtonSolver
from cgd._solvers.newton.steps import Step
from cgd._types import Array

MIN_RELATIVE_SCALE = 2e-14  # of the targets' magnitude
MAX_LOG_STEP = math.log(30)
MIN_DAMPING = 1e-7
SMOOTHING_REDUCTION = 0.1
CENTERING = 0.02  # the largest decrement, over the smoothing, at which the smoothing is reduced
AGGREGATION_SMOOTHING = 0.03  # of a typical residual, from which only nearby rows matter
KEPT_ROWS_FACTOR = 0.4  # times the root of the column count and the row count to the power 2 / 3
MIN_AGGREGATED_ROWS = 8000


class ContinuationSolver(NewtonSolver):
    """Only the last problem of the sequence is certified."""

    needs_certificate = False

    def initialize(self, start: Array | None) -> None:
        objective = self.objective
        constant = np.zeros((1, objective.column_count + 1))
        targets = objective.sample_residuals(constant)
        if not np.isfinite(targets).all():
            objective.executor.dataset.raise_nonfinite_error()
        constant[0, -1] = self.estimate_location(targets) * objective.fit_intercept
        residuals = np.abs(targets - constant[0, -1])
        self.magnitude = abs(constant[0, -1]) + (np.median(residuals) or residuals.mean() or 1.0)
        self.initial_scale = float(np.median(residuals) or residuals.mean() or self.magnitude)
        self.min_scale = MIN_RELATIVE_SCALE * self.magnitude
        scale = self.initial_scale
        if start is not None:
            start_scale = float(np.median(np.abs(objective.sample_residuals(start))))
            if start_scale < scale:
                constant, scale = start, max(start_scale, 1e-3 * scale)
        self.set_scale(scale)
        self.evaluate_constant(constant)

    def estimate_location(self, targets: Array) -> float:
        return float(np.median(targets))

    @abstractmethod
    def set_scale(self, scale: float) -> None: ...

    @abstractmethod
    def advance(self, coefficients: Array) -> Array:
        """Set the next problem, given the solution of the last, and return its start."""

    def finish(self, step: Array) -> None:
        if self.needs_certificate:
            return super().finish(step)
        self.point = self.evaluate(self.advance(self.point.coefficients + step))
        self.steps.decrement, self.steps.pairs, self.stall_count = math.inf, [], 0
        return None

    def extend_step(self, step: Array, decrement: float) -> bool:
        """These losses have no separation. A decrement this small is rounding error."""
        if is_negligible := decrement <= 1e-6 * self.get_threshold():
            self.finish(0 * step)
        return is_negligible


class HuberSolver(ContinuationSolver):
    """Minimizes σ + σ H(r / σ). For a fixed σ that is σ + 2 / σ times the Huber loss at ε σ.

    A safeguarded secant method finds the σ at which the clipped residuals have mean square σ².
    """

    def __init__(self, objective: SmoothObjective, tol: float, start: Array | None = None) -> None:
        self.epsilon, self.penalty = objective.loss.parameter, objective.penalty
        self.bracket, self.tolerance = [-math.inf, math.inf], 1e-2
        self.previous: tuple[float, float] | None = None
        super().__init__(objective, tol, start)

    def set_scale(self, scale: float) -> None:
        self.scale, objective = scale, self.objective
        objective.loss = HuberLoss(self.epsilon * scale, objective.loss.smoothing or 0.3)
        objective.penalty = self.penalty.multiply(scale / 2)

    def get_threshold(self) -> float:
        tolerance = self.tol / 4 if self.needs_certificate else self.tolerance
        return max(tolerance * self.scale**2, self.min_scale**2)

    def find_step(self) -> Step:
        result = super().find_step()
        damping = min(1, max(MIN_DAMPING, math.sqrt(abs(self.steps.decrement)) / self.scale))
        self.objective.loss = HuberLoss(self.objective.loss.parameter, damping)
        return result

    def advance(self, coefficients: Array) -> Array:
        objective, scale, epsilon = self.objective, self.scale, self.epsilon
        sums = objective.reduce_residuals(sum_inliers, operator.add, coefficients, epsilon * scale)
        inliers, squares = sums / objective.total_weight
        mean_square = max(squares + max(0, 1 - inliers), 1e-300)
        x, error = math.log(scale), math.log(epsilon**2 * mean_square)
        slope = 2 * squares / mean_square  # of -error by x, for fixed coefficients
        if self.previous and abs(x - self.previous[0]) > 1e-9:
            secant = (self.previous[1] - error) / (x - self.previous[0])
            slope = min(max(secant, slope / 100), 2 * slope + 0.1) if abs(error) < 1 else slope
        change = max(-MAX_LOG_STEP, min(error / max(slope, 1e-9), MAX_LOG_STEP))
        if self.tolerance <= 1e-2 * error**2:  # so the sign of the error is certain
            self.bracket[error < 0] = x
        if not self.bracket[0] <= x + change <= self.bracket[1]:
            change = (x + self.bracket[change > 0]) / 2 - x
        value = scale + 2 * self.point.value / scale
        floor = max(self.min_scale, self.tol * min(value, self.initial_scale) / 4)
        is_zero = scale <= floor and error <= 0
        is_root = max(change**2, self.tolerance) <= max(
            self.tol / 10, (self.min_scale / scale) ** 2
        )
        self.needs_certificate, self.previous = is_zero or is_root, (x, error)
        self.tolerance = min(1e-2, max(1e-3 * min(change, error, key=abs) ** 2, self.tol / 100))
        self.steps.hessian = self.steps.hessian if abs(change) < 0.1 else None
        self.set_scale(scale if is_zero else max(floor * 0.99, scale * math.exp(change)))
        return coefficients


class QuantileSolver(ContinuationSolver):
    """An interior-point method: it follows the minimizer as the loss's barrier vanishes."""

    previous: Array | None = None  # the minimizer of the last problem
    is_coarse = True
    aggregation: Aggregation | None = None

    def __init__(self, objective: SmoothObjective, tol: float, start: Array | None = None) -> None:
        n = objective.overview.row_count
        self.kept_count = int(KEPT_ROWS_FACTOR * objective.column_count**0.5 * n ** (2 / 3))
        super().__init__(objective, tol, start)

    def estimate_location(self, targets: Array) -> float:
        return float(np.quantile(targets, self.objective.loss.parameter))

    def set_scale(self, scale: float) -> None:
        self.scale, self.objective.loss = scale, PinballLoss(self.objective.loss.parameter, scale)

    def get_threshold(self) -> float:
        ratio = (self.objective.column_count + 1) / self.objective.overview.row_count
        return self.scale * (CENTERING if self.is_coarse else min(CENTERING, ratio))

    def advance(self, coefficients: Array) -> Array:
        objective, scale, quantile = self.objective, self.scale, self.objective.loss.parameter
        if not self.aggregation:
            self.typical_residual = float(
                np.median(np.abs(objective.sample_residuals(coefficients)))
            )
        # Gross outliers inflate the objective, but must not make the fit coarser.
        value = max(self.point.value, 0)
        typical = min(quantile, 1 - quantile) * self.typical_residual
        # An L1 penalty needs accurate gradients, whose rounding error grows as the smoothing falls.
        floor = (1 if self.steps.is_proximal else 1e-3) * min(value, self.initial_scale)
        reference = min(value + scale, max(typical, floor))
        final_scale = max(self.tol * reference, self.min_scale)
        target = min(scale, max(SMOOTHING_REDUCTION * scale, final_scale))
        self.needs_certificate = target <= final_scale
        self.is_coarse = target > AGGREGATION_SMOOTHING * typical and not self.needs_certificate
        self.set_scale(target)
        previous, self.previous, self.steps.hessian = self.previous, coefficients, None
        if previous is not None:  # the path is nearly linear
            fraction = (1 - target / scale) * SMOOTHING_REDUCTION / (1 - SMOOTHING_REDUCTION)
            step = fraction * (coefficients - previous) * (coefficients != 0)
            coefficients = objective.penalty.project(coefficients + step)
        if not (self.is_coarse or self.aggregation):
            self.aggregate(coefficients)
        return coefficients

    def aggregate(self, coefficients: Array) -> None:
        objective = self.objective
        rows = self.all_rows.executor
        n = self.objective.overview.row_count
        self.objective = objective = copy.copy(objective)
        objective.executor, self.aggregation = rows, None
        is_worthwhile = n >= max(MIN_AGGREGATED_ROWS, 3 * self.kept_count)
        if rows.is_local and is_worthwhile and not rows.dataset.X.level_count:
            raw, backend = objective.convert_to_raw(coefficients), rows.backend
            self.aggregation = aggregate_rows(
                raw, objective.shift, self.kept_count, backend, rows.dataset
            )
            objective.executor = LocalExecutor(backend, self.aggregation.dataset)
            self.checkpoint = coefficients, self.scale

    def finish(self, step: Array) -> None:
        rows = self.all_rows.executor
        raw = self.objective.convert_to_raw(self.point.coefficients + step)
        if not (self.needs_certificate and self.aggregation) or self.aggregation.is_exact(
            raw, rows.backend, rows.dataset
        ):
            return super().finish(step)
        coefficients, scale = self.checkpoint
        self.kept_count = 4 * self.kept_count
        self.needs_certificate = False
        self.previous = None
        self.steps.hessian = None
        self.set_scale(scale)
        self.aggregate(coefficients)
        self.point = self.evaluate(coefficients)
        return None


def create_solver(objective: SmoothObjective, tol: float, start: Array | None) -> NewtonSolver:
    """A HuberLoss's parameter is ε here. The solver replaces it by the threshold."""
    types = {HuberLoss: HuberSolver, PinballLoss: QuantileSolver}
    return types.get(type(objective.loss), NewtonSolver)(objective, tol, start)


def remove_smoothing(loss: Loss) -> Loss:
    return replace(loss, smoothing=0.0) if isinstance(loss, HuberLoss | PinballLoss) else loss
