"""Solves for one penalty after a larger one, each from the last solution.

Under an L1 penalty most coefficients of a wide table are 0. Newton's method then runs on a working
set of columns, and one gradient of all columns shows whether any other must join it.
"""

import copy
import math

import numpy as np

from cgd._penalties import Penalty
from cgd._reductions.derivatives import LossGradient
from cgd._reductions.moments import Moments
from cgd._solvers.coordinate_descent import CONTINUATION_FACTOR, check_coordinate_count
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, run_solver
from cgd._solvers.newton.objective import SmoothObjective
from cgd._solvers.newton.robust import ContinuationSolver, HuberSolver, create_solver
from cgd._solvers.newton.screening import (
    ColumnSet,
    create_column_set,
    find_candidates,
    measure_slope_change,
)
from cgd._solvers.newton.solver import NewtonSolver
from cgd._types import Array

MAX_NARROW_COLUMNS = 128  # up to which all columns are in the working set
MIN_SPARE_COLUMNS, SPARE_FRACTION = 64, 0.4  # that join the non-zero ones
MAX_KEPT_RATIO = 1.2  # of the steepest outside slope over its new threshold, for a set to be tried
MAX_STAGE_COUNT, STAGE_TOLERANCE = 48, 1e-3  # of larger penalties, on the way to a small one
MAX_SHRINKING_ROUNDS = 12  # after which no column leaves, so that the sets cannot cycle
MIN_VIOLATION, MAX_VIOLATION = 1e-11, 1e-7  # of a column's threshold, for it to join
ZEROING_PENALTY = 1e150


