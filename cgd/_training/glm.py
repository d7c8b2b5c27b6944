"""The fit of an exact estimator, with the passes that its standard errors need."""

import functools
import math
import operator

import numpy as np
lazy from scipy.special import ndtri

from cgd._backends.protocol import Backend
from cgd._data.basis import create_monomials
from cgd._data.dataset import Dataset
from cgd._data.schema import FeatureSchema
from cgd._losses import MULTINOMIAL_LOG_LOSS, HuberLoss, Loss, PinballLoss
from cgd._models.glm import GLMModel, Statistics
from cgd._models.linear import PENALIZED_INFERENCE
from cgd._models.task import Task
from cgd._reductions.curvature import iterate_row_blocks
from cgd._reductions.executor import Executor
from cgd._reductions.prediction import predict_linear
from cgd._reductions.qr.reduction import QRReduction
from cgd._reductions.residuals import (
    compute_residual_histogram,
    compute_residuals,
    merge_histograms,
    sum_inliers,
)
from cgd._solvers.iteration import IterationConfig
from cgd._solvers.newton.matrix_free import MAX_FACTORIZED_COLUMNS
from cgd._solvers.newton.objective import SmoothObjective
from cgd._training import exact
from cgd._training.least_squares import fit_model
from cgd._training.likelihood import compute_likelihood
from cgd._training.problem import Problem
from cgd._training.softmax_errors import compute_softmax_errors
from cgd._types import Array

MIN_THRESHOLD = 1e-6  # of Huber's loss over the mean residual, below which its scale is 0
MIN_INFORMATION = 1e-60
MAX_WORKING_RESIDUAL = 1e12  # beyond which a row's working weight is raised


def fit_glm(
    executor: Executor,
    problem: Problem,
    config: IterationConfig,
    start: Array | None,
    covariance: str,
    backend_name: str,
) -> GLMModel:
    if problem.task.loss is MULTINOMIAL_LOG_LOSS and covariance not in ("classical", "HC0", "HC1"):
        raise ValueError(f"covariance={covariance!r} needs two classes. With more, use 'HC1'.")
    solver = exact.solve_problem(executor, problem, config, start)
    task = exact.get_fitted_task(solver.inner, problem.task)
    coefficients = exact.get_canonical_coefficients(solver.get_parameters(), solver.inner)
    with np.errstate(all="ignore"):
        statistics = _collect_statistics(
            solver.objective, task, coefficients, covariance, backend_name
        )
    schema, progress = executor.dataset.schema, (solver.iteration_count, solver.has_converged)
    return create_glm_model(schema, coefficients, progress, statistics, task)


def create_glm_model(
    schema: FeatureSchema,
    coefficients: Array,
    progress: tuple[int, bool],
    statistics: Statistics | str,
    task: Task,
) -> GLMModel:
    schema = schema._replace(target_shape=() if task.classes is None else (len(coefficients),))
    return GLMModel(schema, coefficients, *progress, statistics, task)


def _collect_statistics(
    objective: SmoothObjective, task: Task, coefficients: Array, covariance: str, backend_name: str
) -> Statistics | str:
    executor, loss, fit_intercept = objective.executor, task.loss, objective.fit_intercept
    if objective.penalty.is_present:
        return PENALIZED_INFERENCE
    if (numeric_count := executor.dataset.numeric_count) > MAX_FACTORIZED_COLUMNS:
        return f"Inference needs the Hessian, whose limit is {MAX_FACTORIZED_COLUMNS:,} columns."
    if loss is MULTINOMIAL_LOG_LOSS:
        if isinstance(errors := compute_softmax_errors(objective, coefficients, covariance), str):
            return errors
        return Statistics(
            fit_intercept, errors, True, compute_likelihood(objective, task, coefficients, None)
        )
    is_robust = isinstance(loss, HuberLoss | PinballLoss)
    slope = _estimate_slope(objective, loss, coefficients) if is_robust else None
    if slope is not None and not 0 < slope < math.inf:
        return "Standard errors are undefined: the residuals have no positive, finite density at 0."
    rows = executor.map(functools.partial(_create_working_rows, loss, coefficients, slope))
    reduction = QRReduction(create_monomials(numeric_count), fit_intercept, 0)
    working = fit_model(rows, reduction, covariance, backend_name)
    likelihood = None if is_robust else compute_likelihood(objective, task, coefficients, working)
    return Statistics(fit_intercept, working, not is_robust and loss.parameter <= 1, likelihood)


def _create_working_rows(
    loss: Loss, coefficients: Array, slope: float | None, backend: Backend, dataset: Dataset
) -> Dataset:
    """Return the least-squares problem of one step of Fisher scoring.

    A robust loss has the same expected curvature, `slope`, in every row.
    """
    responses = predict_linear(backend, dataset, coefficients)
    weights = dataset.get_weights().copy()
    for rows, block in iterate_row_blocks(dataset, 16):
        scores, information = loss.compute_scores(block.add_offset(responses[rows]), block.targets)
        if slope is None:
            floor = np.maximum(np.abs(scores) / MAX_WORKING_RESIDUAL, MIN_INFORMATION)
            information = np.maximum(information, floor)
            weights[rows] *= information[:, 0]
        responses[rows] += scores / (slope or information)
    return dataset._replace(y=responses, offset=None).with_weights(weights)


def _sum_kernel(coefficients: Array, bandwidth: float, backend: Backend, dataset: Dataset) -> Array:
    ratios = compute_residuals(coefficients, backend, dataset) / bandwidth
    return np.einsum("i,i", dataset.get_weights(), 0.75 * (1 - ratios**2).clip(0))[None]


def _estimate_slope(objective: SmoothObjective, loss: Loss, coefficients: Array) -> float:
    """Return Huber's fraction of inliers, or the density of a quantile's residuals at 0."""
    coefficients, weight = objective.convert_from_raw(coefficients), objective.total_weight
    if isinstance(loss, HuberLoss):
        if loss.parameter < MIN_THRESHOLD * np.abs(objective.sample_residuals(coefficients)).mean():
            return math.inf
        sums = objective.reduce_residuals(sum_inliers, operator.add, coefficients, loss.parameter)
        return sums[0] / weight
    values, weights = objective.reduce_residuals(
        compute_residual_histogram, merge_histograms, coefficients
    )
    quartiles = np.quantile(values, [0.25, 0.75], method="inverted_cdf", weights=weights)
    squares = (values - np.average(values, weights=weights)) ** 2
    deviation = np.sqrt(np.average(squares, weights=weights))
    scale, quantile = min(deviation, np.ptp(quartiles) / 1.34) or deviation, loss.parameter
    # Hall and Sheather's bandwidth at the 5% level, for Epanechnikov's kernel.
    z, n = ndtri(quantile), objective.overview.row_count
    width = (1.96**2 * 1.5 * math.exp(-z * z) / (2 * math.pi * (2 * z * z + 1)) / n) ** (1 / 3)
    width = min(width, 0.99 * quantile, 0.99 * (1 - quantile))
    bandwidth = scale * (ndtri(quantile + width) - ndtri(quantile - width))
    sums = objective.reduce_residuals(_sum_kernel, operator.add, coefficients, bandwidth)
    return sums[0] / weight / bandwidth
