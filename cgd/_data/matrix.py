"""The feature matrix. No other Python code depends on its storage format."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
lazy from scipy import sparse

from cgd._types import Array

BLOCK_ELEMENTS = 1 << 18


def is_scipy_sparse(data: object) -> bool:
    module = None if type(data) is np.ndarray else sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(data)


class Matrix(ABC):
    """float32 or float64 values that the kernels can read in place. They may not be finite."""

    is_sparse: bool  # whether work should follow the stored elements
    is_columnar: ClassVar[bool] = False
    level_count = 0  # of the last columns, which are stored as codes
    array: Any  # a NumPy array or a SciPy CSR matrix

    def __init__(self, array: Any) -> None:
        self.array, self.dtype = array, array.dtype
        self.row_count, self.column_count = array.shape

    @property
    def stored_count(self) -> int:
        return self.array.size

    def to_rows(self) -> Matrix:
        """Return a dense or a CSR matrix, for the kernels that read whole rows."""
        return self

    def iterate_blocks(self) -> Iterator[slice]:
        """Yield ranges of rows whose copies are small."""
        step = max(256, BLOCK_ELEMENTS * self.row_count // max(1, self.stored_count))
        return (slice(start, start + step) for start in range(0, max(1, self.row_count), step))

    def take_rows(self, indices: Array | slice) -> Matrix:
        return type(self)(self.array[indices])

    def select_rows(self, indices: Array | slice) -> Matrix:
        """Like `take_rows`, but always in this storage format."""
        return self.take_rows(indices)

    def take_every(self, step: int) -> Matrix:
        """Return every `step`-th row: a view of dense rows in row order, and otherwise a copy."""
        return self.take_rows(np.arange(0, self.row_count, step))

    @abstractmethod
    def take_columns(self, indices: Array) -> Matrix:
        """`indices` are sorted and distinct."""

    def compress_columns(self, extra_indices: Array) -> tuple[Array, Matrix]:
        """Return the columns that store an element or are in `extra_indices`, and their matrix."""
        return np.arange(self.column_count), self

    def get_stored_values(self) -> Array:
        return self.array

    @abstractmethod
    def to_dense(self) -> Array: ...

    @abstractmethod
    def get_coordinates(self) -> tuple[Array, Array, Array]:
        """Return the row indices, column indices and values of the stored elements."""

    @abstractmethod
    def find_nonfinite(self) -> tuple[int, int, float] | None:
        """Return the row, column and value of the first NaN or infinity."""

    @abstractmethod
    def count_stored(self) -> Array:
        """Return the number of stored elements in each column."""

    @abstractmethod
    def shift_and_scale(self, shift: Array | None, scale: Array | None) -> Any:
        """Return (X - shift) * scale in float64, as a NumPy or a SciPy sparse array."""

    @abstractmethod
    def compute_squared_row_norms(self, shift: Array | None, scale: Array | None) -> Array: ...

    @abstractmethod
    def compute_max_row_magnitudes(self, shift: Array | None, scale: Array | None) -> Array:
        """Return each row's largest |x - shift| * scale among its stored elements."""

    @abstractmethod
    def compute_column_ranges(self) -> Array: ...

    @abstractmethod
    def canonicalize(self) -> None:
        """Store each element once and in order, for work that is not linear in the elements."""

    @property
    @abstractmethod
    def is_row_major(self) -> bool: ...


