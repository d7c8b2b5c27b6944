"""Bounds on the suboptimality of a point, from its Newton step.

With the negative gradient g of all rows, gᵀH⁻¹g bounds the suboptimality if the step H⁻¹g changes
no row's curvature much, since the step then gives a feasible point of the dual problem. That holds
for any H made from a subset of the rows, so a sample's Hessian can both steer and certify.
"""

import functools
import math

import numpy as np

from cgd._losses import SQUARED_ERROR, ClassificationLoss, TweedieLoss
from cgd._reductions.curvature import SMALL_DRIFT, measure_steps, merge_step_sizes
from cgd._reductions.executor import FunctionReduction
from cgd._solvers.newton.objective import Point, SmoothObjective
from cgd._solvers.newton.steps import Step
from cgd._types import Array

MAX_CURVATURE_CHANGE = 0.5


def certify_by_pass(objective: SmoothObjective, point: Point, step: Step, threshold: float) -> bool:
    """Return whether the suboptimality is within `threshold`, from the Hessian's rows."""
    hessian, changes = step.hessian, [step.direction]
    if objective.loss is SQUARED_ERROR and hessian.weight_ratio == 1:
        return True
    if has_drifted := hessian.coefficients is not point.coefficients:
        changes.append(point.coefficients - hessian.coefficients)
    raw = np.array([objective.convert_to_raw(change) for change in changes])
    mean_weight = objective.total_weight / objective.overview.row_count
    measure = functools.partial(measure_steps, objective.loss, mean_weight, raw)
    change, drifted_decrement = hessian.rows.reduce(
        FunctionReduction[Array](measure, merge_step_sizes)
    )
    bound = step.decrement * math.exp(SMALL_DRIFT * has_drifted)
    bound += drifted_decrement / objective.total_weight * hessian.weight_ratio
    is_small = hessian.weight_ratio * bound <= threshold
    return is_small and hessian.weight_ratio * change <= MAX_CURVATURE_CHANGE


def certify_by_ranges(objective: SmoothObjective, step: Step, threshold: float) -> bool:
    """Return whether the columns' ranges certify the result of an exact `step`, without a pass.

    If no prediction changes by over δ ≤ 1/2, such a step multiplies the decrement by < δ².
    """
    loss = objective.loss
    if not (isinstance(loss, ClassificationLoss | TweedieLoss) and loss.is_convex):
        return False
    change = objective.bound_change(objective.convert_to_raw(step.direction))
    # Where a pass is cheap, the digits of one more step are worth it.
    is_contracted = objective.executor.rereads_source and objective.penalty.is_smooth
    decrement = step.decrement * (change**2 if is_contracted else 1)
    return change <= MAX_CURVATURE_CHANGE and decrement <= threshold
