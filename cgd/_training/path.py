"""A problem's solutions along a sequence of penalties, on all rows or on a fold's."""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.encoding import Encoding
from cgd._losses import ClassificationLoss, HuberLoss, PinballLoss
from cgd._models.linear import PENALIZED_INFERENCE, LeastSquaresModel, LinearModel
from cgd._models.task import Task
from cgd._penalties import Penalty, PenaltyOptions
from cgd._reductions import folds
from cgd._reductions.covariance import Covariance, compute_covariance
from cgd._reductions.derivatives import sum_loss
from cgd._reductions.executor import (
    CombinedReduction,
    Executor,
    FunctionReduction,
    LocalExecutor,
    Reduction,
)
from cgd._reductions.folds import Subset
from cgd._reductions.levels import get_dense_summary
from cgd._solvers.direct import penalized
from cgd._solvers.direct.solver import LeastSquaresSolution
from cgd._solvers.iteration import IterationConfig
from cgd._solvers.newton.working_set import WorkingSetSolver
from cgd._training import exact
from cgd._training.glm import create_glm_model
from cgd._training.penalized_least_squares import Summary, choose_reduction
from cgd._training.problem import (
    Problem,
    check_classes,
    compute_initial_statistics,
    create_objective,
)
from cgd._types import Array

# The smallest penalty of a grid over its largest, for tall and for wide data.
MIN_L1_RATIOS = 1e-3, 1e-2
# A ridge grid ends at these multiples of the least curvature along a column, for tall and for wide
# data, and begins at this multiple of the sum of the curvatures.
MIN_L2_RATIOS, MAX_L2_RATIO = (1e-7, 1e-3), 100
BATCH_ELEMENTS = 1 << 13  # of the solutions that share the overhead of one call
CLUSTER_BATCH_ELEMENTS = 1 << 17  # and of those that share one pass on a cluster


class Solutions(NamedTuple):
    """Of consecutive penalties."""

    coefficients: Array  # (penalty_count, output_count, column_count + 1)
    task: Task
    iteration_count: int
    has_converged: bool

    def take(self, index: int) -> Solutions:
        return self._replace(coefficients=self.coefficients[index, None].copy())


class PathProblem(ABC):
    penalty: Penalty  # with the scales of all rows
    row_count: int
    variances: Array  # of the columns
    test_weights: Array  # of the folds

    def __init__(self, executor: Executor, problem: Problem) -> None:
        self.executor, self.problem, self.schema = executor, problem, executor.dataset.schema

    @abstractmethod
    def find_max_l1(self) -> float: ...

    @abstractmethod
    def iterate_solutions(
        self, fold: int | None, penalties: list[Penalty], backend: Backend
    ) -> Iterator[Solutions]:
        """The penalties descend."""

    @abstractmethod
    def create_test_loss(self, fold: int, backend: Backend) -> Callable[[Solutions], Array]: ...

    def estimate_curvature(self) -> float:
        return 1.0

    def create_grid(self, count: int, l1_ratio: float) -> Array:
        is_wide = self.row_count <= len(self.variances)
        if l1_ratio:
            return (
                (self.find_max_l1() or 1)
                / l1_ratio
                * np.geomspace(1, MIN_L1_RATIOS[is_wide], count)
            )
        squares = np.broadcast_to(self.penalty.squared_scales, len(self.variances))
        is_varying = (self.variances > 0) & (squares > 0)
        ratios = (
            self.variances[is_varying] / squares[is_varying] if is_varying.any() else np.ones(1)
        )
        bounds = MAX_L2_RATIO * ratios.sum(), MIN_L2_RATIOS[is_wide] * ratios.min()
        return self.estimate_curvature() * np.geomspace(*bounds, count)

    def create_model(
        self, solution: Solutions, options: PenaltyOptions, backend_name: str
    ) -> LinearModel:
        (coefficients,), task, iteration_count, has_converged = solution
        if self.problem.monomials is None:
            progress = iteration_count, has_converged
            return create_glm_model(self.schema, coefficients, progress, PENALIZED_INFERENCE, task)
        result = LeastSquaresSolution(coefficients)
        return LeastSquaresModel(
            self.schema, None, options.l2 or 0, backend_name, result, penalty=options
        )


def _fill_absent_levels(coefficients: Array, encoding: Encoding | None, means: Array) -> None:
    """A level without training rows gets the weighted mean of the effects, as in `predict`."""
    for _, start, size, is_complete in encoding.groups if encoding else ():
        start += len(means) - encoding.level_count  # type: ignore[union-attr]
        effects, weights = coefficients[:, start : start + size], means[start : start + size]
        if is_complete and not weights.all():
            effects[:, weights == 0] = np.einsum("kl,l", effects, weights / weights.sum())[:, None]


