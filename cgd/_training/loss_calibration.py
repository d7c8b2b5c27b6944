"""The typical curvature of a loss, by which automatic steps for squared error are divided."""

import numpy as np

from cgd._losses import SQUARED_ERROR, ClassificationLoss, HuberLoss, TweedieLoss
from cgd._models.linear import GradientDescentModel
from cgd._models.task import Task
from cgd._penalties import Penalty
from cgd._reductions.derivatives import check_finite_rows
from cgd._reductions.moments import Moments
from cgd._training.context import FitContext

CLASSIFICATION_CURVATURE = 0.6  # above the true one, or a rare class's steps would be clamped
DENSITY_TIMES_MEDIAN = 0.27  # of normal residuals: their density at 0 times their median magnitude
SCALE_SAMPLE_ROWS = 511
SCALE_MEMORY_ROWS = 200
SCALE_ITERATIONS = 8


def _estimate_scale(context: FitContext[GradientDescentModel], task: Task) -> float:
    """Update a stream's Huber scale, or its median absolute residual, with a new chunk."""
    sample, previous = context.dataset.sample_rows(SCALE_SAMPLE_ROWS), context.previous_model
    check_finite_rows(context.backend, context.dataset)
    if previous is None:
        predictions = task.loss.locate_targets(sample.targets, None)
    else:
        predictions = previous.predict(context.backend, sample)
    residuals = np.abs(sample.targets - predictions, dtype=float)[:, 0]
    previous_scale, previous_count = None, 0
    # Constant targets say nothing of the scale.
    if previous and (previous.moments is None or previous.moments.variance[-1]):
        previous_scale, previous_count = previous.task.scale, previous.history.row_count
    scale = previous_scale or float(np.median(residuals) or residuals.mean())
    weights = sample.get_weights()
    if not scale:
        return 1.0
    fraction = sample.row_count / (sample.row_count + min(previous_count, SCALE_MEMORY_ROWS))
    is_huber = isinstance(task.loss, HuberLoss)
    if not is_huber or previous_count < SCALE_MEMORY_ROWS:
        scale *= float(np.clip(np.median(residuals) / scale, 0.1, 10)) ** fraction
    for _ in range(is_huber * (1 if previous_scale else SCALE_ITERATIONS)):
        clipped = np.minimum(residuals / scale, task.loss.parameter)
        change = fraction * (np.average(clipped**2, weights=weights) - 1)
        scale *= float(np.sqrt(max(0.01, 1 + change)))
    return scale


def calibrate_loss(
    context: FitContext[GradientDescentModel], task: Task, penalty: Penalty, moments: Moments
) -> tuple[Task, Penalty, float]:
    """Return the task and the penalty for the kernel, and the curvature."""
    loss = task.loss
    if loss is SQUARED_ERROR:
        return task, penalty, 1.0
    if isinstance(loss, ClassificationLoss):
        return task, penalty, CLASSIFICATION_CURVATURE
    if isinstance(loss, TweedieLoss):  # the rows with large targets set the size of the steps
        mean, variance = float(moments.mean[-1] or 1), float(moments.variance[-1])
        return task, penalty, (mean + variance / mean) * mean ** (1 - loss.parameter)
    scale = max(task.scale or _estimate_scale(context, task), 1e-150)
    if isinstance(loss, HuberLoss):  # see HuberSolver
        task = Task(HuberLoss(loss.parameter * scale), scale=scale)
        return task, penalty.multiply(scale / 2), 1.0
    return task._replace(scale=scale), penalty, DENSITY_TIMES_MEDIAN / scale
