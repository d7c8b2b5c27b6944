"""A network's epochs on partitions that stay on their workers. Only weights move.

If the partitions are alike, each takes an epoch of steps, and the results are averaged. If they
differ, as when the rows are sorted, each would forget the others. An epoch is then one step on the
gradient of all rows, which does not depend on their order.
"""

import functools
import math
import operator
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import Backend, MLPOptimizerConfig, MLPState
from cgd._backends.reference.mlp import update_parameters
from cgd._data.dataset import Dataset
from cgd._data.transforms import AffineTransform
from cgd._reductions.executor import Executor, FunctionReduction
from cgd._solvers.averaged_backpropagation import AveragedBackpropagationSolver
from cgd._solvers.divergence import MAX_EPOCH_LOSS, raise_divergence_error
from cgd._solvers.linear_path import RidgeProblem
from cgd._solvers.mlp_rows import LocalRows, Rows
from cgd._solvers.outliers import MIN_STREAM_Z_SCORE, Outliers
from cgd._types import GOLDEN_RATIO, Array

GRADIENT_RATE = 2.0**20  # so that the parameters' rounding error vanishes beside a step

type Part = Literal["training", "validation", "all"]


@dataclass(frozen=True)
class PartitionTransform:
    """How a worker turns its partition into a network's rows."""

    scale_targets: Callable[[Array], Array]
    outlier_transform: AffineTransform | None  # if any partition has outliers
    is_regression: bool
    validation_fraction: float
    seed: int

    def __call__(self, backend: Backend, dataset: Dataset) -> Dataset:
        dataset = dataset.to_rows().with_targets(self.scale_targets(dataset.targets))
        if self.outlier_transform is None or not dataset.row_count:
            return dataset
        z_scores = dataset.X.compute_max_row_magnitudes(*self.outlier_transform)
        outliers = Outliers(z_scores * (z_scores > MIN_STREAM_Z_SCORE))
        return outliers.reduce_weights(dataset, self.is_regression)

    def select(self, dataset: Dataset, part: Part) -> Dataset:
        """Validation rows are evenly spread. They stay among the training rows at zero weight."""
        if part == "all" or not (self.validation_fraction or part == "validation"):
            return dataset
        # The phase must differ among partitions, or small ones would all hold out the same count.
        first = dataset.X.take_rows(slice(1)).get_stored_values().tobytes()
        phase = zlib.crc32(first, self.seed % 2**32) / 2**32
        is_held_out = (
            phase + np.arange(dataset.row_count) * GOLDEN_RATIO
        ) % 1 < self.validation_fraction
        if part == "validation":
            return dataset.take_rows(np.flatnonzero(is_held_out))
        return dataset.with_weights(dataset.get_weights() * ~is_held_out)


class Epoch(NamedTuple):
    key: int
    rate: float
    gradient_scale: float
    l2: float


def _add_sums(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(operator.add, left, right, strict=True))


class PartitionTasks(NamedTuple):
    """The functions that run on a partition. Each returns sums, which are 0 without rows."""

    transform: PartitionTransform
    part: Part
    layout: MLPLayout
    config: MLPOptimizerConfig

    def _select(self, backend: Backend, dataset: Dataset, part: Part) -> LocalRows:
        return LocalRows(backend, self.transform.select(dataset, part), self.layout, self.config)

    def summarize(self, location: Array, backend: Backend, dataset: Dataset) -> tuple[Any, ...]:
        """For each part: its rows of positive weight, Σ s, Σ s y and Σ s loss at `location`."""
        sums: list[Any] = []
        for part in "training", "validation":
            rows = self.transform.select(dataset, part)
            weights, y = rows.get_weights(), rows.targets.astype(np.float64)
            losses = self.config.loss.compute_derivatives(location[None], y)[0].sum(axis=1)
            sums += rows.count_weighted_rows(), weights.sum(), weights @ y, weights @ losses
        return tuple(sums)

    def sum_loss(self, parameters: Array, backend: Backend, dataset: Dataset) -> tuple[float]:
        rows = self._select(backend, dataset, self.part)
        parameters = self.layout.allocate_parameters(parameters.dtype, parameters)
        return (rows.total_weight and rows.total_weight * rows.compute_loss(parameters),)

    def create_ridge_problem(self, backend: Backend, dataset: Dataset) -> tuple[RidgeProblem]:
        return (self._select(backend, dataset, self.part).create_ridge_problem(),)

    def train(
        self,
        state: MLPState,
        epoch: Epoch | None,
        validated: Array | None,
        backend: Backend,
        dataset: Dataset,
    ) -> tuple[Any, ...]:
        """Return Σ s loss of the validation rows at `validated`, and of the others in this epoch.

        Then the new state's fields times Σ s, or without an `epoch`, the sum of the gradients.
        """
        validation_loss, dtype = 0.0, state.parameters.dtype
        if validated is not None:
            validator = self._replace(part="validation")
            (validation_loss,) = validator.sum_loss(validated, backend, dataset)
        arrays = state.parameters, state.velocity, state.second_moment
        copies: list[Any] = [
            a if a is None else self.layout.allocate_parameters(dtype, a) for a in arrays
        ]
        rows = self._select(backend, dataset, self.part)
        result = MLPState(copies[0], copies[1], copies[2], state.step_count)
        weight, loss = rows.total_weight, 0.0
        if epoch is None:
            rows.config = replace(
                self.config, batch_size=dataset.row_count, sampling="in_order", momentum=0.0
            )
        if weight:
            loss = weight * rows.create_kernel(result).run_epoch(
                *epoch or (0, GRADIENT_RATE, 1 / weight, 0.0)
            )
        if epoch is None:
            return (
                validation_loss,
                loss,
                (state.parameters - result.parameters) * (weight / GRADIENT_RATE),
            )
        fields = [result.step_count - state.step_count, *(a for a in copies if a is not None)]
        return validation_loss, loss, *(weight * np.asarray(a, np.float64) for a in fields)