class DenseMatrix(Matrix):
    """One of the strides is a single element."""

    is_sparse = False

    def take_rows(self, indices: Array | slice) -> Matrix:
        array, flags = self.array, self.array.flags
        if isinstance(indices, slice) or not flags.forc:  # `take` would copy all of a strided array
            return DenseMatrix(array[indices])
        return DenseMatrix(
            array.take(indices, 0) if flags.c_contiguous else array.T.take(indices, 1).T
        )

    def take_every(self, step: int) -> Matrix:
        return DenseMatrix(self.array[::step]) if self.is_row_major else super().take_every(step)

    def take_columns(self, indices: Array) -> Matrix:
        return DenseMatrix(self.array[:, indices])

    def to_dense(self) -> Array:
        return self.array

    def get_coordinates(self) -> tuple[Array, Array, Array]:
        rows, columns = np.indices(self.array.shape).reshape(2, -1)
        return rows, columns, self.array.ravel()

    def find_nonfinite(self) -> tuple[int, int, float] | None:
        step = max(1, BLOCK_ELEMENTS // max(1, self.column_count))
        for start in range(0, self.row_count, step):
            is_finite = np.isfinite(self.array[start : start + step])
            if not is_finite.all():
                row, column = np.argwhere(~is_finite)[0].tolist()
                return start + row, column, self.array[start + row, column]
        return None

    def count_stored(self) -> Array:
        return np.full(self.column_count, self.row_count)

    def shift_and_scale(self, shift: Array | None, scale: Array | None) -> Array:
        values = np.subtract(self.array, 0.0 if shift is None else shift, dtype=np.float64)
        return values if scale is None else values * scale

    def compute_squared_row_norms(self, shift: Array | None, scale: Array | None) -> Array:
        is_unscaled = shift is None and scale is None
        values = self.array if is_unscaled else self.shift_and_scale(shift, scale)
        return np.einsum("ij,ij->i", values, values, dtype=np.float64)

    def compute_max_row_magnitudes(self, shift: Array | None, scale: Array | None) -> Array:
        return np.abs(self.shift_and_scale(shift, scale)).max(axis=1)

    def compute_column_ranges(self) -> Array:
        return np.ptp(self.array, axis=0)

    def canonicalize(self) -> None:
        pass

    @property
    def is_row_major(self) -> bool:
        return self.column_count == 1 or self.array.strides[1] == self.array.itemsize


class CSRMatrix(Matrix):
    """Its indices are in range, but may be unsorted or repeated until `canonicalize` is called."""

    is_sparse = True
    is_row_major = True
    _is_canonical = False

    @functools.cached_property
    def max_row_nnz(self) -> int:
        return int(np.diff(self.array.indptr).max(initial=0))

    def get_coordinates(self) -> tuple[Array, Array, Array]:
        self.canonicalize()
        X = self.array
        rows = np.repeat(np.arange(self.row_count), np.diff(X.indptr))
        return rows, X.indices[: X.nnz], X.data[: X.nnz]

    def take_columns(self, indices: Array) -> Matrix:
        return CSRMatrix(self.array[:, indices])

    def compress_columns(self, extra_indices: Array) -> tuple[Array, Matrix]:
        self.canonicalize()
        X, nnz = self.array, self.array.nnz
        # Sorting each index with its position in one integer is faster than np.unique.
        keys = np.concatenate([X.indices[:nnz], extra_indices], dtype=np.int64) << 32
        keys |= np.arange(len(keys))
        keys.sort()
        columns, indices = keys >> 32, np.empty(len(keys), X.indptr.dtype)
        is_first = np.concatenate([[True], columns[1:] != columns[:-1]])
        columns, indices[keys & 0xFFFFFFFF] = columns[is_first], np.cumsum(is_first) - 1
        parts = X.data[:nnz], indices[:nnz], X.indptr
        matrix = CSRMatrix(sparse.csr_array(parts, (self.row_count, len(columns))))
        matrix._is_canonical = True
        return columns, matrix

    def get_stored_values(self) -> Array:
        return self.array.data[: self.array.nnz]

    def to_dense(self) -> Array:
        return self.array.toarray()

    def find_nonfinite(self) -> tuple[int, int, float] | None:
        found = DenseMatrix(self.get_stored_values()[:, None]).find_nonfinite()
        if found is None:
            return None
        row = int(np.searchsorted(self.array.indptr, found[0], side="right")) - 1
        return row, int(self.array.indices[found[0]]), found[2]

    def count_stored(self) -> Array:
        self.canonicalize()
        return np.bincount(self.array.indices[: self.array.nnz], minlength=self.column_count)

    def shift_and_scale(self, shift: Array | None, scale: Array | None) -> Any:
        """Rows gain elements only in the shifted columns."""
        values = sparse.csr_array(self.array, dtype=np.float64)
        if shift is not None:
            values -= sparse.csr_array(np.ones((self.row_count, 1))) @ sparse.csr_array(shift[None])
        return values if scale is None else sparse.csr_array(values @ sparse.diags_array(scale))

    def compute_squared_row_norms(self, shift: Array | None, scale: Array | None) -> Array:
        self.canonicalize()
        return self.shift_and_scale(shift, scale).power(2).sum(axis=1)

    def compute_max_row_magnitudes(self, shift: Array | None, scale: Array | None) -> Array:
        (rows, columns, values), maxima = self.get_coordinates(), np.zeros(self.row_count)
        values = np.abs(values if shift is None else values - shift[columns])
        np.maximum.at(maxima, rows, values if scale is None else values * scale[columns])
        return maxima

    def compute_column_ranges(self) -> Array:
        return (self.array.max(axis=0) - self.array.min(axis=0)).toarray().ravel()

    def canonicalize(self) -> None:
        if not self._is_canonical:
            # A new wrapper, since SciPy's cached flag is stale if the user edited the arrays.
            X = self.array
            wrapper = sparse.csr_array((X.data, X.indices, X.indptr), shape=X.shape)
            if not wrapper.has_canonical_format:
                self.array = wrapper.copy()
                self.array.sum_duplicates()
            self._is_canonical = True


def wrap_matrix(array: Any) -> Matrix:
    """Wrap a 2-D array or a CSR matrix that `read_numbers` returned."""
    return CSRMatrix(array) if is_scipy_sparse(array) else DenseMatrix(array)


def create_sparse_matrix(
    rows: Array, columns: Array, values: Array, shape: tuple[int, int]
) -> Matrix:
    return CSRMatrix(sparse.csr_array((values, (rows, columns)), shape))


def concatenate_matrices(matrices: Sequence[Matrix]) -> Matrix:
    if any(matrix.is_sparse for matrix in matrices):
        return CSRMatrix(sparse.vstack([sparse.csr_array(m.array) for m in matrices], "csr"))
    return DenseMatrix(np.concatenate([matrix.array for matrix in matrices]))
