"""The passes that set up a network's training on a Dask collection."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cgd._backends.protocol import Backend, MLPOptimizerConfig
from cgd._data.dataset import Dataset
from cgd._losses import HuberLoss, Loss, PinballLoss
from cgd._models.scaler import MLPScaler
from cgd._reductions.executor import Executor, FunctionReduction
from cgd._reductions.moments import Moments, compute_moments
from cgd._solvers.mlp_rows import Rows
from cgd._solvers.outliers import find_outliers
from cgd._solvers.partitioned_rows import PartitionTasks, PartitionTransform, split_rows
from cgd._training import mlp_initialization as initialization
from cgd._training.mlp import MLPOptions, TrainingSetup, choose_dtype, choose_validation_fraction
from cgd._training.mlp_initialization import TARGET_SAMPLE_ROWS, MLPContext
from cgd._types import Array

MIN_PARTITION_ROWS = 1000  # for steps of their own
# Partitions differ if they explain this fraction of a column's variance, and this many times the
# fraction that chance would.
MIN_BETWEEN_FRACTION, MIN_BETWEEN_RATIO = 0.002, 30


class PartitionStatistics(NamedTuple):
    moments: Moments  # of [X y], without outlying rows
    within_squares: Array  # Σ s (v - the partition's mean)²
    partition_count: int
    has_outliers: bool
    quantiles: Array  # of each target, for a robust loss

    def merge(self, other: PartitionStatistics) -> PartitionStatistics:
        values = np.concatenate([self.quantiles, other.quantiles])
        weights = np.repeat(
            [self.moments.total_weight, other.moments.total_weight], len(values) // 2
        )
        return PartitionStatistics(
            self.moments.merge(other.moments),
            self.within_squares + other.within_squares,
            self.partition_count + other.partition_count,
            self.has_outliers or other.has_outliers,
            _compute_quantiles(values, weights),
        )

    def are_partitions_homogeneous(self) -> bool:
        moments, row_count = self.moments, self.moments.row_count / self.partition_count
        between = moments.variance - self.within_squares / moments.total_weight
        limit = max(MIN_BETWEEN_FRACTION, MIN_BETWEEN_RATIO / row_count) * moments.variance
        return self.partition_count == 1 or (
            row_count >= MIN_PARTITION_ROWS and bool((between <= limit).all())
        )


def _compute_quantiles(values: Array, weights: Array) -> Array:
    fractions = (np.arange(TARGET_SAMPLE_ROWS) + 0.5) / TARGET_SAMPLE_ROWS
    if not len(values):
        return values
    return np.quantile(values, fractions, 0, method="inverted_cdf", weights=weights)


def _measure_partition(
    loss: Loss, is_robust: bool, backend: Backend, dataset: Dataset
) -> PartitionStatistics:
    loss.check_targets((dataset := dataset.to_rows()).targets)
    moments, has_outliers = compute_moments(backend, dataset), False
    if is_robust and (outliers := find_outliers(dataset, moments)).z_scores is not None:
        moments, has_outliers = compute_moments(backend, outliers.exclude_rows(dataset)), True
    y = dataset.targets if isinstance(loss, HuberLoss | PinballLoss) else dataset.targets[:0]
    quantiles = _compute_quantiles(y, dataset.get_weights())
    return PartitionStatistics(
        moments, moments.variance * moments.total_weight, 1, has_outliers, quantiles
    )


def _drop_targets(moments: Moments, column_count: int) -> Moments:
    names = "mean", "variance", "minimum", "maximum", "nonzero_fraction"
    arrays = {name: getattr(moments, name) for name in names}
    kept: dict[str, Any] = {n: a if a is None else a[:column_count] for n, a in arrays.items()}
    return replace(moments, **kept)


def prepare_partitions(
    executor: Executor, context: MLPContext, options: MLPOptions
) -> TrainingSetup:
    task = options.task
    previous = context.previous_model
    dtype = choose_dtype(context)
    history = context.history
    is_scaled = initialization.needs_scaler(previous, options.standardize)
    d = context.dataset.column_count
    is_robust = is_scaled and context.options.learning_rate is None
    compute = functools.partial(_measure_partition, task.loss, is_robust)
    statistics = executor.reduce(FunctionReduction(compute, PartitionStatistics.merge))
    row_count = statistics.moments.row_count
    moments = None
    scaler = previous.scaler if previous else MLPScaler()
    context.schema = context.schema if previous else executor.dataset.schema
    if is_scaled:
        moments = (
            statistics.moments if task.classes is None else _drop_targets(statistics.moments, d)
        )
        moments = previous.moments.merge(moments) if previous and previous.moments else moments
        moments, scaler = initialization.update_scaler(
            context, moments, task, statistics.quantiles, dtype
        )
    scale_targets = functools.partial(scaler.scale_targets, dtype=dtype)
    targets = (
        statistics.quantiles if len(statistics.quantiles) else statistics.moments.mean[None, d:]
    )
    location = task.loss.locate_targets(scale_targets(targets).astype(np.float64), None)
    fraction = choose_validation_fraction(context.options, row_count)
    outlier_transform = scaler.inputs if statistics.has_outliers else None
    transform = PartitionTransform(
        scale_targets, outlier_transform, task.classes is None, fraction, history.seed
    )
    history.row_count = 0
    history.mean_weight = 0.0
    is_homogeneous = statistics.are_partitions_homogeneous()
    history.add_rows(row_count, statistics.moments.total_weight * (1 - fraction))

    def split_partitions(config: MLPOptimizerConfig) -> tuple[Rows, Rows | None, Rows]:
        tasks = PartitionTasks(transform, "all", options.layout, config)
        training, validation, all_rows = split_rows(executor, tasks, location, is_homogeneous)
        if not (training.total_weight and validation.total_weight):
            return all_rows, None, all_rows
        return training, validation, all_rows

    return TrainingSetup(
        dtype,
        moments,
        scaler,
        split_partitions,
        row_count // statistics.partition_count * is_homogeneous,
    )
