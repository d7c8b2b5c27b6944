"""A linear model's mean loss plus its penalty, with what Newton's method needs of them."""

import copy
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._data.transforms import AffineTransform
from cgd._losses import MULTINOMIAL_LOG_LOSS, SQUARED_ERROR, Loss
from cgd._penalties import Penalty
from cgd._reductions import curvature
from cgd._reductions.curvature import Gram, GramReduction
from cgd._reductions.derivatives import LossGradient
from cgd._reductions.executor import (
    CombinedReduction,
    Executor,
    FunctionReduction,
    LocalExecutor,
    MappedReduction,
)
from cgd._reductions.overview import Overview
from cgd._reductions.residuals import merge_samples, sample_residuals
from cgd._types import Array

SAMPLING_STEPS = 7, 13, 29, 59, 127  # primes, so that periodic rows are all represented
MIN_SAMPLE_ROWS = 1500
MIN_ROWS_PER_COLUMN, AMPLE_ROWS_PER_COLUMN = 10, 1500
MAX_FUSED_COLUMNS = 256  # up to which a Gram matrix costs less than a pass on a cluster
MAX_COPIED_VALUES = 4  # for each row of the data


class Point(NamedTuple):
    coefficients: Array
    value: float
    negative_gradient: Array  # without an L1 penalty's
    curvatures: Array | None  # if they were kept
    gram: Gram | None = None  # in their place, on a cluster


def _take_columns(indices: Array, backend: Backend, dataset: Dataset) -> Dataset:
    return dataset._replace(X=dataset.X.take_columns(indices), rounding_epsilon=None)


