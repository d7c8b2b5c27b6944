"""The Newton loop: its start, its line search, and its end at an optimum or in separation."""

import math

import numpy as np

from cgd._losses import MULTINOMIAL_LOG_LOSS
from cgd._penalties import Penalty
from cgd._solvers.iteration import IterationResult, Solver
from cgd._solvers.newton.certificate import certify_by_pass, certify_by_ranges
from cgd._solvers.newton.line_search import search_line
from cgd._solvers.newton.objective import Point, SmoothObjective
from cgd._solvers.newton.steps import Step, StepFinder
from cgd._types import Array

# As fractions of the objective of a constant.
ROUNDING_ERROR = 1e-14
SEPARATION_DECREMENT = 1e-9  # from which a step that still changes the curvatures is extended
COMPLETE_SEPARATION_LOSS = 1e-10
SEPARATION_STEP = 100
MAX_SAMPLE_ITERATIONS = 20
MAX_STALLS = 20  # consecutive softmax steps whose decrease is within rounding error
FAILED_SEARCH_STALL_COUNT = 7  # that a failed line search counts as
SAMPLE_PENALTY = 3  # times the penalty that has the same weight beside fewer rows


class NewtonSolver(Solver):
    """One epoch is one step. A subclass may change `objective`, and take it on fewer rows."""

    point: Point
    separation: tuple[Array, float] | None = None  # a direction, and the value far along it
    previous_solution: tuple[Array, float] | None = None  # of a path, with its `l1`
    is_finished = has_converged = False
    needs_certificate = True
    epoch_count = stall_count = 0

    def __init__(self, objective: SmoothObjective, tol: float, start: Array | None = None) -> None:
        """`start` is in raw units."""
        self.objective, self.all_rows, self.tol = objective, objective, tol
        self.steps = StepFinder(objective)
        if start is not None:
            start = objective.penalty.project(objective.convert_from_raw(start))
        self.initialize(start)

    def restart(self, penalty: Penalty, tol: float) -> None:
        """Go on to a smaller L1 penalty, with the same Hessian."""
        start, l1 = self.point.coefficients, self.objective.penalty.l1
        previous, self.previous_solution = self.previous_solution, (start, l1)
        if previous and 0 < l1 - penalty.l1 <= previous[1] - l1:  # the path is nearly linear
            guess = start + (start - previous[0]) * ((l1 - penalty.l1) / (previous[1] - l1))
            guess[:, :-1] *= guess[:, :-1] * start[:, :-1] > 0
            start = guess + 0.0  # never a negative zero
        self.objective.penalty, self.tol, self.steps.decrement = penalty, tol, math.inf
        self.is_finished = self.has_converged = False
        self.epoch_count = self.stall_count = 0
        self.point, self.separation = self.evaluate(start), None

    def evaluate(self, coefficients: Array) -> Point:
        return self.objective.evaluate(coefficients, keeps_curvatures=self.steps.sample is None)

    def evaluate_constant(self, coefficients: Array) -> None:
        self.point = self.evaluate(coefficients)
        self.constant_value = abs(self.point.value)
        if not math.isfinite(self.point.value + self.point.negative_gradient.sum()):
            self.objective.executor.dataset.raise_nonfinite_error()

    def initialize(self, start: Array | None) -> None:
        objective = self.objective
        if start is None and (sample := objective.take_sample()):
            self.start_from_sample(sample)
        elif start is not None or not self.start_from_estimate():
            self.evaluate_constant(objective.create_constant())
            if start is not None and (point := self.evaluate(start)).value <= self.point.value:
                self.point = point

    def start_from_estimate(self) -> bool:
        """Return whether the objective has an estimate that is no worse than a constant."""
        if (objective := self.objective).estimate is None:
            return False
        estimate, self.constant_value = objective.estimate
        self.point = self.evaluate(objective.convert_from_raw(estimate))
        return self.point.value <= self.constant_value

    def start_from_sample(self, sample: SmoothObjective) -> None:
        objective, dataset = self.objective, self.objective.executor.dataset
        # The sample's own error exceeds this.
        tol = 0.3 * sample.column_count / sample.overview.row_count
        if self.steps.is_matrix_free:  # its many coefficients would overfit the sample
            factor = SAMPLE_PENALTY * objective.total_weight / sample.total_weight
            sample.penalty, tol = sample.penalty.multiply(factor), 3 * tol
        try:
            solver = NewtonSolver(sample, tol)
            solver.needs_certificate = False
            while not solver.is_finished and solver.epoch_count < MAX_SAMPLE_ITERATIONS:
                solver.run_epoch(0, 1)
        except ValueError:  # it would count rows within the sample
            dataset.raise_nonfinite_error()
        if not (self.steps.is_matrix_free or dataset.X.level_count):
            self.steps.sample = sample
        self.point = self.evaluate(solver.point.coefficients)
        self.constant_value = solver.constant_value
        if not self.point.value <= self.constant_value:
            point, self.steps.sample = self.point, None
            self.evaluate_constant(objective.create_constant())
            self.point = point if point.value < self.point.value else self.point

    def get_threshold(self) -> float:
        """Return the suboptimality that is acceptable."""
        return self.tol * self.point.value + ROUNDING_ERROR * self.constant_value + 1e-28

    def find_step(self) -> Step:
        steps, state = self.steps, (self.objective, self.point, self.get_threshold())
        if not steps.is_matrix_free:
            return steps.find_factorized_step(*state, keeps_sample=self.epoch_count < 2)
        may_be_separated = steps.decrement <= 10 * SEPARATION_DECREMENT * self.constant_value
        return steps.find_matrix_free_step(*state, not self.needs_certificate, may_be_separated)

    def run_epoch(self, key: int, rate_multiplier: float) -> float:
        self.epoch_count += 1
        if not self.is_finished:
            with np.errstate(all="ignore"):
                self.take_step()
        return self.get_mean_loss()

    def take_step(self) -> None:
        step, steps, threshold = self.find_step(), self.steps, self.get_threshold()
        if self.is_completely_separated():
            self.separation = self.separation or (step.direction, self.point.value)
            return self.finish(0 * step.direction)
        is_exact = self.point.gram is not None and not steps.is_matrix_free
        if is_exact and certify_by_ranges(self.objective, step, threshold):
            return self.finish(step.direction)
        if not self.needs_certificate and step.decrement <= threshold:
            return self.finish(step.direction)
        while step.hessian.weight_ratio * step.decrement <= threshold:
            if certify_by_pass(self.objective, self.point, step, threshold):
                return self.finish(step.direction)
            if step.hessian.coefficients is self.point.coefficients:
                if not steps.sample:
                    if self.extend_step(step.direction, step.decrement):
                        return None
                    break
                steps.sample = None
            steps.hessian = None
            step = self.find_step()
        return self.run_line_search(steps.apply_bfgs(step, self.point))

    def is_completely_separated(self) -> bool:
        """A softmax's steps lose their accuracy as its loss nears 0, which bounds suboptimality."""
        objective, is_zero = (
            self.objective,
            self.point.value <= COMPLETE_SEPARATION_LOSS * self.constant_value,
        )
        return (
            is_zero and objective.loss is MULTINOMIAL_LOG_LOSS and not objective.penalty.is_present
        )

    def run_line_search(self, direction: Array) -> None:
        start, loss, penalty = self.point, self.objective.loss, self.objective.penalty
        rounding_error, l1_change = 10 * ROUNDING_ERROR * abs(start.value), None
        if self.steps.is_proximal:
            l1_change = penalty.compute_l1_change(start.coefficients, direction)
        self.point, length = search_line(
            self.evaluate, start, direction, rounding_error, loss.is_convex, l1_change
        )
        # Outliers can hide the progress of other losses in the rounding error of the value.
        assumes_progress = length and loss is not MULTINOMIAL_LOG_LOSS
        if assumes_progress or self.point.value < start.value - rounding_error:
            self.stall_count = 0
        else:
            self.stall_count += 1 if length else FAILED_SEARCH_STALL_COUNT
        self.is_finished = self.stall_count >= MAX_STALLS
        self.steps.record_step(start, self.point, direction, length)

    def extend_step(self, step: Array, decrement: float) -> bool:
        """Handle a negligible decrement whose step still changes curvatures; return whether it did.

        Either the rows are separated, or an outlying row hides the others until it saturates.
        """
        if decrement <= ROUNDING_ERROR * self.constant_value + 1e-28 and (
            self.separation or self.point.value <= SEPARATION_DECREMENT * self.constant_value
        ):
            self.separation = self.separation or (step, self.point.value)
            self.finish(0 * step)
            return True
        if decrement > SEPARATION_DECREMENT * self.constant_value:
            return False
        extended = self.point.coefficients + SEPARATION_STEP * step
        point = self.evaluate(self.objective.penalty.project(extended))
        if not point.value <= self.point.value + ROUNDING_ERROR * self.constant_value:
            return False
        direction = self.get_separating_direction()
        self.separation = step if direction is None else step + direction, point.value
        self.point, self.steps.hessian, self.steps.decrement = point, None, decrement
        return True

    def finish(self, step: Array) -> None:
        """The last step needs no evaluation, and doubles the correct digits."""
        self.point = self.point._replace(
            coefficients=self.point.coefficients + step, curvatures=None, gram=None
        )
        self.is_finished = self.has_converged = True
        self.steps.hessian = self.steps.hessian if self.steps.is_proximal else None

    def get_separating_direction(self) -> Array | None:
        if self.separation is None or self.objective.penalty.l2 or self.objective.penalty.l1:
            return None
        direction, value = self.separation
        is_final = value - self.point.value <= 10 * SEPARATION_DECREMENT * self.constant_value
        return direction if is_final else None

    def get_mean_loss(self) -> float:
        return self.point.value - self.objective.penalty.compute_total(self.point.coefficients)

    def get_parameters(self) -> Array:
        return self.objective.convert_to_raw(self.point.coefficients.copy())

    def set_parameters(self, parameters: Array) -> None:
        self.point = self.point._replace(coefficients=self.objective.convert_from_raw(parameters))

    def assess_epoch(self, loss: float, tol: float | None) -> IterationResult:
        score = math.inf if self.is_finished else -self.epoch_count
        return IterationResult(score, 0.0, self.has_converged and tol is not None)
