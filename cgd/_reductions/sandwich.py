"""The middle factor of a sandwich covariance, from each row's score or each cluster's sum.

The inverse Hessian is FᵀF + diag(D), where D is nonzero only for the levels of one column. A row's
score is its weighted residual times F x, and times the indicator of its level in that column.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._data.columnar import CodedColumn
from cgd._data.columns import BLOCK_ROWS, LabelColumn
from cgd._data.dataset import Dataset
from cgd._reductions.prediction import predict_linear
from cgd._types import Array

BLOCK_ELEMENTS = 1 << 18
MIN_RESIDUAL_LEVERAGE = 1e-10  # a row with a smaller 1 - h has leverage 1


class ScoreProducts(NamedTuple):
    """Sums of products of scores. The first axis is the output."""

    matrix: Array  # (outputs, r, r)
    level_products: Array  # (outputs, levels, r)
    level_squares: Array  # (outputs, levels)

    def add(self, other: ScoreProducts, factor: float = 1.0) -> ScoreProducts:
        return ScoreProducts(*(a + factor * b for a, b in zip(self, other, strict=True)))


class ScoreBlock(NamedTuple):
    rows: slice
    weights: Array
    residuals: Array  # (rows, outputs), times the weights
    directions: Array  # F x, shape (rows, r)
    levels: Array | None  # within the column of D


@dataclass(frozen=True)
class ScoreSource:
    coefficients: Array  # the model's rows, and then those of F
    basis: Basis | None
    output_count: int
    group_index: int | None  # of the column of D, unless the errors of levels are not needed
    diagonal: Array  # D, for the levels of that column

    @property
    def rank(self) -> int:
        return len(self.coefficients) - self.output_count

    def iterate_blocks(self, backend: Backend, dataset: Dataset) -> Iterator[ScoreBlock]:
        step, k = max(1024, BLOCK_ELEMENTS // len(self.coefficients)), self.output_count
        for start in range(0, dataset.row_count, step):
            block, levels = dataset.take_rows(rows := slice(start, start + step)), None
            values = predict_linear(backend, block, self.coefficients, self.basis)
            residuals, weights = block.targets - values[:, :k], block.get_weights()
            if block.sample_weight is not None:
                residuals *= weights[:, None]
            if self.group_index is not None:
                coded = block.split_levels()[1].coded[self.group_index]
                levels = coded.get_levels() - np.int32(coded.start)
                levels[levels < 0] = coded.size  # an extra level, which is discarded
            yield ScoreBlock(rows, weights, residuals, values[:, k:], levels)


@dataclass(frozen=True)
class RowScores:
    """Divides each squared score by (1 - h)^leverage_power.

    If that is positive, one more output has the Hessian of the rows of leverage 1.
    """

    source: ScoreSource
    leverage_power: int

    def compute_partial(self, backend: Backend, dataset: Dataset) -> ScoreProducts:
        source, size = self.source, len(self.source.diagonal)
        k, r = source.output_count + bool(self.leverage_power), source.rank
        matrix = np.zeros((k, r, r))
        products = np.zeros((k, size + 1, r))
        squares = np.zeros((k, size + 1))
        for _, weights, residuals, directions, levels in source.iterate_blocks(backend, dataset):
            multipliers = residuals.T**2
            if self.leverage_power:
                leverage = np.einsum("ij,ij->i", directions, directions)
                leverage += 0 if levels is None else np.append(source.diagonal, 0)[levels]
                remainder = 1 - weights * leverage
                is_exact = remainder < MIN_RESIDUAL_LEVERAGE
                multipliers /= np.where(is_exact, np.inf, remainder) ** self.leverage_power
                multipliers = np.vstack([multipliers, weights * is_exact])
            for output, multiplier in enumerate(np.ascontiguousarray(multipliers)):
                if multiplier.any():
                    weighted = directions * np.sqrt(multiplier)[:, None]
                    matrix[output] += weighted.T @ weighted
                if levels is not None:
                    backend.add_rows_by_code(products[output], levels, directions, multiplier)
                    np.add.at(squares[output], levels, multiplier)
        return ScoreProducts(matrix, products[:, :-1], squares[:, :-1])

    def merge_partials(
        self, backend: Backend, left: ScoreProducts, right: ScoreProducts
    ) -> ScoreProducts:
        return left.add(right)


class Clustering(NamedTuple):
    """The sums of the scores in each cluster."""

    keys: Array  # (clusters, 1 or 2): codes in the columns of `groups`
    weights: Array
    sums: Array  # (outputs, clusters, r)
    level_sums: list[Any]  # for each output, a sparse (clusters, levels) array

    def compute_products(self) -> ScoreProducts:
        products = np.array(
            [table.T @ sums for table, sums in zip(self.level_sums, self.sums, strict=True)]
        )
        squares = np.array([table.multiply(table).sum(axis=0) for table in self.level_sums])
        return ScoreProducts(
            np.einsum("kgi,kgj->kij", self.sums, self.sums, optimize=True), products, squares
        )

    def merge(self, other: Clustering) -> Clustering:
        keys, indices = np.unique(np.vstack([self.keys, other.keys]), axis=0, return_inverse=True)
        gather = sparse.csr_array((np.ones(len(indices)), (indices, np.arange(len(indices)))))
        sums = np.array([gather @ part for part in np.hstack([self.sums, other.sums])])
        tables = [
            gather @ sparse.vstack(pair)
            for pair in zip(self.level_sums, other.level_sums, strict=True)
        ]
        return Clustering(keys, gather @ np.append(self.weights, other.weights), sums, tables)


class ClusterScores(NamedTuple):
    labels: list[list[Hashable]]  # of each column of `groups`
    clusterings: list[Clustering]  # by each column, and then by their intersection
    # For each column of `groups` and each group of levels: every level's cluster, or -1 if it has
    # no rows. None if some level is in several clusters.
    level_clusters: list[list[Array | None]]


@dataclass(frozen=True)
class ClusterReduction:
    source: ScoreSource

    def compute_partial(self, backend: Backend, dataset: Dataset) -> ClusterScores:
        groups, source, size = dataset.groups, self.source, len(self.source.diagonal)
        codes, keys = [g.codes for g in groups], [np.arange(len(g.labels))[:, None] for g in groups]
        if len(groups) == 2:
            pairs = codes[0].astype(np.int64) * len(keys[1]) + codes[1]
            pairs, pair_codes = np.unique(pairs, return_inverse=True)
            codes = [*codes, pair_codes]
            keys = [*keys, np.column_stack(np.divmod(pairs, len(keys[1])))]
        k, weights = source.output_count, [np.zeros((len(key), 1)) for key in keys]
        sums = [np.zeros((k, len(key), source.rank)) for key in keys]
        tables = [[sparse.csr_array((len(key), size + 1))] * k for key in keys]
        for block in source.iterate_blocks(backend, dataset):
            for i, cluster_codes in enumerate(codes):
                clusters = cluster_codes[block.rows].astype(np.int32, copy=False)
                backend.add_rows_by_code(
                    weights[i], clusters, block.weights[:, None], block.weights > 0
                )
                for output, residuals in enumerate(np.ascontiguousarray(block.residuals.T)):
                    backend.add_rows_by_code(sums[i][output], clusters, block.directions, residuals)
                    if block.levels is not None:
                        shape = tables[i][output].shape
                        tables[i][output] = tables[i][output] + sparse.csr_array(
                            (residuals, (clusters, block.levels)), shape
                        )
        clusterings = [
            Clustering(key, weight[:, 0], total, [table[:, :size] for table in parts])
            for key, weight, total, parts in zip(keys, weights, sums, tables, strict=True)
        ]
        coded = dataset.split_levels()[1].coded if dataset.X.level_count else ()
        level_clusters = [
            [_find_level_clusters(c, group, dataset.sample_weight) for c in coded]
            for group in groups
        ]
        return ClusterScores([group.labels for group in groups], clusterings, level_clusters)

    def merge_partials(
        self, backend: Backend, left: ClusterScores, right: ClusterScores
    ) -> ClusterScores:
        labels, lookups = [], []
        for left_labels, right_labels in zip(left.labels, right.labels, strict=True):
            indices = {label: i for i, label in enumerate(left_labels)}
            lookups.append(
                np.array([*(indices.setdefault(a, len(indices)) for a in right_labels), -1])
            )
            labels.append(list(indices))
        clusterings = []
        for a, b, columns in zip(
            left.clusterings, right.clusterings, ([0], [1], [0, 1]), strict=False
        ):
            keys = np.column_stack([lookups[j][b.keys[:, i]] for i, j in enumerate(columns)])
            clusterings.append(a.merge(b._replace(keys=keys)))
        level_clusters = [
            [
                _merge_level_clusters(a, None if b is None else lookup[b])
                for a, b in zip(*pair, strict=True)
            ]
            for lookup, *pair in zip(
                lookups, left.level_clusters, right.level_clusters, strict=True
            )
        ]
        return ClusterScores(labels, clusterings, level_clusters)


def _merge_level_clusters(a: Array | None, b: Array | None) -> Array | None:
    if a is None or b is None or ((a != b) & (a >= 0) & (b >= 0)).any():
        return None
    return np.maximum(a, b)


def _find_level_clusters(
    coded: CodedColumn, group: LabelColumn, weights: Array | None
) -> Array | None:
    # The last is for rows without a level.
    level_clusters = np.full(coded.start + coded.size + 1, -1, np.int32)
    if coded.codes.__array_interface__ == group.codes.__array_interface__:
        level_clusters[coded.lookup[1:]] = np.arange(len(group.labels))
        return level_clusters[coded.start : -1]
    for start in range(0, len(group.codes), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        levels, clusters = coded.get_levels(rows), group.codes[rows]
        if weights is not None:
            levels, clusters = levels[weights[rows] > 0], clusters[weights[rows] > 0]
        is_new = level_clusters[levels] < 0
        level_clusters[levels[is_new]] = clusters[is_new]
        if (level_clusters[levels] != clusters).any():
            return None
    return level_clusters[coded.start : -1]
