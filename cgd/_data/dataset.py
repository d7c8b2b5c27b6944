"""The validated rows that every solver works on."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from cgd._data.arrays import check_finite, create_nonfinite_error
from cgd._data.columnar import ColumnarMatrix
from cgd._data.columns import LabelColumn
from cgd._data.matrix import Matrix, concatenate_matrices
from cgd._data.schema import FeatureSchema
from cgd._types import GOLDEN_RATIO, Array

MIN_SQUARES = 1e-300  # a smaller sum of squares may have underflowed
UNDERFLOW_SAMPLE_ROWS = 63


class Dataset(NamedTuple):
    """Shapes and types are valid. Non-finite values of X and y are left to the first pass."""

    X: Matrix
    y: Array | None  # (row_count, output_count)
    sample_weight: Array | None
    total_weight: float
    schema: FeatureSchema
    # Each source column's machine epsilon, if any exceeds that of X.dtype.
    rounding_epsilon: Array | None = None
    groups: tuple[LabelColumn, ...] = ()  # the clusters of robust errors
    offset: Array | None = None  # added to the raw predictions; shaped like y
    fold_membership: Array | None = None  # see encode_splits

    @property
    def row_count(self) -> int:
        return self.X.row_count

    @property
    def column_count(self) -> int:
        return self.X.column_count

    @property
    def output_count(self) -> int:
        return 0 if self.y is None else self.y.shape[1]

    @property
    def targets(self) -> Array:
        assert self.y is not None
        return self.y

    def count_weighted_rows(self) -> int:
        weights = self.sample_weight
        if weights is None or weights.min(initial=1) > 0:  # faster than counting
            return self.X.row_count
        return int(np.count_nonzero(weights))

    def estimate_byte_count(self) -> int:
        item_size = self.X.dtype.itemsize + 4 * self.X.is_sparse
        return self.X.stored_count * item_size + 8 * self.row_count * (self.output_count + 1)

    def get_weights(self) -> Array:
        """Return `sample_weight` in float64, or ones."""
        weights = self.sample_weight
        return np.ones(self.row_count) if weights is None else np.asarray(weights, np.float64)

    def get_rounding_epsilon(self) -> Array | float:
        epsilon = self.rounding_epsilon
        return float(np.finfo(self.X.dtype).eps) if epsilon is None else epsilon

    @property
    def numeric_count(self) -> int:
        return self.X.column_count - self.X.level_count

    def split_levels(self) -> tuple[Dataset, ColumnarMatrix]:
        """Return the dataset of the numeric columns, and the matrix of the levels."""
        assert isinstance(self.X, ColumnarMatrix)
        numeric, levels = self.X.split_levels()
        return self._replace(X=numeric), levels

    def to_rows(self) -> Dataset:
        if not self.X.is_columnar:
            return self
        return self._replace(
            X=self.X.to_rows(),
            rounding_epsilon=None if self.X.level_count else self.rounding_epsilon,
        )

    def with_targets(self, y: Array | None) -> Dataset:
        return Dataset(self.X, y, *self[2:])

    def with_weights(self, weights: Array) -> Dataset:
        return Dataset(self.X, self.y, weights, float(weights.sum(dtype=np.float64)), *self[4:])

    def take_rows(self, indices: Array | slice, keeps_format: bool = False) -> Dataset:
        X = self.X.select_rows(indices) if keeps_format else self.X.take_rows(indices)
        y = None if self.y is None else self.y[indices]
        offset = None if self.offset is None else self.offset[indices]
        part = Dataset(X, y, None, X.row_count, self.schema, self.rounding_epsilon, (), offset)
        weights = self.sample_weight
        return part if weights is None else part.with_weights(weights[indices])

    def take_every(self, step: int) -> Dataset:
        """Return every `step`-th row, in the same storage format."""
        y, weights, offset = (
            a if a is None else a[::step].copy() for a in (self.y, self.sample_weight, self.offset)
        )
        X = self.X.take_every(step)
        part = Dataset(X, y, None, X.row_count, self.schema, self.rounding_epsilon, (), offset)
        return part if weights is None else part.with_weights(weights)

    def add_offset(self, raw: Array) -> Array:
        return raw if self.offset is None else raw + self.offset

    def sample_row_indices(self, count: int) -> Array:
        """Return 1 to `count` evenly spread rows, all of positive weight."""
        indices, weights = np.arange(min(count, self.row_count)), self.sample_weight
        if count < self.row_count:
            indices = (indices * GOLDEN_RATIO % 1 * self.row_count).astype(np.intp)
        if weights is not None:
            indices = indices[weights[indices] > 0]
            if not len(indices):
                return np.array([weights.argmax()])
        return indices

    def sample_rows(self, count: int) -> Dataset:
        return self.take_rows(self.sample_row_indices(count))

    def estimate_column_medians(self, sample_size: int = 31) -> Array:
        """Return the medians of a sample of [X y], which are exact for a constant column."""
        indices = self.sample_row_indices(sample_size)
        X, medians = self.X.take_rows(indices), np.zeros(self.column_count + self.output_count)
        columns: Array | slice = slice(None)
        if X.is_sparse:
            is_mostly_stored = X.count_stored() > len(indices) // 2
            columns = np.append(is_mostly_stored, np.ones(self.output_count, bool))
            X = X.take_columns(np.flatnonzero(is_mostly_stored))
        values = (
            X.to_dense() if self.y is None else np.concatenate([X.to_dense(), self.y[indices]], 1)
        )
        values.sort(axis=0)
        medians[columns] = values[len(indices) // 2]
        return medians

    def check_finite(self) -> None:
        if found := self.X.find_nonfinite():
            row, column, value = found
            raise create_nonfinite_error("X", row, f", {self.schema.format_column(column)}", value)
        if self.y is not None:
            check_finite(self.y if self.schema.target_shape else self.y[:, 0], "y")

    def raise_nonfinite_error(self) -> NoReturn:
        """Report the element that made a pass non-finite, or else the overflow."""
        self.check_finite()
        raise ValueError(
            "The values of X or y are too large: sums of their products overflow. Each column, "
            "times the square root of sample_weight, must stay below 1e150. Rescale the columns."
        )

    def check_underflow(self, columns: Array) -> None:
        """Raise if any of these columns of [X y], whose squares sum to zero, is not constant."""
        sample, d = self.sample_rows(UNDERFLOW_SAMPLE_ROWS), self.column_count
        ranges = sample.X.compute_column_ranges()
        if sample.y is not None:
            ranges = np.append(ranges, np.ptp(sample.y, axis=0))
        for j in columns[ranges[columns] > 0].tolist():
            name = f"X {self.schema.format_column(j)}" if j < d else "y"
            raise ValueError(
                f"{name} underflows float64 when squared: its range is {ranges[j]:.0e}, and the "
                "minimum, times the square root of sample_weight, is 1e-150. Rescale the column."
            )


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    if len(datasets) == 1:
        return datasets[0]
    X = concatenate_matrices([dataset.X for dataset in datasets])
    y = np.concatenate([dataset.targets for dataset in datasets])
    result = Dataset(X, y, None, len(y), *datasets[-1][4:])
    if all(dataset.sample_weight is None for dataset in datasets):
        return result
    return result.with_weights(np.concatenate([dataset.get_weights() for dataset in datasets]))