class WorkingSetSolver:
    """`moments` are of the columns, and only a wide table's L1 penalty or a path needs them."""

    inner: NewtonSolver
    candidates: ColumnSet  # which the indices of the other attributes refer to
    candidate_indices: Array | None = None  # if they are not all columns
    columns: Array | None = None  # of the working set, if it does not have all candidates
    slopes: Array | None = None  # see Penalty.measure_slopes
    reference: Array | None = None  # the working set's coefficients at which `slopes` hold
    max_l1 = outside_l1 = math.inf  # at which all columns, and those outside the set, stay 0
    can_restart = is_constant = has_converged = False
    iteration_count = 0

    def __init__(
        self,
        objective: SmoothObjective,
        config: IterationConfig,
        moments: Moments | None,
        start: Array | None = None,
    ) -> None:
        self.objective, self.config, self.coefficients = objective, config, start
        self.is_narrow = objective.column_count <= MAX_NARROW_COLUMNS
        if moments:
            self.candidates = create_column_set(objective, moments)

    def find_max_l1(self) -> float:
        """Fit the intercept alone, and return the smallest `l1` for which that is optimal."""
        if self.slopes is None:
            self._select_columns(np.zeros(1, np.intp))
            self.coefficients = None
            self._run_newton(Penalty(0.0, 1.0, ZEROING_PENALTY))
            slopes = self._update_slopes()
            self.max_l1 = self.outside_l1 = self.objective.penalty.compute_max_l1(slopes[None])
            self.is_constant = True
        return self.max_l1

    def screen_columns(self, min_l1: float) -> None:
        """Before any solve, drop the sparse columns that stay 0 down to `min_l1`."""
        self.find_max_l1()
        if self.is_narrow or not (min_l1 and self.objective.executor.dataset.X.is_sparse):
            return
        indices = find_candidates(self.candidates, min_l1, self.inner.get_mean_loss())
        if 0 < len(indices) <= self.objective.column_count // 2 and self.slopes is not None:
            self.coefficients = self.get_parameters()[:, np.append(indices, -1)]
            self.candidates, self.slopes = self.candidates.take(indices), self.slopes[indices]
            self.candidate_indices = indices

    def solve(self, penalty: Penalty) -> Array:
        """Return the coefficients, in raw units."""
        is_direct = penalty.is_smooth or self.is_narrow
        if not is_direct and self.slopes is None:
            start = self.coefficients
            self.screen_columns(penalty.l1)
            if start is not None and penalty.l1 < self.max_l1 * (1 - 1e-12):
                indices = self.candidate_indices
                self.coefficients = start if indices is None else start[:, np.append(indices, -1)]
        if not penalty.l1 or penalty.l1 < self.max_l1 * (1 - 1e-12):
            self.iteration_count = 0
            if is_direct:
                self._select_columns(None)
                self._run_newton(penalty)
            else:
                indices = self.candidate_indices
                self._run_rounds(penalty if indices is None else penalty.take_columns(indices))
        return self.get_parameters()

    def get_parameters(self) -> Array:
        assert self.coefficients is not None
        return _expand_coefficients(
            self.coefficients, self.candidate_indices, self.objective.column_count
        )

    def _run_rounds(self, penalty: Penalty) -> None:
        final_round_count = 0
        for round_index in range(self.config.max_epochs):
            stage = penalty
            if penalty.l1 and round_index < MAX_STAGE_COUNT:
                stage = penalty._replace(l1=max(penalty.l1, self.outside_l1 / CONTINUATION_FACTOR))
            if round_index or self.outside_l1 > MAX_KEPT_RATIO * stage.l1 or self.is_constant:
                self._grow_working_set(stage, final_round_count < MAX_SHRINKING_ROUNDS)
            final_round_count += (is_final := stage.l1 == penalty.l1)
            self._run_newton(stage, is_final)
            if is_final and self._is_near_reference(penalty):
                return
            self._update_slopes()
            if is_final and not self._has_violation(penalty):
                return
        self.has_converged = False

    def _select_columns(self, columns: Array | None) -> None:
        self.can_restart &= columns is self.columns
        self.columns, self.reference, self.is_constant = columns, None, False

    def _run_newton(self, penalty: Penalty, is_final: bool = True) -> None:
        columns, start = self.columns, self.coefficients
        penalty = penalty if columns is None else penalty.take_columns(columns)
        tol = max(self.config.tol or 0, 0 if is_final else STAGE_TOLERANCE)
        if self.can_restart and not penalty.is_smooth:
            self.inner.restart(penalty, tol)
        else:
            if columns is None:
                objective = copy.copy(self.objective)
            else:
                objective = self.candidates.take(columns).objective
                start = None if start is None else start[:, np.append(columns, -1)]
            if not penalty.is_smooth:
                output_count = objective.overview.target_sums.shape[1]
                check_coordinate_count(objective.column_count * output_count)
            objective.penalty = penalty
            self.inner = create_solver(objective, tol, start)
        run_solver(self.inner, self.config, TrainingHistory(0))
        self.can_restart = self.inner.steps.is_proximal and not isinstance(
            self.inner, ContinuationSolver
        )
        self.iteration_count += self.inner.epoch_count
        self.has_converged = self.inner.has_converged
        column_count = 0 if columns is None else len(self.candidates.norms)
        self.coefficients = _expand_coefficients(self.inner.get_parameters(), columns, column_count)

    def _update_slopes(self) -> Array:
        assert self.coefficients is not None
        objective, inner = self.candidates.objective, self.inner
        coefficients = objective.convert_from_raw(self.coefficients)
        reduction = LossGradient(inner.objective.loss, coefficients, objective.shift)
        sums = objective.executor.reduce(reduction)[1]
        if not math.isfinite(sums.sum()):
            objective.executor.dataset.raise_nonfinite_error()
        if objective.fit_intercept:  # its own error must not count against the columns
            means = self.candidates.means - (0 if objective.shift is None else objective.shift)
            sums[:, :-1] -= sums[:, -1:] * means
        factor = (2 / inner.scale if isinstance(inner, HuberSolver) else 1) / objective.total_weight
        self.slopes = slopes = objective.penalty.measure_slopes(sums[:, :-1]) * factor
        self.reference, outside = inner.get_parameters(), slopes.copy()
        outside[self.columns] = 0
        self.outside_l1 = objective.penalty.compute_max_l1(outside[None])
        return slopes

    def _measure_violations(self, penalty: Penalty, tolerance: float = 0.0) -> Array:
        """Return how far each column's slope exceeds its threshold, for a column of unit norm."""
        assert self.slopes is not None
        differences = self.slopes - (1 + tolerance) * penalty.column_thresholds
        norms = self.candidates.norms
        return np.divide(differences, norms, out=np.full(len(norms), -np.inf), where=norms > 0)

    def _find_outside_violation(self, penalty: Penalty, tolerance: float = 0.0) -> float:
        violations = self._measure_violations(penalty, tolerance)
        violations[self.columns] = -np.inf
        return float(violations.max())

    def _is_near_reference(self, penalty: Penalty) -> bool:
        """Return whether the last `slopes` still show that no other column can join."""
        inner, all_count = self.inner.all_rows, self.candidates.objective.overview.stored_count
        rows, is_cheap = inner.executor, 4 * inner.overview.stored_count < all_count
        if self.reference is None or not (self.can_restart and is_cheap and rows.is_local):
            return False
        if (max_change := -self._find_outside_violation(penalty)) <= 0:
            return False
        points = self.reference, self.inner.get_parameters()
        return measure_slope_change(inner.loss, points, rows.backend, rows.dataset) < max_change

    def _has_violation(self, penalty: Penalty) -> bool:
        """Columns outside the set may violate their conditions by as much as those in it."""
        assert self.slopes is not None and self.columns is not None
        inside, tolerance = penalty.take_columns(self.columns), MIN_VIOLATION
        if penalty.l1 and not penalty.l2:
            error = inside.compute_max_l1(self.slopes[None, self.columns]) / penalty.l1 - 1
            tolerance = min(max(tolerance, 2 * error), MAX_VIOLATION)
        rounding_error = 1e-14 * math.sqrt(self.inner.constant_value)
        return self._find_outside_violation(penalty, tolerance) > rounding_error

    def _grow_working_set(self, penalty: Penalty, may_shrink: bool) -> None:
        assert self.coefficients is not None
        is_kept = self.coefficients[:, :-1].any(axis=0)
        is_kept[self.columns] |= not may_shrink
        scores, count = self._measure_violations(penalty), int(np.count_nonzero(is_kept))
        scores[is_kept] = np.inf
        spare_count = max(MIN_SPARE_COLUMNS, int(SPARE_FRACTION * count))
        spare_count *= 3 if isinstance(self.inner, ContinuationSolver) else 1  # its rounds are long
        count = min(len(scores), count + spare_count)
        self._select_columns(np.sort(np.argpartition(-scores, count - 1)[:count]))


def _expand_coefficients(coefficients: Array, indices: Array | None, column_count: int) -> Array:
    """Return the coefficients of all columns, given those at `indices` and the intercept."""
    if indices is None:
        return coefficients
    expanded = np.zeros((len(coefficients), column_count + 1))
    expanded[:, np.append(indices, -1)] = coefficients
    return expanded
