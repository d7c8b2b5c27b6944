"""The deviance and the log-likelihood of a generalized linear model."""

import functools
import math
import operator

import numpy as np
lazy from scipy.special import gammaln

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._data.matrix import DenseMatrix
from cgd._losses import Loss, TweedieLoss
from cgd._models.glm import Likelihood
from cgd._models.linear import LeastSquaresModel
from cgd._models.task import Task
from cgd._penalties import PenaltyOptions
from cgd._reductions.derivatives import sum_loss
from cgd._reductions.executor import CombinedReduction, FunctionReduction
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, run_solver
from cgd._solvers.newton.objective import SmoothObjective
from cgd._training import exact
from cgd._training.problem import Problem
from cgd._types import Array

NULL_TOLERANCE = 1e-14


def _drop_columns(backend: Backend, dataset: Dataset) -> Dataset:
    X, schema = DenseMatrix(np.zeros((dataset.row_count, 1))), dataset.schema
    return dataset._replace(X=X, schema=schema._replace(encoding=None), rounding_epsilon=None)


def _sum_saturated(power: float, dispersion: float, backend: Backend, dataset: Dataset) -> float:
    """Return the Poisson or the Gamma log-likelihood of predictions that equal y."""
    if power not in (1, 2) or not dispersion > 0:
        return math.nan
    y, weights = dataset.targets[:, 0].astype(np.float64, copy=False), dataset.sample_weight
    if power == 2:
        shapes = np.ones(1) / dispersion if weights is None else weights[weights > 0] / dispersion
        logarithms = np.log(y if weights is None else y[weights > 0])
        return float(np.sum(shapes * (np.log(shapes) - 1) - gammaln(shapes) - logarithms))
    if y.max() < len(y) and np.array_equal(counts := y.astype(np.intp), y):
        weights = np.bincount(counts, weights)
        y = np.arange(len(weights), dtype=float)
    terms = y * (np.log(y.clip(1e-300)) - 1) - gammaln(y + 1)
    return float(np.sum(terms if weights is None else terms * weights))


def _sum_null_loss(loss: Loss, constant: Array, backend: Backend, dataset: Dataset) -> float:
    coefficients = np.column_stack([0 * constant, constant])
    return sum_loss(loss, coefficients, backend, _drop_columns(backend, dataset))


def _fit_null_constant(objective: SmoothObjective, task: Task) -> Array:
    """The null model has an intercept and the offset."""
    if isinstance(task.loss, TweedieLoss) or objective.executor.dataset.offset is None:
        return task.loss.estimate_constant(objective.overview.target_sums)
    rows, problem = objective.executor.map(_drop_columns), Problem(task, True, PenaltyOptions(0.0))
    solver = exact.create_exact_solver(rows, problem, NULL_TOLERANCE, None)
    run_solver(solver, IterationConfig(100, tol=NULL_TOLERANCE), TrainingHistory(0))
    return solver.get_parameters()[:, -1]


def _estimate_dispersion(objective: SmoothObjective, working: LeastSquaresModel) -> float:
    squares = working.solution.residual_sum_of_squares
    degrees = objective.overview.row_count - working.compute_rank() - objective.fit_intercept
    return float(squares[0]) / degrees if squares and degrees > 0 else math.nan


def compute_likelihood(
    objective: SmoothObjective, task: Task, coefficients: Array, working: LeastSquaresModel | None
) -> Likelihood:
    loss, dispersion = task.loss, 1.0
    functions = [
        functools.partial(sum_loss, loss, coefficients),
        functools.partial(_sum_null_loss, loss, _fit_null_constant(objective, task)),
    ]
    if isinstance(loss, TweedieLoss):
        if loss.parameter == 2 and working:
            dispersion = _estimate_dispersion(objective, working)
        functions.append(functools.partial(_sum_saturated, loss.parameter, dispersion))
    reductions = tuple(FunctionReduction(function, operator.add) for function in functions)
    total, null_total, *saturated = objective.executor.reduce(CombinedReduction(reductions))
    return Likelihood(2 * total, 2 * null_total, sum(saturated) - total / dispersion)
