"""The weights of the pairs of levels of two categorical columns."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from cgd._types import Array


class CrossTable(NamedTuple):
    """A CSR matrix in which a pair may repeat. Without `data`, each element is 1."""

    indptr: Array  # int64
    indices: Array  # int32
    data: Array | None
    column_count: int

    def to_sparse(self) -> Any:
        data = np.ones(len(self.indices)) if self.data is None else self.data
        shape = len(self.indptr) - 1, self.column_count
        matrix = sparse.csr_array((data, self.indices, self.indptr), shape, copy=True)
        matrix.sum_duplicates()
        return matrix


def convert_to_cross_table(matrix: Any) -> CrossTable:
    matrix = sparse.csr_array(matrix)
    indptr, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32)
    return CrossTable(indptr, indices, matrix.data, matrix.shape[1])


def convert_to_matrix(table: CrossTable | Array) -> Any:
    return table.to_sparse() if isinstance(table, CrossTable) else table
