"""The sufficient statistics of least squares with categorical columns."""

import itertools
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from cgd._backends.cross_table import CrossTable, convert_to_cross_table, convert_to_matrix
from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._data.dataset import Dataset
from cgd._data.encoding import Encoding, LevelGroup
from cgd._reductions.qr.reduction import QRReduction
from cgd._reductions.qr.summary import QRSummary, convert_values, merge_summaries
from cgd._types import Array

MAX_DENSE_PAIRS = 1 << 19

type CrossTables = dict[tuple[int, int], Array | CrossTable]


class LevelSummary(NamedTuple):
    dense: QRSummary  # of the numeric columns
    fit_intercept: bool  # `dense` is also centered if the levels span a constant
    sums: Array  # Σ s [terms, y - center, 1] for each level
    tables: CrossTables  # by the table's column indices. The one with more levels gives the rows.


type Summary = QRSummary | LevelSummary


def get_dense_summary(summary: Summary) -> QRSummary:
    return summary.dense if isinstance(summary, LevelSummary) else summary


def _orders_rows(a: LevelGroup, b: LevelGroup) -> bool:
    return (a.size, b.column_index) > (b.size, a.column_index)


def count_pairs(backend: Backend, dataset: Dataset) -> CrossTables:
    assert dataset.schema.encoding is not None
    groups, levels, tables = dataset.schema.encoding.groups, dataset.split_levels()[1], {}
    max_dense_size = min(MAX_DENSE_PAIRS, 4096 + 4 * dataset.row_count)
    for pair in itertools.combinations(range(len(groups)), 2):
        i, j = pair if _orders_rows(groups[pair[0]], groups[pair[1]]) else pair[::-1]
        is_dense = groups[i].size * groups[j].size <= max_dense_size
        table = backend.count_level_pairs(levels, dataset.sample_weight, i, j, is_dense)
        tables[groups[i].column_index, groups[j].column_index] = table
    return tables


def add_tables(left: CrossTables, right: CrossTables) -> CrossTables:
    tables = left | right
    for key in left.keys() & right.keys():
        total = convert_to_matrix(left[key]) + convert_to_matrix(right[key])
        tables[key] = total if isinstance(total, np.ndarray) else convert_to_cross_table(total)
    return tables


def convert_level_sums(backend: Backend, summary: LevelSummary, basis: Basis) -> Array:
    values, weights = summary.sums[:, :-1], summary.sums[:, -1]
    converted = convert_values(backend, values, weights, summary.dense.basis, basis)
    return np.column_stack([converted, weights])


class LevelReduction(NamedTuple):
    reduction: QRReduction

    def compute_partial(self, backend: Backend, dataset: Dataset) -> LevelSummary:
        assert dataset.schema.encoding is not None
        groups, (numeric, levels) = dataset.schema.encoding.groups, dataset.split_levels()
        spans_constant = not self.reduction.l2 and groups[0].is_complete
        reduction = self.reduction._replace(
            fit_intercept=self.reduction.fit_intercept or spans_constant
        )
        dense, tables = reduction.compute_partial(backend, numeric), count_pairs(backend, dataset)
        sums = backend.sum_by_level(numeric, levels, dense.basis)
        return LevelSummary(dense, self.reduction.fit_intercept, sums, tables)

    def merge_partials(
        self, backend: Backend, left: LevelSummary, right: LevelSummary
    ) -> LevelSummary:
        dense = merge_summaries(backend, left.dense, right.dense)
        sums = convert_level_sums(backend, left, dense.basis)
        sums += convert_level_sums(backend, right, dense.basis)
        return LevelSummary(dense, left.fit_intercept, sums, add_tables(left.tables, right.tables))


def reindex_levels(summary: LevelSummary, source: Encoding, target: Encoding) -> LevelSummary:
    """Return `summary` for an encoding that has more levels, or another order of them."""
    indices = target.map_levels(source)
    if len(indices) == target.level_count and np.array_equal(indices, np.arange(len(indices))):
        return summary
    sums = np.zeros((target.level_count, summary.sums.shape[1]))
    sums[indices] = summary.sums
    before, after = ({group.column_index: group for group in e.groups} for e in (source, target))
    tables: CrossTables = {}
    for key, table in summary.tables.items():
        pairs: Any = sparse.coo_array(convert_to_matrix(table))
        coordinates = [
            indices[before[j].start + c] - after[j].start
            for j, c in zip(key, pairs.coords, strict=True)
        ]
        pairs = sparse.coo_array((pairs.data, coordinates), [after[j].size for j in key])
        if not _orders_rows(after[key[0]], after[key[1]]):
            key, pairs = (key[1], key[0]), pairs.T
        is_dense = pairs.shape[0] * pairs.shape[1] <= MAX_DENSE_PAIRS
        tables[key] = pairs.toarray() if is_dense else convert_to_cross_table(pairs)
    return summary._replace(sums=sums, tables=tables)
