"""Newton steps, and the choice of the Hessian that gives each."""

import math
from typing import NamedTuple, cast

from cgd._losses import MULTINOMIAL_LOG_LOSS, SQUARED_ERROR
from cgd._reductions.executor import Executor
from cgd._solvers.newton.inverse import Inverse, invert_hessian
from cgd._solvers.newton.matrix_free import (
    MatrixFreeHessian,
    Preconditioner,
    can_factorize,
    compute_dot,
    create_preconditioner,
)
from cgd._solvers.newton.objective import Point, SmoothObjective
from cgd._solvers.newton.proximal import QuadraticModel
from cgd._types import Array

MAX_CONTRACTION = 0.1  # of the decrement in one step, for its Hessian to be used again
MIN_REUSE_WORK = 1 << 17  # stored elements, from which a Hessian costs more than its overhead
ROUGH_PROGRESS = 0.3  # the relative decrement above which classes share a preconditioner
MIN_FORCING, MAX_FORCING = 2e-3, 0.02  # the reduction of the squared residual of a Newton system


class Hessian(NamedTuple):
    inverse: Inverse | QuadraticModel
    rows: Executor  # weighted by their curvatures
    coefficients: Array  # at which it was computed
    weight_ratio: float  # of all rows over those in `rows`


class Step(NamedTuple):
    hessian: Hessian
    direction: Array
    decrement: float  # an upper bound on that of `hessian`


class StepFinder:
    """Keeps a Hessian, or a sample's, for as long as its steps converge quickly."""

    hessian: Hessian | None = None
    sample: SmoothObjective | None = None  # whose rows give the Hessian
    decrement = math.inf  # of the last step
    is_singular = has_fine_preconditioner = False

    def __init__(self, objective: SmoothObjective) -> None:
        self.is_proximal = not objective.penalty.is_smooth
        self.is_matrix_free = not self.is_proximal and (
            objective.loss is MULTINOMIAL_LOG_LOSS or not can_factorize(objective)
        )
        self.is_large = objective.overview.stored_count >= MIN_REUSE_WORK
        self.pairs: list[tuple[Array, Array, float]] = []  # of BFGS, since the Hessian

    def find_factorized_step(
        self, objective: SmoothObjective, point: Point, threshold: float, keeps_sample: bool
    ) -> Step:
        """Unless `keeps_sample`, a Hessian whose steps slow is replaced by that of all rows."""
        is_quadratic = objective.loss is SQUARED_ERROR
        if self.hessian and (self.is_large or is_quadratic) and point.gram is None:
            step = _compute_step(objective, point, self.hessian, threshold)
            limit = MAX_CONTRACTION * min(self.decrement, 0.1 * abs(point.value))
            if step.decrement <= limit or is_quadratic:
                self.decrement = step.decrement
                return step
            self.sample = self.sample if keeps_sample else None
        step = _compute_step(objective, point, self._factorize_hessian(objective, point), threshold)
        self.decrement = step.decrement
        return step

    def _factorize_hessian(self, objective: SmoothObjective, point: Point) -> Hessian:
        self.hessian, self.pairs = None, []
        inverse: Inverse | QuadraticModel | None = None
        if sample := self.sample:
            rows = sample.weight_rows(point.coefficients, None)
            ratio = objective.total_weight / sample.total_weight
            inverse = invert_hessian(sample, rows, may_fail=True)
        if inverse is None:
            self.sample, ratio = None, 1.0
            rows = objective.weight_rows(point.coefficients, point.curvatures)
            if self.is_proximal:
                inverse = QuadraticModel(objective, rows, point.gram)
            else:
                inverse = invert_hessian(objective, rows, may_fail=False, gram=point.gram)
        assert inverse is not None
        self.is_singular = not isinstance(inverse, QuadraticModel) and inverse.is_singular
        self.hessian = Hessian(inverse, rows, point.coefficients, ratio)
        return self.hessian

    def find_matrix_free_step(
        self,
        objective: SmoothObjective,
        point: Point,
        threshold: float,
        is_approximate: bool,
        may_be_separated: bool,
    ) -> Step:
        """`is_approximate` allows a preconditioner that the classes of a softmax share."""
        progress = self.decrement / (abs(point.value) or 1)
        is_softmax = objective.loss is MULTINOMIAL_LOG_LOSS
        is_rough = self.is_large and is_softmax and (progress > ROUGH_PROGRESS or is_approximate)
        can_reuse = (
            self.is_large and self.has_fine_preconditioner and (is_softmax or progress < 0.01)
        )
        rows = objective.weight_rows(point.coefficients, point.curvatures)
        if can_reuse and not is_rough and self.hessian:
            preconditioner = cast(Preconditioner, self.hessian.inverse)
        else:
            preconditioner = create_preconditioner(objective, rows, is_rough)
        self.hessian = Hessian(preconditioner, rows, point.coefficients, 1.0)
        self.is_singular, self.has_fine_preconditioner = preconditioner.is_singular, not is_rough
        reduction = min(MAX_FORCING, max(progress, MIN_FORCING if self.is_large else 1e-8))
        if may_be_separated and not objective.penalty.l2:
            reduction = 1e-16
        system = MatrixFreeHessian(objective, rows, preconditioner)
        direction, remainder = system.solve(point.negative_gradient, reduction, threshold)
        self.decrement = compute_dot(point.negative_gradient, direction)
        return Step(
            self.hessian, direction, self.decrement + remainder * (self.decrement <= threshold)
        )

    def apply_bfgs(self, step: Step, point: Point) -> Array:
        """Return the direction of `step`, corrected by the steps since its Hessian."""
        if not self.pairs:
            return step.direction
        residual, factors = point.negative_gradient, []
        for displacement, change, product in reversed(self.pairs):
            factors.append(compute_dot(displacement, residual) / product)
            residual = residual - factors[-1] * change
        result = cast(Inverse, step.hessian.inverse).apply(residual)
        for (displacement, change, product), factor in zip(
            self.pairs, reversed(factors), strict=True
        ):
            result += (factor - compute_dot(change, result) / product) * displacement
        return result

    def record_step(self, start: Point, end: Point, direction: Array, length: float) -> None:
        """The line search went `length` times `direction`, so far from 1 shows a poor Hessian."""
        if not 0.5 < length < 2:
            self.hessian, self.sample = None, None
        elif self.is_large and not (self.is_matrix_free or self.is_proximal):
            change = start.negative_gradient - end.negative_gradient
            if (product := compute_dot(length * direction, change)) > 0:
                self.pairs.append((length * direction, change, product))


def _compute_step(
    objective: SmoothObjective, point: Point, hessian: Hessian, threshold: float
) -> Step:
    gradient, penalty, inverse = point.negative_gradient, objective.penalty, hessian.inverse
    if not isinstance(inverse, QuadraticModel):
        direction = inverse.apply(gradient)
        return Step(hessian, direction, compute_dot(gradient, direction))
    tolerance = 0 if objective.loss is SQUARED_ERROR else threshold / 4
    direction = inverse.compute_step(point, penalty, tolerance)
    decrement = compute_dot(gradient, direction) - penalty.compute_l1_change(
        point.coefficients, direction
    )
    return Step(hessian, direction, decrement if inverse.solver.has_converged else math.inf)
