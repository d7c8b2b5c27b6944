"""A matrix of a frame's columns, in which a categorical column is integer codes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from cgd._data.columns import BLOCK_ROWS, NumericColumn
from cgd._data.matrix import CSRMatrix, DenseMatrix, Matrix
from cgd._types import Array


class CodedColumn(NamedTuple):
    """Row i has a 1 in level column lookup[codes[i] + 1], or in none if that is -1."""

    codes: Array
    lookup: Array  # int32
    start: int  # its own level columns are start to start + size
    size: int

    def get_levels(self, rows: Array | slice = slice(None)) -> Array:
        return self.lookup[self.codes[rows] + np.intp(1)]


def count_codes(codes: Array, label_count: int, weights: Array | None) -> Array:
    """Return the weight of the missing code, and then of each label."""
    counts, step = np.zeros(label_count + 1), max(BLOCK_ROWS, 2 * label_count)
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        block_weights = None if weights is None else weights[rows]
        counts += np.bincount(codes[rows] + np.intp(1), block_weights, label_count + 1)
    return counts


class ColumnarMatrix(Matrix):
    """The numeric columns, and then `level_count` columns of 0s and 1s.

    The linear, Gram and moment kernels read it in place. Other work uses `to_rows`.
    """

    is_row_major, is_columnar = False, True

    def __init__(
        self,
        numeric: Sequence[NumericColumn],
        coded: Sequence[CodedColumn],
        row_count: int,
        level_count: int,
    ) -> None:
        self.numeric, self.coded, self.level_count = numeric, coded, level_count
        self.row_count, self.column_count = row_count, len(numeric) + level_count
        self.dtype, self.is_sparse = np.dtype(np.float64), bool(coded)

    @property
    def array(self) -> Any:
        return self.to_rows().array

    @property
    def stored_count(self) -> int:
        return self.row_count * (len(self.numeric) + len(self.coded))

    def split_levels(self) -> tuple[Matrix, ColumnarMatrix]:
        """Return the matrix of the numeric columns, and that of the levels."""
        numeric = ColumnarMatrix(self.numeric, (), self.row_count, 0)
        return numeric, ColumnarMatrix((), self.coded, self.row_count, self.level_count)

    def to_rows(self) -> Matrix:
        return self._rows

    @functools.cached_property
    def _rows(self) -> Matrix:
        n, p = self.row_count, len(self.numeric)
        values = np.ones((n, p + len(self.coded)))
        for j, column in enumerate(self.numeric):
            for start, block in column.iterate_blocks():
                values[start : start + len(block), j] = block
        if not self.coded:
            return DenseMatrix(values)
        indices: Array = np.empty(values.shape, np.int32 if values.size < 2**31 else np.int64)
        indices[:, :p] = np.arange(-p, 0)
        is_stored = np.ones(values.shape, bool)
        for j, coded in enumerate(self.coded, p):
            indices[:, j] = levels = coded.get_levels()
            is_stored[:, j] = levels >= 0
        indices += p
        indptr: Array = np.arange(n + 1, dtype=indices.dtype) * values.shape[1]
        if not is_stored.all():
            values, indices = values[is_stored], indices[is_stored]
            np.cumsum(is_stored.sum(axis=1), out=indptr[1:])
        parts = values.ravel(), indices.ravel(), indptr
        return CSRMatrix(sparse.csr_array(parts, (n, self.column_count)))

    def take_rows(self, indices: Array | slice) -> Matrix:
        """A slice gives a view, and an array of indices gives a copy by rows."""
        matrix = self.select_rows(indices)
        return matrix if isinstance(indices, slice) else matrix.to_rows()

    def select_rows(self, indices: Array | slice) -> Matrix:
        numeric = [column.take_rows(indices) for column in self.numeric]
        coded = [column._replace(codes=column.codes[indices]) for column in self.coded]
        rows = range(self.row_count)[indices] if isinstance(indices, slice) else indices
        return ColumnarMatrix(numeric, coded, len(rows), self.level_count)

    def take_every(self, step: int) -> Matrix:
        numeric, rows = [], slice(None, None, step)
        for column in self.numeric:
            starts = itertools.accumulate(map(len, column.segments), initial=0)
            parts = [s[-i % step :: step] for s, i in zip(column.segments, starts, strict=False)]
            numeric.append(column._replace(segments=(np.concatenate(parts),)))
        coded = [column._replace(codes=column.codes[rows].copy()) for column in self.coded]
        return ColumnarMatrix(numeric, coded, len(range(self.row_count)[rows]), self.level_count)

    def sum_level_weights(self, weights: Array | None) -> Array:
        sums = np.zeros(self.level_count + 1)
        for codes, lookup, _, _ in self.coded:
            np.add.at(sums, lookup, count_codes(codes, len(lookup) - 1, weights))
        return sums[:-1]

    def find_nonfinite(self) -> tuple[int, int, float] | None:
        found = [
            (start + element[0], j, element[2])
            for j, column in enumerate(self.numeric)
            for start, block in column.iterate_blocks()
            if (element := DenseMatrix(block[:, None]).find_nonfinite())
        ]
        return min(found, key=lambda element: element[:2], default=None)

    def canonicalize(self) -> None:
        pass

    def take_columns(self, indices: Array) -> Matrix:
        return self.to_rows().take_columns(indices)

    def to_dense(self) -> Array:
        return self.to_rows().to_dense()

    def get_coordinates(self) -> tuple[Array, Array, Array]:
        return self.to_rows().get_coordinates()

    def count_stored(self) -> Array:
        return self.to_rows().count_stored()

    def shift_and_scale(self, shift: Array | None, scale: Array | None) -> Any:
        return self.to_rows().shift_and_scale(shift, scale)

    def compute_squared_row_norms(self, shift: Array | None, scale: Array | None) -> Array:
        return self.to_rows().compute_squared_row_norms(shift, scale)

    def compute_max_row_magnitudes(self, shift: Array | None, scale: Array | None) -> Array:
        return self.to_rows().compute_max_row_magnitudes(shift, scale)

    def compute_column_ranges(self) -> Array:
        return self.to_rows().compute_column_ranges()
