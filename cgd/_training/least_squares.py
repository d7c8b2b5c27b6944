"""Exact least squares, on all rows or on one more chunk."""

import functools
import operator

lazy from sklearn.exceptions import ConvergenceWarning

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._data.schema import FeatureSchema
from cgd._exceptions import emit_warning
from cgd._losses import SQUARED_ERROR
from cgd._models.linear import MAX_SPARSE_GRAM_COLUMNS, LeastSquaresModel
from cgd._models.robust import estimate_robust_covariance
from cgd._penalties import Penalty, PenaltyOptions
from cgd._reductions.executor import Executor, FunctionReduction
from cgd._reductions.levels import LevelReduction, LevelSummary
from cgd._reductions.moments import Moments, MomentsReduction
from cgd._reductions.prediction import sum_squared_residuals
from cgd._reductions.qr.packed_gram import PackedGram, compute_packed_gram
from cgd._reductions.qr.reduction import MAX_REFINED_CONDITION, QRReduction
from cgd._reductions.qr.summary import QRSummary
from cgd._solvers.conjugate_gradient import ConjugateGradientSolver
from cgd._solvers.coordinate_descent import check_coordinate_count
from cgd._solvers.direct.levels import solve_with_levels
from cgd._solvers.direct.solver import (
    MIN_RELATIVE_SQUARES,
    LeastSquaresSolution,
    solve_least_squares,
)
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, SolverStatus, run_solver
from cgd._solvers.objective import LinearObjective

SMALL_DESIGN_ELEMENTS = 1 << 22  # up to which wide sparse data is still factorized
MAX_STREAMED_TERMS = 10_000
MAX_ITERATIVE_PASSES = 20_000
ITERATIVE_TOLERANCE = 1e-18
MIN_ITERATIVE_PASSES = 40
# Times, in units of one stored element of a pass.
PASS_OVERHEAD_TIME = 150_000
MATRIX_ELEMENT_TIME = 40
MULTIPLY_ADD_TIME = 0.03


def create_objective(
    executor: Executor, fit_intercept: bool, l2: float, moments: Moments | None = None
) -> LinearObjective:
    moments = moments or executor.reduce(MomentsReduction())
    return LinearObjective(executor, moments, SQUARED_ERROR, Penalty(l2), fit_intercept)


def fit_model(
    executor: Executor, reduction: QRReduction, covariance: str, backend_name: str
) -> LeastSquaresModel:
    cached: dict[str, object] = {}
    summary: QRSummary | LevelSummary | PackedGram | None
    if executor.dataset.X.level_count and (encoding := executor.dataset.schema.encoding):
        summary = executor.reduce(LevelReduction(reduction))
        cached["level_fit"] = fit = solve_with_levels(
            executor.backend, summary, encoding, reduction.l2
        )
        solution = _recompute_small_residuals(executor, summary.dense, fit.solution)
    else:
        summary, solution = fit_least_squares(executor, reduction)
    model = LeastSquaresModel(
        executor.dataset.schema, summary, reduction.l2, backend_name, solution
    )
    model.__dict__.update(cached)
    if covariance == "classical" or reduction.l2 or summary is None:
        return model
    inference = model.get_inference()
    inference.robust = estimate_robust_covariance(executor, inference, solution, covariance)
    return model.with_attributes(covariance=covariance, robust=inference.robust)


def _recompute_small_residuals(
    executor: Executor, summary: QRSummary, solution: LeastSquaresSolution
) -> LeastSquaresSolution:
    """The residual after levels is a difference, which a nearly exact fit cancels."""
    squares = solution.residual_sum_of_squares
    totals = summary.compute_column_norms()[summary.term_count :] ** 2
    if squares is None or (squares > MIN_RELATIVE_SQUARES * totals).all():
        return solution
    coefficients = solution.get_evaluated_coefficients()
    compute = functools.partial(sum_squared_residuals, coefficients, solution.basis)
    return solution._replace(
        residual_sum_of_squares=executor.reduce(FunctionReduction(compute, operator.add))
    )


def fit_least_squares(
    executor: Executor, reduction: QRReduction, needs_summary: bool = True
) -> tuple[QRSummary | PackedGram | None, LeastSquaresSolution]:
    X, l2 = executor.dataset.X, reduction.l2
    if X.is_sparse and reduction.monomials.degree == 1:
        is_small = 0 < X.row_count * X.column_count <= SMALL_DESIGN_ELEMENTS
        if X.column_count > MAX_SPARSE_GRAM_COLUMNS and not is_small:
            return None, _solve_iteratively(create_objective(executor, reduction.fit_intercept, l2))
        if executor.is_local and (solution := _try_iterating(executor, reduction)):
            gram = (
                compute_packed_gram(executor.backend, executor.dataset, reduction)
                if needs_summary
                else None
            )
            return gram, solution
    summary = executor.reduce(reduction)
    return summary, solve_least_squares(executor.backend, summary, l2, executor, needs_summary)


