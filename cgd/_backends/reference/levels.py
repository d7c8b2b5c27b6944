"""Sums over the levels of categorical columns, as products with their indicator matrix."""

import numpy as np
lazy from scipy.sparse import block_array, csgraph, diags_array

from cgd._backends.cross_table import CrossTable, convert_to_cross_table
from cgd._backends.reference.gram import compute_design
from cgd._data.basis import Basis
from cgd._data.columnar import ColumnarMatrix
from cgd._data.dataset import Dataset
from cgd._types import Array


@np.errstate(all="ignore")
def sum_by_level(numeric: Dataset, levels: ColumnarMatrix, basis: Basis) -> Array:
    design = compute_design(numeric, basis)
    return levels.array.T @ (design * design[:, -1:])


def count_level_pairs(
    levels: ColumnarMatrix, weights: Array | None, first: int, second: int, is_dense: bool
) -> Array | CrossTable:
    a, b = (
        levels.array[:, c.start : c.start + c.size]
        for c in (levels.coded[first], levels.coded[second])
    )
    table = a.T @ (b if weights is None else diags_array(weights.astype(float)) @ b)
    return table.toarray() if is_dense else convert_to_cross_table(table)


def multiply_cross_table(table: CrossTable, x: Array, is_transposed: bool) -> Array:
    return (table.to_sparse().T if is_transposed else table.to_sparse()) @ x


def count_components(table: CrossTable) -> int:
    matrix = table.to_sparse()
    return csgraph.connected_components(block_array([[None, matrix], [matrix.T, None]]))[0]


def add_rows_by_code(out: Array, codes: Array, values: Array, multipliers: Array) -> None:
    np.add.at(out, codes, values * multipliers[:, None])
