"""The exact fit of a linear model under any loss."""

import functools

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from cgd._backends.protocol import Backend
from cgd._data.basis import create_monomials
from cgd._data.coefficients import order_for_users
from cgd._data.dataset import Dataset
from cgd._data.schema import MAX_LISTED_LABELS
from cgd._exceptions import SeparationWarning, emit_warning, format_list
from cgd._losses import MULTINOMIAL_LOG_LOSS
from cgd._models.task import Task
from cgd._reductions.executor import Executor
from cgd._reductions.prediction import predict_linear
from cgd._reductions.qr.reduction import QRReduction
from cgd._solvers.direct.penalized import normalize_sparse_effects
from cgd._solvers.iteration import IterationConfig
from cgd._solvers.newton.objective import SmoothObjective
from cgd._solvers.newton.robust import HuberSolver, create_solver, remove_smoothing
from cgd._solvers.newton.solver import NewtonSolver
from cgd._solvers.newton.working_set import MAX_NARROW_COLUMNS, WorkingSetSolver
from cgd._training.least_squares import fit_least_squares, fit_model
from cgd._training.problem import (
    Problem,
    compute_initial_statistics,
    create_objective,
    measure_columns,
)
from cgd._types import Array

MIN_SEPARATING_EFFECT = 1e-3  # of the largest, for a column to be named


def create_exact_solver(
    executor: Executor, problem: Problem, tol: float, start: Array | None
) -> NewtonSolver:
    with np.errstate(all="ignore"):
        return create_solver(create_objective(executor, problem), tol, start)


@np.errstate(all="ignore")
def solve_problem(
    executor: Executor, problem: Problem, config: IterationConfig, start: Array | None
) -> WorkingSetSolver:
    is_wide = executor.dataset.column_count > MAX_NARROW_COLUMNS
    is_sparse = problem.penalty.l1 or problem.penalty.is_positive
    statistics = compute_initial_statistics(
        executor, problem, needs_moments := bool(is_wide and is_sparse)
    )
    objective = create_objective(executor, problem, statistics)
    solver = WorkingSetSolver(
        objective, config, statistics.moments if needs_moments else None, start
    )
    solver.solve(objective.penalty)
    if not solver.has_converged:
        is_stalled = solver.inner.is_finished and not solver.inner.has_converged
        advice = "it makes no progress. Raise tol or l2" if is_stalled else "raise max_iter"
        message = f"The fit did not converge in {solver.iteration_count} iterations: {advice}."
        emit_warning(message, ConvergenceWarning)
    if solver.columns is None:
        warn_of_separation(solver.inner)
    return solver


def get_fitted_task(solver: NewtonSolver, task: Task) -> Task:
    scale = solver.scale if isinstance(solver, HuberSolver) else None
    return task._replace(loss=remove_smoothing(solver.objective.loss), scale=scale)


def _predict_targets(coefficients: Array, backend: Backend, dataset: Dataset) -> Dataset:
    return dataset._replace(y=predict_linear(backend, dataset, coefficients), offset=None)


def get_canonical_coefficients(coefficients: Array, solver: NewtonSolver) -> Array:
    """Of all coefficients with these predictions, return the closed form's choice."""
    objective, coefficients = solver.all_rows, coefficients.copy()
    executor, is_penalized = objective.executor, bool(objective.penalty.l2)
    encoding = executor.dataset.schema.encoding
    if solver.steps.is_proximal:
        coefficients[:, -1] -= coefficients[:, -1].mean() * (len(coefficients) > 1)
        if encoding and objective.fit_intercept:
            normalize_sparse_effects(coefficients, encoding, objective.penalty)
        return coefficients
    if objective.loss is MULTINOMIAL_LOG_LOSS:
        coefficients -= coefficients.mean(axis=0)
    if encoding and encoding.level_count:
        encoding.normalize_effects(coefficients, objective.fit_intercept, is_penalized)
    elif solver.steps.is_singular and solver.is_finished and not is_penalized:
        return _regress_predictions(objective, coefficients)
    return coefficients


def _regress_predictions(objective: SmoothObjective, coefficients: Array) -> Array:
    """Return the closed form's coefficients for these predictions, which have no null component."""
    rows = objective.executor.map(functools.partial(_predict_targets, coefficients))
    reduction = QRReduction(
        create_monomials(rows.dataset.numeric_count), objective.fit_intercept, 0
    )
    if rows.dataset.X.level_count:
        return fit_model(rows, reduction, "classical", "auto").get_fitted_coefficients()
    return fit_least_squares(rows, reduction, needs_summary=False)[1].coefficients


def warn_of_separation(solver: NewtonSolver) -> None:
    if (direction := solver.get_separating_direction()) is None:
        return
    objective, dataset = solver.all_rows, solver.all_rows.executor.dataset
    moments, encoding = measure_columns(objective.executor), dataset.schema.encoding
    scales = np.sqrt(moments.compute_mean_squares(objective.fit_intercept))
    scales[dataset.numeric_count :], direction = 1, objective.convert_to_raw(direction.copy())
    # Dependent levels drift along the direction too.
    if dataset.X.level_count and not solver.steps.is_proximal:
        direction = _regress_predictions(objective, direction)
    for group in encoding.groups if encoding else ():
        effects = direction[:, dataset.numeric_count + group.start :][:, : group.size]
        effects -= np.median(effects, axis=1, keepdims=True) * group.is_complete
    sizes = order_for_users(np.abs(direction).max(axis=0) * np.append(scales, 0), encoding)[:-1]
    order = np.argsort(-sizes)[: np.count_nonzero(sizes > MIN_SEPARATING_EFFECT * sizes.max())]
    names = dataset.schema.format_term_names()
    listed = format_list(order.tolist(), lambda j: repr(names[j]), 2 * MAX_LISTED_LABELS)
    emit_warning(
        f"Separation: some rows are predicted perfectly by {listed}, so those coefficients have no "
        "finite optimum. They are large, and the predictions are at their limit. Set l2 above 0 "
        "for a finite optimum.",
        SeparationWarning,
    )