@dataclass
class PartitionedRows:
    executor: Executor  # of prepared partitions
    tasks: PartitionTasks
    takes_local_steps: bool
    weighted_row_count: int
    total_weight: float
    target_means: Array
    constant_loss: float

    def __post_init__(self) -> None:
        self.dataset = self.executor.dataset

    def reduce(
        self, function: Callable[..., tuple[Any, ...]], *arguments: object
    ) -> tuple[Any, ...]:
        compute = functools.partial(function, *arguments)
        return self.executor.reduce(FunctionReduction(compute, _add_sums))

    def create_kernel(self, state: MLPState) -> PartitionedKernel:
        return PartitionedKernel(self, state)

    def compute_loss(self, parameters: Array) -> float:
        return self.reduce(self.tasks.sum_loss, parameters)[0] / self.total_weight

    def create_ridge_problem(self) -> RidgeProblem:
        return self.reduce(self.tasks.create_ridge_problem)[0]


def split_rows(
    executor: Executor, tasks: PartitionTasks, location: Array, takes_local_steps: bool
) -> list[PartitionedRows]:
    """Return the training rows, the validation rows and all rows. `location` is a constant fit."""
    executor = executor.map(tasks.transform)
    sums = executor.reduce(
        FunctionReduction(functools.partial(tasks.summarize, location), _add_sums)
    )
    parts: dict[Part, tuple[Any, ...]] = {
        "training": sums[:4],
        "validation": sums[4:],
        "all": _add_sums(sums[:4], sums[4:]),
    }
    return [
        PartitionedRows(
            executor,
            tasks._replace(part=part),
            takes_local_steps,
            count,
            float(weight),
            y / (weight or 1),
            float(loss / (weight or 1)),
        )
        for part, (count, weight, y, loss) in parts.items()
    ]


class PartitionedKernel:
    """An epoch also measures the validation loss of `validated`, which saves a pass."""

    validated: Array | None = None
    validation_sum = math.nan

    def __init__(self, rows: PartitionedRows, state: MLPState) -> None:
        self.rows, self.state, self.losses = rows, state, list[float]()

    @np.errstate(all="ignore")
    def run_epoch(self, key: int, rate: float, gradient_scale: float, l2: float) -> float:
        rows, state, weight = self.rows, self.state, self.rows.total_weight
        epoch = Epoch(key, rate, gradient_scale, l2) if rows.takes_local_steps else None
        sent = state if epoch else MLPState(state.parameters)
        self.validation_sum, loss, *sums = rows.reduce(
            rows.tasks.train, sent, epoch, self.validated
        )
        if epoch:
            state.step_count += float(sums[0]) / weight
            arrays = (
                a for a in (state.parameters, state.velocity, state.second_moment) if a is not None
            )
            for array, total in zip(arrays, sums[1:], strict=True):
                array[:] = total / weight
        else:
            gradient, layout = sums[0] / weight, rows.tasks.layout
            for layer, weights in zip(
                *map(layout.split_layers, (gradient, state.parameters)), strict=True
            ):
                layer[:-1] += l2 * weights[:-1]
            update_parameters(state, gradient, rate, rows.tasks.config.momentum)
        self.losses.append(loss := float(loss / weight))
        limit = MAX_EPOCH_LOSS * max(rows.constant_loss, 1)
        if not (loss <= limit and np.isfinite(state.parameters).all()):
            raise_divergence_error(len(self.losses), f"{rate:g}", rate / 10, np.array(self.losses))
        return loss


class PartitionedAveragedSolver(AveragedBackpropagationSolver):
    """Its first phase reports the average before the last epoch, which that epoch validated."""

    kernel: PartitionedKernel

    def run_epoch(self, key: int, rate_multiplier: float) -> float:
        if self.kernel.rows.tasks.part == "training":
            self.kernel.validated = super().get_parameters()
        return super().run_epoch(key, rate_multiplier)

    def get_parameters(self) -> Array:
        parameters = self.average if self.kernel.validated is None else self.kernel.validated
        return self.layout.allocate_parameters(parameters.dtype, parameters)

    def compute_validation_loss(self, validation: Rows, parameters: Array) -> float:
        return self.kernel.validation_sum / validation.total_weight

    def _end_validation(self) -> None:
        self.kernel.validated = None