class SummarizedProblem(PathProblem):
    """Least squares, for which one pass gives the covariances of every fold."""

    def __init__(
        self,
        executor: Executor,
        problem: Problem,
        reduction: Reduction[Summary],
        membership: Array | None,
    ) -> None:
        backend = executor.backend
        options = problem.penalty
        count = 0 if membership is None else membership.shape[1]
        is_partition = membership is not None and count > 1 and folds.is_partition(membership)
        subsets = [Subset(fold, True) for fold in range(count)]
        subsets += [] if is_partition else [*map(Subset, range(count)), Subset()]
        terms = problem.monomials if options.standardize is None else None
        results, nonzero_weights = executor.reduce(folds.SubsetReduction(reduction, subsets, terms))
        super().__init__(executor, problem)
        summaries = [summary for summary in results if summary is not None]
        if len(summaries) < len(subsets):
            raise folds.create_empty_fold_error(subsets[[r is None for r in results].index(True)])
        covariances = [compute_covariance(backend, s, self.schema.encoding) for s in summaries]
        self.tests, self.trainings = covariances[:count], covariances[count:]
        self.summary = summaries[-1]
        if is_partition:
            merge = functools.partial(reduction.merge_partials, backend)
            self.summary, self.trainings = functools.reduce(merge, summaries), self._merge_others()
        total, dense = self.trainings[-1], get_dense_summary(self.summary)
        fractions = nonzero_weights / total.total_weight
        self.penalty = penalized.resolve_penalty(options, total, dense.term_count, fractions)
        self.row_count = dense.row_count
        self.variances = total.compute_variances()[: total.column_count]
        self.test_weights = np.array([covariance.total_weight for covariance in self.tests])

    def _merge_others(self) -> list[Covariance]:
        """Return the union of the other test sets for each fold, and then of all."""
        heads = list(itertools.accumulate(self.tests, Covariance.merge))
        tails = list(itertools.accumulate(self.tests[:0:-1], Covariance.merge))[::-1]
        return [tails[0], *map(Covariance.merge, heads[:-2], tails[1:], strict=True), *heads[-2:]]

    def find_max_l1(self) -> float:
        backend, fit_intercept = self.executor.backend, self.problem.fit_intercept
        solver = penalized.CovarianceSolver(backend, self.trainings[-1], fit_intercept)
        return self.penalty.compute_max_l1(solver.gradient[:, :-1])

    def iterate_solutions(
        self, fold: int | None, penalties: list[Penalty], backend: Backend
    ) -> Iterator[Solutions]:
        covariance, encoding = self.trainings[-1 if fold is None else fold], self.schema.encoding
        solver = penalized.CovarianceSolver(backend, covariance, self.problem.fit_intercept)
        step, means = max(4, BATCH_ELEMENTS // solver.cross.size), covariance.means
        for batch in map(list, itertools.batched(penalties, step, strict=False)):
            solutions = solver.solve(batch)
            for coefficients, penalty in zip(solutions, batch, strict=True) if encoding else ():
                if encoding and self.problem.fit_intercept:
                    penalized.normalize_sparse_effects(coefficients, encoding, penalty)
                _fill_absent_levels(coefficients, encoding, means[: covariance.column_count])
            yield Solutions(solutions, self.problem.task, 0, solver.has_converged)

    def create_test_loss(self, fold: int, backend: Backend) -> Callable[[Solutions], Array]:
        return lambda solutions: self.tests[fold].compute_losses(backend, solutions.coefficients)

    def create_model(
        self, solution: Solutions, options: PenaltyOptions, backend_name: str
    ) -> LinearModel:
        result = penalized.wrap_solution(
            solution.coefficients[0], get_dense_summary(self.summary).basis
        )
        model = super().create_model(solution, options, backend_name)
        return model.with_attributes(summary=self.summary, computed_solution=result)


class IterativeProblem(PathProblem):
    """Any loss, by Newton's method."""

    def __init__(
        self, executor: Executor, problem: Problem, config: IterationConfig, fold_count: int
    ) -> None:
        self.config = config
        statistics = compute_initial_statistics(executor, problem, needs_all_moments=True)
        objective, moments = create_objective(executor, problem, statistics), statistics.moments
        assert moments is not None
        super().__init__(executor, problem)
        self.solver, self.penalty = WorkingSetSolver(objective, config, moments), objective.penalty
        self.row_count, self.variances = objective.overview.row_count, moments.variance
        subsets = [Subset(fold, is_test) for is_test in (True, False) for fold in range(fold_count)]
        weights = executor.reduce(folds.SubsetWeights(subsets)) if subsets else np.zeros(0)
        if not weights.all():
            raise folds.create_empty_fold_error(subsets[weights.argmin()])
        self.test_weights = weights[:fold_count]

    def find_max_l1(self) -> float:
        return self.solver.find_max_l1()

    def estimate_curvature(self) -> float:
        objective, loss = self.solver.objective, self.problem.task.loss
        if isinstance(loss, HuberLoss | PinballLoss):
            residuals = objective.sample_residuals(0 * objective.create_constant())
            return 1 / (float(np.abs(residuals - np.median(residuals)).mean()) or 1)
        sums = objective.overview.target_sums
        if isinstance(loss, ClassificationLoss):
            return float(np.mean(sums[0] / sums[1] * (1 - sums[0] / sums[1])))
        raw = objective.loss.estimate_constant(sums)
        scale = loss.compute_scores(raw, raw)[1] * sums[1] / objective.total_weight
        return float(scale.mean())

    def _select_rows(self, subset: Subset, backend: Backend) -> Executor:
        executor = self.executor
        return (LocalExecutor(backend, executor.dataset) if executor.is_local else executor).map(
            subset
        )

    def _create_solver(self, fold: int, backend: Backend) -> WorkingSetSolver:
        executor, task = self._select_rows(Subset(fold), backend), self.problem.task
        problem = self.problem._replace(penalty=PenaltyOptions(0.0))
        try:
            statistics = compute_initial_statistics(executor, problem, needs_all_moments=True)
            objective = create_objective(executor, problem, statistics)
            check_classes(objective, task)
        except ValueError as error:
            raise ValueError(f"In the training rows of fold {fold}: {error}") from None
        objective.penalty = self.penalty
        return WorkingSetSolver(objective, self.config, statistics.moments)

    def iterate_solutions(
        self, fold: int | None, penalties: list[Penalty], backend: Backend
    ) -> Iterator[Solutions]:
        solver, means = self.solver, None
        if fold is None:
            solver.objective.executor = self._select_rows(Subset(), backend)
        else:
            solver = self._create_solver(fold, backend)
            means = solver.candidates.means
        if penalties[0].l1:
            solver.screen_columns(penalties[-1].l1)
        # On a cluster, one pass measures the test losses of a batch. They must share their loss.
        is_batched = not (self.executor.is_local or fold is None)
        is_batched &= not isinstance(self.problem.task.loss, HuberLoss)
        step = 1 + is_batched * CLUSTER_BATCH_ELEMENTS // solver.objective.create_constant().size
        for batch in itertools.batched(penalties, step, strict=False):
            solutions, has_converged = [], True
            for penalty in batch:
                coefficients = exact.get_canonical_coefficients(solver.solve(penalty), solver.inner)
                if means is not None:
                    _fill_absent_levels(coefficients, self.schema.encoding, means)
                solutions.append(coefficients)
                has_converged &= solver.has_converged
            task = exact.get_fitted_task(solver.inner, self.problem.task)
            yield Solutions(np.array(solutions), task, solver.iteration_count, has_converged)

    def create_test_loss(self, fold: int, backend: Backend) -> Callable[[Solutions], Array]:
        rows = self._select_rows(Subset(fold, True), backend)

        def compute_losses(solutions: Solutions) -> Array:
            (loss, _, _, scale), fits = solutions.task, solutions.coefficients
            functions = (functools.partial(sum_loss, loss, coefficients) for coefficients in fits)
            reductions = tuple(FunctionReduction(function, operator.add) for function in functions)
            losses = np.array(rows.reduce(CombinedReduction(reductions))) / self.test_weights[fold]
            return losses if scale is None else scale + 2 * losses / scale

        return compute_losses


def create_path_problem(
    executor: Executor, problem: Problem, config: IterationConfig, membership: Array | None = None
) -> PathProblem:
    """`membership` is the data's `fold_membership`. The problem's own `l1` and `l2` are ignored."""
    problem = problem._replace(penalty=problem.penalty._replace(l2=0.0, l1=0.0, is_path=True))
    if reduction := choose_reduction(executor.dataset, problem):
        return SummarizedProblem(executor, problem, reduction, membership)
    config = replace(config, verbose=False)
    return IterativeProblem(
        executor, problem, config, 0 if membership is None else membership.shape[1]
    )
