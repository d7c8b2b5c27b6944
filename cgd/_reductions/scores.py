"""R², D² and accuracy as mergeable sums, so that Dask predictions stay on their workers."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from cgd._data.arrays import check_finite
from cgd._data.frames import check_row_order, get_column_labels, is_dask
from cgd._data.integer_ranges import IntegerRanges, check_integer_ranges, merge_integer_ranges
from cgd._data.labels import read_labels
from cgd._data.reading import (
    create_row_count_error,
    validate_offset,
    validate_sample_weight,
    validate_targets,
)
from cgd._data.schema import FeatureSchema, encode_labels
from cgd._exceptions import emit_warning
from cgd._losses import Loss
from cgd._types import Array, Data
lazy from cgd._reductions.dask.tasks import PairedPartitions


class R2Sums(NamedTuple):
    """Weighted, for each output. The mean of y is origin + offset, exact if y is constant."""

    row_count: int
    total_weight: float
    origin: Array
    offset: Array
    total_sum_of_squares: Array
    residual_sum_of_squares: Array
    integer_ranges: IntegerRanges

    def merge(self, other: R2Sums) -> R2Sums:
        total_weight = self.total_weight + other.total_weight
        fraction = other.total_weight / total_weight
        difference = (other.origin - self.origin) + (other.offset - self.offset)
        between = self.total_weight * fraction * difference**2
        return R2Sums(
            self.row_count + other.row_count,
            total_weight,
            self.origin,
            self.offset + fraction * difference,
            self.total_sum_of_squares + other.total_sum_of_squares + between,
            self.residual_sum_of_squares + other.residual_sum_of_squares,
            merge_integer_ranges(self.integer_ranges, other.integer_ranges),
        )


def _reshape_to_2d(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 else values


def _read_weights(X: Data, y: Data, sample_weight: Data, row_count: int) -> Array:
    check_row_order(X=X, y=y, sample_weight=sample_weight)
    if sample_weight is None:
        return np.ones(row_count)
    return validate_sample_weight(sample_weight, row_count)[0].astype(np.float64, copy=False)


def reduce_rows[T](
    function: Callable[..., T | None], merge: Callable[[T, T], T], *inputs: Data, **columns: Data
) -> T | None:
    """Apply `function` to X, y and sample_weight, or merge its values for Dask's partitions."""
    if is_dask(inputs[0]):
        return PairedPartitions(*inputs, **columns).reduce(function, merge)
    return function(*inputs, **columns)


def _reduce_scores[T](
    function: Callable[..., T | None],
    merge: Callable[[T, T], T],
    inputs: tuple[Data, ...],
    offset: Data,
) -> T:
    result = reduce_rows(function, merge, *inputs, **({} if offset is None else {"offset": offset}))
    if result is None:
        raise ValueError(
            "X has 0 sample(s), or every sample_weight is zero, so there is nothing to score."
        )
    return result


