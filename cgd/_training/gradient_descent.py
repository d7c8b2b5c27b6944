"""The choice among conjugate gradients, Newton's method, an exact stream and stochastic steps."""

import functools
import math

import numpy as np

from cgd._data.basis import create_monomials
from cgd._data.dataset import Dataset
from cgd._losses import SQUARED_ERROR, HuberLoss, PinballLoss
from cgd._models.linear import GradientDescentModel, LeastSquaresModel
from cgd._models.task import Task
from cgd._reductions.covariance import compute_covariance
from cgd._reductions.derivatives import compute_mean_loss
from cgd._reductions.executor import Executor, LocalExecutor
from cgd._reductions.levels import LevelSummary
from cgd._reductions.qr.reduction import QRReduction
from cgd._reductions.qr.summary import QRSummary
from cgd._solvers.conjugate_gradient import ConjugateGradientSolver, Optimum
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, SolverStatus, run_solver
from cgd._solvers.newton.solver import ROUNDING_ERROR, NewtonSolver
from cgd._solvers.reservoir import EMPTY_RESERVOIR, Reservoir
from cgd._training import exact
from cgd._training.column_subset import prepare_subset_sgd
from cgd._training.least_squares import create_objective, extend_least_squares
from cgd._training.problem import Problem
from cgd._training.problem import create_objective as create_smooth_objective
from cgd._training.sgd import LinearContext, LinearOptions, SGDRun, prepare_sgd, set_references

MAX_OPTIMUM_PASSES = 2000
SCALE_TOLERANCE = 0.01  # of an exact fit that only estimates the residuals' scale
FIXED_DAMPING = 1e-3
OSCILLATION_TIME = 10  # times 1 / (1 - momentum): the steps for which the loss may rise
MIN_RELATIVE_PIVOT = 1e-4  # of a column's norm, for a summary to be accurate without refinement
MAX_EXACT_COLUMNS = 64  # up to which a summary costs about as much as stochastic steps
MAX_ORDERED_EXACT_COLUMNS = 1024  # up to which it is worth its cost on an ordered stream
SOLVE_GROWTH = (
    1.25  # of the row count, between the solutions that an exact stream's loss curve uses
)


def uses_defaults(context: LinearContext, linear: LinearOptions) -> bool:
    """Return whether the rate, schedule, momentum and averaging are all automatic."""
    options = context.options
    is_automatic = options.learning_rate is options.momentum is linear.average is None
    return is_automatic and options.schedule == "auto"


def fit_by_conjugate_gradients(
    context: LinearContext, linear: LinearOptions, executor: Executor, validation: Dataset | None
) -> str | None:
    """Return advice if the solver did not converge."""
    objective = create_objective(executor, linear.fit_intercept, linear.l2)
    moments, history, previous = objective.moments, context.history, context.previous_model
    history.add_rows(moments.row_count, moments.total_weight)
    solver = ConjugateGradientSolver(
        objective, previous.get_fitted_coefficients() if previous else None
    )
    config = context.create_iteration_config()
    if validation:
        config.compute_validation_loss = functools.partial(
            compute_mean_loss, context.backend, validation, objective.loss
        )

    def create_model() -> GradientDescentModel:
        # Dask's integer ranges are known only after a pass.
        schema = context.schema if previous else executor.dataset.schema
        return GradientDescentModel(
            schema, set_references(solver.get_parameters(), schema, linear), history.copy(), moments
        )

    status = context.run_training(solver, config, create_model)
    return (
        "raise max_iter, or add an l2 penalty." if status is SolverStatus.MAX_ITERATIONS else None
    )


def can_summarize(context: LinearContext, executor: Executor) -> bool:
    """On a cluster, one pass for a narrow table's summary costs less than those of descent."""
    X, is_run_to_tol = executor.dataset.X, context.options.tol is not None
    is_narrow = X.column_count <= MAX_ORDERED_EXACT_COLUMNS and not X.level_count
    return is_narrow and is_run_to_tol and not (executor.is_local or context.previous_model)


