"""Conversion of any SciPy sparse format to CSR whose indices are safe to dereference."""

from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from cgd._types import Array

MAX_COLUMNS = 2**31 - 1


def read_sparse(matrix: Any, parameter_name: str) -> Any:
    if matrix.ndim != 2:
        return matrix.toarray().astype(np.float64)
    if matrix.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"{parameter_name} has {matrix.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}."
        )
    # SciPy's conversions trust the indices too, so they are checked first.
    if matrix.format == "coo":
        for coordinates, size in zip((matrix.row, matrix.col), matrix.shape, strict=True):
            _check_index_range(coordinates, size, parameter_name)
    elif matrix.format in ("csc", "bsr"):
        _check_compressed(matrix, parameter_name)
    if matrix.format != "csr":
        matrix = matrix.tocsr()
    _check_compressed(matrix, parameter_name)
    is_float32 = matrix.dtype.kind == "f" and matrix.dtype.itemsize == 4
    index_type = np.int32 if matrix.indices.dtype == matrix.indptr.dtype == np.int32 else np.int64
    arrays = matrix.data, matrix.indices, matrix.indptr
    dtypes = np.float32 if is_float32 else np.float64, index_type, index_type
    pairs = list(zip(arrays, dtypes, strict=True))
    if all(a.dtype == dtype and a.flags.c_contiguous and a.flags.aligned for a, dtype in pairs):
        return matrix
    return csr_array(tuple(np.require(a, dtype, ["C", "A"]) for a, dtype in pairs), matrix.shape)


def _check_compressed(matrix: Any, parameter_name: str) -> None:
    major_count, minor_count = np.floor_divide(matrix.shape, getattr(matrix, "blocksize", 1))
    if matrix.format == "csc":
        major_count, minor_count = minor_count, major_count
    indptr = matrix.indptr
    if (
        indptr.shape != (major_count + 1,)
        or indptr[0] != 0
        or indptr[-1] > min(len(matrix.indices), len(matrix.data))
        or (indptr[1:] < indptr[:-1]).any()
    ):
        raise ValueError(
            f"{parameter_name} is a malformed sparse matrix: its indptr does not match its indices."
        )
    _check_index_range(matrix.indices[: indptr[-1]], minor_count, parameter_name)


def _check_index_range(indices: Array, size: int, parameter_name: str) -> None:
    # Read as unsigned, a negative index is too large, so one scan checks both bounds.
    if indices.size and indices.view(indices.dtype.str.replace("i", "u")).max() >= size:
        index = indices[(indices < 0) | (indices >= size)][0]
        raise ValueError(
            f"{parameter_name} is a malformed sparse matrix: index {index} is out of range for "
            f"size {size}."
        )