@dataclass(frozen=True)
class Scorer:
    predict: Callable[..., Array]
    schema: FeatureSchema
    owner: str  # the estimator's name, for errors

    def compute_r2(self, X: Data, y: Data, sample_weight: Data, offset: Data = None) -> float:
        """Return the mean R² of the outputs. A constant output scores 1 if exact, and else 0."""
        sums = _reduce_scores(self._sum_squares, R2Sums.merge, (X, y, sample_weight), offset)
        check_integer_ranges(sums.integer_ranges)
        if sums.row_count < 2:
            message = "R^2 score is not well-defined with less than two samples."
            emit_warning(message, UndefinedMetricWarning)
            return float("nan")
        residual, total = sums.residual_sum_of_squares, sums.total_sum_of_squares
        ratios = np.divide(residual, total, out=np.sign(residual), where=total != 0)
        return float(np.mean(1 - ratios))

    def compute_accuracy(self, X: Data, y: Data, sample_weight: Data, offset: Data = None) -> float:
        """Return the weighted fraction of rows whose labels are all predicted correctly."""
        sums: Array = _reduce_scores(
            self._sum_correct_weight, operator.add, (X, y, sample_weight), offset
        )
        return float(sums[0] / sums[1])

    def compute_d2(self, loss: Loss, X: Data, y: Data, sample_weight: Data, offset: Data) -> float:
        """Return the fraction of the best constant's loss that the model removes."""
        inputs, compute = (X, y, sample_weight), functools.partial(self._sum_losses, loss, None)
        sums: Array = _reduce_scores(compute, operator.add, inputs, offset)
        compute = functools.partial(self._sum_losses, loss, loss.estimate_constant(sums[:2]))
        null_loss = _reduce_scores(compute, operator.add, inputs, offset)[2, 0]
        return float(1 - sums[2, 0] / null_loss) if null_loss > 0 else float(sums[2, 0] <= 0)

    def _read_targets(
        self, X: Data, y: Data, sample_weight: Data, row_count: int
    ) -> tuple[Array, IntegerRanges, Array]:
        targets, labels, ranges = validate_targets(y, row_count)
        check_finite(targets, "y", labels)
        targets = _reshape_to_2d(targets).astype(np.float64, copy=False)
        self.schema.check_targets(targets.shape[1], labels, self.owner)
        return targets, ranges, _read_weights(X, y, sample_weight, len(targets))

    def _sum_losses(
        self,
        loss: Loss,
        constant: Array | None,
        X: Data,
        y: Data,
        sample_weight: Data,
        **options: Data,
    ) -> Array | None:
        """Return `Loss.sum_targets`, and the loss of the `constant`, or else of the model."""
        if constant is None:
            raw = loss.apply_link(self.predict(X, **options).astype(np.float64))[:, None]
        else:
            raw = np.full((len(y), 1), constant)
        targets, _, weights = self._read_targets(X, y, sample_weight, len(raw))
        loss.check_targets(targets)
        if not weights.any():
            return None
        offset = validate_offset(X, options["offset"], len(targets), 1) if options else None
        raw = raw if constant is None or offset is None else raw + offset
        total = np.einsum("i,ik", weights, loss.compute_derivatives(raw, targets)[0])
        return np.vstack([loss.sum_targets(targets, weights, offset), total])

    def _sum_squares(self, X: Data, y: Data, sample_weight: Data, **options: Data) -> R2Sums | None:
        predictions = _reshape_to_2d(self.predict(X, **options))
        targets, ranges, weights = self._read_targets(X, y, sample_weight, len(predictions))
        if not (total_weight := float(weights.sum())):
            return None
        origin = targets[weights.argmax()]
        deviations, residuals = targets - origin, targets - predictions
        offset = np.einsum("i,ik", weights, deviations) / total_weight
        deviations -= offset
        total, residual = (np.einsum("i,ik,ik->k", weights, a, a) for a in (deviations, residuals))
        return R2Sums(len(targets), total_weight, origin, offset, total, residual, ranges)

    def _sum_correct_weight(
        self, X: Data, y: Data, sample_weight: Data, **options: Data
    ) -> Array | None:
        """Return the weight of the correctly predicted rows, and the weight of all rows."""
        predictions = _reshape_to_2d(self.predict(X, **options))
        labels = _reshape_to_2d(read_labels(y))
        if len(labels) != len(predictions):
            raise create_row_count_error("y", len(predictions), len(labels))
        schema = self.schema._replace(target_shape=predictions.shape[1:])
        schema.check_targets(labels.shape[1], encode_labels(get_column_labels(y)), self.owner)
        weights = _read_weights(X, y, sample_weight, len(labels))
        if not weights.any():
            return None
        if isinstance(labels[0, 0], str) != isinstance(predictions[0, 0], str):
            raise ValueError(
                f"y has labels of type {type(labels[0, 0]).__name__}, but classes_ has labels of "
                f"type {type(predictions[0, 0]).__name__}."
            )
        return np.array([weights[(labels == predictions).all(axis=1)].sum(), weights.sum()])