def fit_by_summary(
    context: LinearContext, linear: LinearOptions, executor: Executor, backend_name: str
) -> str | None:
    """Descent takes over if the summary cannot resolve a direction that lowers the loss."""
    d, history = executor.dataset.column_count, context.history
    summary = executor.reduce(
        QRReduction(create_monomials(d), linear.fit_intercept, linear.l2, True)
    )
    model = LeastSquaresModel(executor.dataset.schema, summary, linear.l2, backend_name)
    coefficients, factor = model.get_fitted_coefficients(), summary.factor
    covariance = compute_covariance(context.backend, summary, None)
    loss = float(covariance.compute_losses(context.backend, coefficients[None])[0])
    if len(factor) <= d:
        return fit_by_conjugate_gradients(context, linear, executor, None)
    pivots = np.hypot(factor.diagonal()[:d], math.sqrt(linear.l2 * summary.total_weight))
    norms, squares = summary.compute_column_norms()[:d], np.sum(factor[d, d:] ** 2)
    is_resolved = (pivots >= MIN_RELATIVE_PIVOT * norms).all()
    if not (
        is_resolved or 2 * loss * summary.total_weight <= (1 + (context.options.tol or 0)) * squares
    ):
        return fit_by_conjugate_gradients(context, linear, executor, None)
    history.add_rows(summary.row_count, summary.total_weight)
    history.record_loss(loss)
    history.has_converged = True
    context.commit_model(GradientDescentModel(model.schema, coefficients, history, exact=model))
    if context.callback:
        context.callback()
    return None


def fit_by_newton(
    context: LinearContext, linear: LinearOptions, executor: Executor, validation: Dataset | None
) -> str | None:
    """Return advice if the solver did not converge."""
    history, previous = context.history, context.previous_model
    config = context.create_iteration_config()
    start = previous.get_fitted_coefficients() if previous else None
    solver = exact.create_exact_solver(executor, Problem(*linear[:3]), config.tol or 0, start)
    history.add_rows(solver.all_rows.overview.row_count, solver.all_rows.total_weight)
    if validation:  # Huber's threshold stays at its first value, so that the losses are comparable
        loss = exact.get_fitted_task(solver, linear.task).loss
        config.compute_validation_loss = functools.partial(
            compute_mean_loss, context.backend, validation, loss
        )

    def create_model() -> GradientDescentModel:
        schema = context.schema if previous else executor.dataset.schema
        task = exact.get_fitted_task(solver, linear.task)
        return GradientDescentModel(
            schema,
            exact.get_canonical_coefficients(solver.get_parameters(), solver),
            history.copy(),
            task=task,
        )

    status = context.run_training(solver, config, create_model)
    exact.warn_of_separation(solver)
    if status in (SolverStatus.MAX_ITERATIONS, SolverStatus.STALLED):
        return "raise max_iter or tol, or add an l2 penalty."
    return None


def fit_by_sgd(
    context: LinearContext, linear: LinearOptions, validation: Dataset | None
) -> str | None:
    """Return advice if the solver did not converge."""
    tol, newton, loss = context.options.tol, None, linear.task.loss
    needs_scale = isinstance(loss, HuberLoss | PinballLoss) and not context.options.learning_rate
    if not linear.is_plain_least_squares and (tol is not None or needs_scale):
        newton = _solve_exactly(context, linear, (tol or SCALE_TOLERANCE) / 10)
    if newton and needs_scale:
        residuals = newton.all_rows.sample_residuals(newton.point.coefficients)
        scale = exact.get_fitted_task(newton, linear.task).scale or np.median(np.abs(residuals))
        linear = linear._replace(task=linear.task._replace(scale=float(scale)))
    context.dataset = context.dataset.to_rows()
    context.record_rows()
    run = prepare_sgd(context, linear, EMPTY_RESERVOIR)
    solver, momentum = run.solver, run.solver.config.momentum
    step_count = context.dataset.row_count / solver.config.batch_size
    oscillation_steps = OSCILLATION_TIME * bool(momentum and tol is not None) / (1 - momentum)
    config = context.create_iteration_config(oscillation_steps / step_count)
    if validation:
        config.compute_validation_loss = functools.partial(solver.compute_loss, validation)
    if newton and tol is not None:
        coefficients = newton.get_parameters()
        minimum = compute_mean_loss(context.backend, context.dataset, run.task.loss, coefficients)
        minimum += solver.penalty.compute_total(coefficients)
        solver.optimum = Optimum(
            minimum, ROUNDING_ERROR * newton.constant_value, newton.has_converged
        )
    elif tol is not None:
        solver.optimum = _find_optimum(run, linear, tol / 10)
    status = context.run_training(solver, config, run.create_model)
    if status not in (SolverStatus.STALLED, SolverStatus.MAX_ITERATIONS):
        return None
    change = "Try another rate or schedule" if status is SolverStatus.STALLED else "Raise max_iter"
    return (
        f"the objective is {100 * solver.relative_suboptimality:.3g}% above its minimum. {change}, "
        "or leave learning_rate, batch_size, schedule, momentum and average at 'auto'."
    )