def _count_affordable_passes(dataset: Dataset) -> int:
    """Return the number of passes that take half as long as a factorization."""
    X, order = dataset.X, min(dataset.row_count, dataset.column_count)
    factorization_time = order * X.column_count * (MATRIX_ELEMENT_TIME + order * MULTIPLY_ADD_TIME)
    pass_work = (X.stored_count + 4 * (X.row_count + X.column_count)) * dataset.output_count
    return int(factorization_time / 2 / (PASS_OVERHEAD_TIME + pass_work))


def _try_iterating(executor: Executor, reduction: QRReduction) -> LeastSquaresSolution | None:
    """Return None if a factorization is faster, or if a Gram matrix would be inaccurate."""
    dataset, l2 = executor.dataset, reduction.l2
    pass_count = _count_affordable_passes(dataset)
    if pass_count < MIN_ITERATIVE_PASSES or not (
        l2 or dataset.row_count > 2 * dataset.column_count
    ):
        return None
    objective = create_objective(executor, reduction.fit_intercept, l2)
    solver = ConjugateGradientSolver(objective)
    config = IterationConfig(pass_count, tol=ITERATIVE_TOLERANCE)
    if l2 * MAX_REFINED_CONDITION <= dataset.column_count * objective.variance.max():
        # Only convergence under a diagonal preconditioner shows a small condition number.
        config.callback = lambda: not solver.preconditioner.is_diagonal
    status = run_solver(solver, config, TrainingHistory(0))
    if status is not SolverStatus.CONVERGED or (config.callback and config.callback()):
        return None
    coefficients = solver.get_parameters()
    squares = (
        None if l2 else 2 * executor.backend.compute_loss(dataset, SQUARED_ERROR, coefficients)
    )
    return LeastSquaresSolution(coefficients, residual_sum_of_squares=squares)


def _solve_iteratively(objective: LinearObjective) -> LeastSquaresSolution:
    solver = ConjugateGradientSolver(objective)
    config = IterationConfig(MAX_ITERATIVE_PASSES, tol=ITERATIVE_TOLERANCE)
    if run_solver(solver, config, TrainingHistory(0)) is not SolverStatus.CONVERGED:
        emit_warning(
            "This sparse X is too wide for the closed form, and conjugate gradients had not "
            f"converged after {MAX_ITERATIVE_PASSES:,} passes. A larger l2 converges sooner.",
            ConvergenceWarning,
        )
    return LeastSquaresSolution(solver.get_parameters())


def extend_least_squares(
    previous: LeastSquaresModel | None,
    schema: FeatureSchema,
    backend: Backend,
    backend_name: str,
    chunk: Dataset,
    reduction: QRReduction,
    covariance: str = "classical",
    penalty: PenaltyOptions | None = None,
) -> LeastSquaresModel:
    """`reduction.is_single_pass` must be set."""
    terms = reduction.monomials
    if terms.count > MAX_STREAMED_TERMS or (previous and previous.summary is None):
        raise ValueError(
            f"partial_fit keeps a square matrix of the {terms.count:,} terms. The limit is "
            f"{MAX_STREAMED_TERMS:,}, or {MAX_SPARSE_GRAM_COLUMNS:,} after a fit on sparse data, "
            "or 1,024 after one under l1, positive or standardize. Use GDRegressor, whose "
            "partial_fit has no such limit."
        )
    if penalty:
        check_coordinate_count(terms.count + schema.level_count)
    summary: QRSummary | LevelSummary
    if chunk.X.level_count:
        summary = LevelReduction(reduction).compute_partial(backend, chunk)
        if previous and isinstance(
            previous_summary := previous.reindex_levels(schema).summary, LevelSummary
        ):
            _check_same_terms(previous_summary.dense, previous_summary.fit_intercept, reduction)
            if previous_summary.dense.is_centered != summary.dense.is_centered:
                raise ValueError(
                    "With fit_intercept=False and levels, l2 cannot change to or from 0 between "
                    "calls of partial_fit."
                )
            summary = LevelReduction(reduction).merge_partials(backend, previous_summary, summary)
    elif previous is None:
        summary = reduction.compute_partial(backend, chunk)
    else:
        summary = previous.get_summary()
        _check_same_terms(summary, summary.is_centered, reduction)
        summary = reduction.extend_summary(backend, summary, chunk)
    return LeastSquaresModel(
        schema,
        summary,
        reduction.l2,
        backend_name,
        None,
        covariance,
        None,
        penalty,
        bool(previous and previous.has_forgetting),
    )


def _check_same_terms(summary: QRSummary, fit_intercept: bool, reduction: QRReduction) -> None:
    fitted, terms = summary.basis.monomials, reduction.monomials
    if (fitted.degree, fitted.count, fit_intercept) != (
        terms.degree,
        terms.count,
        reduction.fit_intercept,
    ):
        raise ValueError(
            "degree, interaction_only and fit_intercept cannot change between calls of "
            "partial_fit. Call fit to start again."
        )
