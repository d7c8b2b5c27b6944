"""A linear model's problem, and the first pass, which turns it into an objective."""

import contextlib
import functools
import operator
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Monomials
from cgd._data.dataset import Dataset
from cgd._losses import HuberLoss, PinballLoss, TweedieLoss
from cgd._models.task import Task
from cgd._penalties import PenaltyOptions
from cgd._reductions.executor import (
    CombinedReduction,
    Executor,
    FunctionReduction,
    LocalExecutor,
    MappedReduction,
)
from cgd._reductions.moments import Moments, MomentsReduction
from cgd._reductions.overview import Overview, OverviewReduction
from cgd._solvers.history import TrainingHistory
from cgd._solvers.iteration import IterationConfig, run_solver
from cgd._solvers.newton.objective import SmoothObjective
from cgd._solvers.newton.solver import NewtonSolver
from cgd._types import Array
from cgd._validation import raise_invalid_parameter

MIN_ROWS_PER_COEFFICIENT = 50  # for a partition's own fit
PARTITION_CONFIG = IterationConfig(15, tol=1e-5)


class Problem(NamedTuple):
    task: Task
    fit_intercept: bool
    penalty: PenaltyOptions
    monomials: Monomials | None = None  # only for the closed form


def _drop_targets(backend: Backend, dataset: Dataset) -> Dataset:
    return dataset.with_targets(None)


def _drop_levels(backend: Backend, dataset: Dataset) -> Dataset:
    return dataset.split_levels()[0].with_targets(None)


def measure_columns(executor: Executor) -> Moments:
    return executor.map(_drop_targets).reduce(MomentsReduction())


class InitialStatistics(NamedTuple):
    """The results of the first pass."""

    overview: Overview
    moments: Moments | None  # of the numeric columns, or of all
    fits: PartitionFits | None


class PartitionFits(NamedTuple):
    """Sums over the partitions whose own fit converged, each times its total weight."""

    total_weight: float
    coefficients: Array | float
    constant_value: float

    def merge(self, other: PartitionFits) -> PartitionFits:
        return PartitionFits(*map(operator.add, self, other, strict=True))


def check_classes(objective: SmoothObjective, task: Task) -> None:
    if task.classes is not None:
        sums, totals = objective.overview.target_sums
        weights = sums if len(sums) > 1 else np.append(totals - sums, sums)
        if weights.min() <= 1e-12 * totals[0]:
            raise ValueError(f"y has no row of class {task.classes.tolist()[weights.argmin()]!r}.")


def _fit_partition(problem: Problem, backend: Backend, dataset: Dataset) -> PartitionFits:
    weight, coefficient_count = dataset.total_weight, dataset.column_count * dataset.output_count
    if dataset.count_weighted_rows() >= MIN_ROWS_PER_COEFFICIENT * coefficient_count:
        with contextlib.suppress(ValueError):  # the other reductions report invalid data
            objective = create_objective(LocalExecutor(backend, dataset), problem)
            check_classes(objective, problem.task)
            solver = NewtonSolver(objective, PARTITION_CONFIG.tol or 0)
            run_solver(solver, PARTITION_CONFIG, TrainingHistory(0))
            if solver.has_converged and solver.separation is None:
                return PartitionFits(
                    weight, weight * solver.get_parameters(), weight * solver.constant_value
                )
    return PartitionFits(0, 0, 0)


def compute_initial_statistics(
    executor: Executor, problem: Problem, needs_all_moments: bool = False
) -> InitialStatistics:
    """On a cluster, a pass costs more than each partition's own fit, whose mean is a good start."""
    loss, dataset, moments, fits = problem.task.loss, executor.dataset, None, None
    if isinstance(loss, HuberLoss) and loss.parameter < 1:
        raise_invalid_parameter("epsilon", "1 or more", loss.parameter)
    if needs_all_moments or problem.penalty.needs_scales or not executor.is_local:
        drops_levels = dataset.X.level_count and not needs_all_moments
        moments = MappedReduction(
            _drop_levels if drops_levels else _drop_targets, MomentsReduction()
        )
    # A path or a working set starts from the intercept alone, so it would not use these fits.
    if not (executor.is_local or needs_all_moments or isinstance(loss, HuberLoss | PinballLoss)):
        fits = FunctionReduction(functools.partial(_fit_partition, problem), PartitionFits.merge)
    return InitialStatistics(
        *executor.reduce(CombinedReduction((OverviewReduction(loss), moments, fits)))
    )


def create_objective(
    executor: Executor, problem: Problem, statistics: InitialStatistics | None = None
) -> SmoothObjective:
    overview, moments, fits = statistics or compute_initial_statistics(executor, problem)
    dataset = executor.dataset
    if isinstance(problem.task.loss, TweedieLoss) and not overview.target_sums[0, 0]:
        raise ValueError("y is 0 in every row of positive weight, so its log link has no minimum.")
    column_statistics = moments.get_statistics(dataset.numeric_count) if moments else None
    penalty = problem.penalty.resolve(
        overview.row_count, column_statistics, dataset.schema.level_count
    )
    objective = SmoothObjective(
        executor, overview, problem.task.loss, penalty, problem.fit_intercept
    )
    if (
        moments
        and moments.minimum is not None
        and moments.maximum is not None
        and not executor.is_local
    ):
        objective.column_bounds = moments.minimum, moments.maximum
    if fits and fits.total_weight > overview.total_weight / 2:
        objective.estimate = (
            np.divide(fits.coefficients, fits.total_weight),
            fits.constant_value / fits.total_weight,
        )
    return objective