def _solve_exactly(context: LinearContext, linear: LinearOptions, tol: float) -> NewtonSolver:
    executor, problem = LocalExecutor(context.backend, context.dataset), Problem(*linear[:3])
    if isinstance(loss := linear.task.loss, HuberLoss) and context.options.learning_rate:
        problem = problem._replace(task=Task(HuberLoss(loss.parameter, FIXED_DAMPING)))
        solver = NewtonSolver(create_smooth_objective(executor, problem), tol)
    else:
        solver = exact.create_exact_solver(executor, problem, tol, None)
    run_solver(solver, IterationConfig(MAX_OPTIMUM_PASSES, tol=tol), TrainingHistory(0))
    return solver


def _find_optimum(run: SGDRun, linear: LinearOptions, tol: float) -> Optimum:
    """Stochastic steps cannot tell their suboptimality from their noise, so solve exactly first."""
    executor = LocalExecutor(run.solver.backend, run.solver.dataset)
    objective = create_objective(executor, linear.fit_intercept, linear.l2, run.moments)
    solver = ConjugateGradientSolver(objective)
    run_solver(solver, IterationConfig(MAX_OPTIMUM_PASSES, tol=tol), TrainingHistory(0))
    return solver.get_optimum()


def fit_chunk(context: LinearContext, linear: LinearOptions, backend_name: str) -> None:
    """Extend an exact summary where that is affordable, and otherwise run one epoch of SGD."""
    previous, reservoir, d = context.previous_model, EMPTY_RESERVOIR, context.dataset.numeric_count
    may_be_exact = context.options.batch_size is None and uses_defaults(context, linear)
    may_be_exact &= linear.is_plain_least_squares
    if previous is None:
        is_exact = may_be_exact and d <= MAX_EXACT_COLUMNS
    else:
        summary = previous.exact.summary if previous.exact and may_be_exact else None
        is_exact = (
            isinstance(summary, QRSummary | LevelSummary)
            and summary.fit_intercept == linear.fit_intercept
        )
    if not is_exact:
        may_be_exact &= not context.dataset.X.level_count  # a reservoir keeps no codes
        context.dataset = context.dataset.to_rows()
    if context.options.learning_rate is None and not is_exact:
        reservoir = context.extend_reservoir()
    context.record_rows()
    if reservoir.is_ordered and reservoir.seen_row_count >= context.history.row_count:
        is_exact = may_be_exact and d <= MAX_ORDERED_EXACT_COLUMNS
    if is_exact:
        return _extend_summary(context, linear, reservoir, backend_name)
    run = prepare_subset_sgd(context, linear, reservoir) or prepare_sgd(context, linear, reservoir)
    context.run_training(run.solver, context.create_iteration_config(), run.create_model)


def _extend_summary(
    context: LinearContext, linear: LinearOptions, reservoir: Reservoir, backend_name: str
) -> None:
    """Add the chunk to the summary, or start one from an ordered stream's `reservoir`."""
    backend, chunk, previous = context.backend, context.dataset, context.previous_model
    schema, history = context.schema, context.history
    monomials = create_monomials(chunk.numeric_count)
    reduction = QRReduction(monomials, linear.fit_intercept, linear.l2, is_single_pass=True)
    model = previous.exact if previous and not reservoir.is_ordered else None
    for block in reservoir.get_weighted_blocks() or [chunk]:
        model = extend_least_squares(model, schema, backend, backend_name, block, reduction)
    assert model is not None
    row_count, previous_count = history.row_count, max(1, history.row_count - chunk.row_count)
    is_due = int(math.log(row_count, SOLVE_GROWTH)) > int(math.log(previous_count, SOLVE_GROWTH))
    coefficients = (
        previous.coefficients if previous and not is_due else model.get_fitted_coefficients()
    )
    start = previous.coefficients.astype(float, copy=False) if previous else coefficients
    history.record_loss(compute_mean_loss(backend, chunk, SQUARED_ERROR, start))
    context.commit_model(GradientDescentModel(schema, coefficients, history, exact=model))
    if context.callback:
        context.callback()