class SmoothObjective:
    """Its coefficients, shape (output_count, column_count + 1), act on X - shift."""

    # These save passes on a cluster: each column's minimum and maximum, and raw coefficients near
    # the solution with a lower bound on the value of the best constant.
    column_bounds: tuple[Array, Array] | None = None
    estimate: tuple[Array, float] | None = None

    def __init__(
        self,
        executor: Executor,
        overview: Overview,
        loss: Loss,
        penalty: Penalty,
        fit_intercept: bool,
    ) -> None:
        self.executor, self.overview, self.loss, self.penalty = executor, overview, loss, penalty
        self.fit_intercept, self.total_weight = fit_intercept, overview.total_weight
        self.column_count = d = executor.dataset.column_count
        self.center, self.shift = overview.center * fit_intercept, None
        if fit_intercept and overview.shift.any():
            self.shift = np.append(overview.shift, np.zeros(d - len(overview.shift)))

    def convert_to_raw(self, coefficients: Array) -> Array:
        return AffineTransform(self.shift).unscale_coefficients(coefficients)

    def convert_from_raw(self, coefficients: Array) -> Array:
        converted = AffineTransform(self.shift).convert_coefficients(
            coefficients, AffineTransform()
        )
        converted[:, -1] *= self.fit_intercept
        return converted

    def create_constant(self) -> Array:
        constant = self.loss.estimate_constant(self.overview.target_sums)
        coefficients = np.zeros((len(constant), self.column_count + 1))
        coefficients[:, -1] = constant * self.fit_intercept
        return coefficients

    def evaluate(self, coefficients: Array, keeps_curvatures: bool = False) -> Point:
        executor, curvatures, gram = self.executor, None, None
        if keeps_curvatures and executor.is_local:
            curvatures = np.empty((len(coefficients), executor.dataset.row_count))
            values, gradient = executor.backend.compute_loss_gradient(
                executor.dataset, self.loss, coefficients, self.shift, curvatures
            )
        elif keeps_curvatures and self._is_gram_cheap():
            weight = functools.partial(
                curvature.weight_by_curvature, self.loss, coefficients, self.shift
            )
            hessian = MappedReduction(weight, GramReduction(self.center))
            parts = LossGradient(self.loss, coefficients, self.shift), hessian
            (values, gradient), gram = executor.reduce(CombinedReduction(parts))
        else:
            values, gradient = executor.reduce(LossGradient(self.loss, coefficients, self.shift))
        value = sum(values.tolist()) / self.total_weight
        return Point(
            coefficients, *self.add_penalty(coefficients, value, gradient), curvatures, gram
        )

    def _is_gram_cheap(self) -> bool:
        if self.loss is MULTINOMIAL_LOG_LOSS or len(self.center) > MAX_FUSED_COLUMNS:
            return False
        # A proximal step needs one dense matrix, and keeps that of a quadratic loss.
        has_levels = len(self.center) < self.column_count
        return self.penalty.is_smooth or not (has_levels or self.loss is SQUARED_ERROR)

    def bound_change(self, step: Array) -> float:
        """Bound the change of any row's prediction by a raw step of one output, without a pass."""
        if self.column_bounds is None:
            return math.inf
        (lower, upper), coef = self.column_bounds, step[0, :-1]
        levels = np.zeros(len(coef) - len(lower))
        lower, upper = np.append(lower, levels), np.append(upper, levels + 1)
        middle = np.sum(coef * (lower + upper)) / 2 + step[0, -1]
        return float(abs(middle) + np.sum(np.abs(coef) * (upper - lower)) / 2)

    def add_penalty(self, coefficients: Array, value: float, sums: Array) -> tuple[float, Array]:
        """Turn the `sums` of a negative gradient into the objective's, in place."""
        sums *= 1 / self.total_weight
        if not self.fit_intercept:
            sums[:, -1] = 0
        if self.penalty.l2:
            self.penalty.subtract_gradient(sums, coefficients)
        return value + self.penalty.compute_total(coefficients), sums

    def take_columns(self, indices: Array, stored_count: int) -> SmoothObjective:
        """Return the objective with the other coefficients at 0. Levels become sparse columns."""
        padding = np.zeros(self.column_count - len(self.center))
        center, shift = (np.append(values, padding)[indices] for values in self.overview[-2:])
        return SmoothObjective(
            self.executor.map(functools.partial(_take_columns, indices)),
            self.overview._replace(stored_count=stored_count, center=center, shift=shift),
            self.loss,
            self.penalty.take_columns(indices),
            self.fit_intercept,
        )

    def weight_rows(self, coefficients: Array, curvatures: Array | None) -> Executor:
        """Return the rows whose Gram matrix is the Hessian of the summed loss."""
        executor, loss = self.executor, self.loss
        if curvatures is None:
            weight = curvature.weight_by_curvature
            return executor.map(functools.partial(weight, loss, coefficients, self.shift))
        dataset = curvature.attach_curvatures(executor.dataset, loss, curvatures)
        return LocalExecutor(executor.backend, dataset)

    def reduce_residuals(
        self,
        function: Callable[..., Array],
        merge: Callable[[Array, Array], Array],
        coefficients: Array,
        *arguments: float,
    ) -> Array:
        compute: Callable[[Backend, Dataset], Array] = functools.partial(
            function, self.convert_to_raw(coefficients), *arguments
        )
        return self.executor.reduce(FunctionReduction(compute, merge))

    def sample_residuals(self, coefficients: Array) -> Array:
        return self.reduce_residuals(sample_residuals, merge_samples, coefficients)

    def take_sample(self) -> SmoothObjective | None:
        """Return the objective on a fraction of the rows, if they are local and very many."""
        dataset, d = self.executor.dataset, self.column_count
        n, X = dataset.row_count, dataset.X
        if (
            not (self.executor.is_local and self.penalty.is_smooth)
            or n < MIN_SAMPLE_ROWS * SAMPLING_STEPS[0]
        ):
            return None
        is_view = X.is_row_major and not X.is_sparse
        steps = [
            step
            for step in SAMPLING_STEPS
            if n // step >= max(MIN_SAMPLE_ROWS, MIN_ROWS_PER_COLUMN * d)
            and (is_view or X.stored_count <= MAX_COPIED_VALUES * step * n)
        ]
        if not steps:
            return None
        step = max(
            step for step in steps if n // step >= AMPLE_ROWS_PER_COLUMN * d or step == steps[0]
        )
        sample, dataset = copy.copy(self), dataset.take_every(step)
        sample.executor = LocalExecutor(self.executor.backend, dataset)
        sample.total_weight = dataset.total_weight
        sample.overview = self.overview._replace(
            row_count=dataset.count_weighted_rows(), stored_count=dataset.X.stored_count
        )
        return sample if sample.overview.row_count >= MIN_SAMPLE_ROWS // 2 else None
