"""The folds of a cross-validation, as a column of the data, and their summaries from one pass."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, Monomials
from cgd._data.dataset import Dataset
from cgd._data.matrix import BLOCK_ELEMENTS, DenseMatrix
from cgd._reductions.executor import Executor, Reduction
from cgd._types import Array, Data

MAX_REPETITIONS = 127  # of a row in one training set


@dataclass(frozen=True)
class Subset:
    """A transform that selects a fold's test or training rows, or without a fold, all rows."""

    fold: int | None = None
    is_test: bool = False

    def __call__(self, backend: Backend, dataset: Dataset) -> Dataset:
        if self.fold is None or dataset.fold_membership is None:
            return dataset
        membership = dataset.fold_membership[:, self.fold]
        counts = membership & 1 if self.is_test else membership >> 1
        rows = np.flatnonzero(counts != 0)
        if len(rows) and counts.max() == 1:
            if rows[-1] - rows[0] < len(rows):
                return dataset.take_rows(slice(rows[0], rows[-1] + 1))
            if 2 * len(rows) <= len(counts):
                return dataset.take_rows(rows, keeps_format=True)
        return dataset.with_weights(dataset.get_weights() * counts)


def encode_splits(splits: Iterable[tuple[Data, Data]], row_count: int) -> Array:
    """Return shape (row_count, fold_count): twice the row's count in training, plus 1 in test."""
    columns = []
    for fold, (training, test) in enumerate(splits):
        counts = [_count_rows(rows, row_count, fold) for rows in (training, test)]
        if counts[0].max() > MAX_REPETITIONS or counts[1].max() > 1:
            raise ValueError(
                f"Fold {fold} of cv repeats a test row, or a training row over {MAX_REPETITIONS} "
                "times. Use sample_weight."
            )
        columns.append(2 * counts[0].astype(np.uint8) + counts[1].astype(np.uint8))
    if not columns:
        raise ValueError("cv gives no folds. A generator is exhausted by one fit, so pass a list.")
    return np.array(columns).T


def _attach_membership(membership: Array, dataset: Dataset) -> Dataset:
    return dataset._replace(fold_membership=membership)


def attach_folds(executor: Executor, membership: Array) -> Executor:
    parts = (membership[rows.start : rows.stop] for rows in executor.get_row_ranges())
    return executor.map_partitions([functools.partial(_attach_membership, part) for part in parts])


def _count_rows(rows: Data, row_count: int, fold: int) -> Array:
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (row_count,):
        return rows
    if not rows.size:
        return np.zeros(row_count, np.uint8)
    if rows.dtype.kind not in "iu" or rows.ndim != 1 or rows.min() < 0 or rows.max() >= row_count:
        raise ValueError(f"Fold {fold} of cv must have row indices from 0 to {row_count - 1:,}.")
    counts = np.zeros(row_count, np.uint8)
    counts[rows] = 1
    return counts if np.count_nonzero(counts) == len(rows) else np.bincount(rows, None, row_count)


def is_partition(membership: Array) -> bool:
    """Return whether each row is a test row of one fold, and a training row of all the others."""
    test_counts = np.zeros(len(membership), np.int32)
    for column in membership.T:
        test_counts += column == 1
    return bool(membership.min() > 0 and membership.max() < 3 and (test_counts == 1).all())


def create_empty_fold_error(subset: Subset) -> ValueError:
    kind = "test" if subset.is_test else "training"
    return ValueError(
        f"Fold {subset.fold} of cv is empty: it has no {kind} row of positive weight."
    )


class SubsetWeights(NamedTuple):
    subsets: list[Subset]

    def compute_partial(self, backend: Backend, dataset: Dataset) -> Array:
        rows = dataset._replace(X=DenseMatrix(np.empty((dataset.row_count, 0))), y=None)
        return np.array([subset(backend, rows).total_weight for subset in self.subsets], float)

    def merge_partials(self, backend: Backend, left: Array, right: Array) -> Array:
        return left + right


class SubsetReduction[T](NamedTuple):
    """Gives each subset's result, None if it is empty, and Σ s [term ≠ 0] for `counted_terms`."""

    reduction: Reduction[T]
    subsets: list[Subset]
    counted_terms: Monomials | None

    def compute_partial(self, backend: Backend, dataset: Dataset) -> tuple[list[T | None], Array]:
        dataset.X.canonicalize()
        compute, parts = self.reduction.compute_partial, (s(backend, dataset) for s in self.subsets)
        try:
            results = [compute(backend, part) if part.total_weight else None for part in parts]
        except ValueError:  # it would count rows within a subset
            dataset.check_finite()
            raise
        terms = self.counted_terms
        return results, _sum_nonzero_weights(backend, dataset, terms) if terms else np.zeros(1)

    def merge_partials(
        self,
        backend: Backend,
        left: tuple[list[T | None], Array],
        right: tuple[list[T | None], Array],
    ) -> tuple[list[T | None], Array]:
        results = [
            b if a is None else a if b is None else self.reduction.merge_partials(backend, a, b)
            for a, b in zip(left[0], right[0], strict=True)
        ]
        return results, left[1] + right[1]


def _sum_nonzero_weights(backend: Backend, dataset: Dataset, terms: Monomials) -> Array:
    dataset, zeros = dataset.with_targets(None), np.zeros(terms.column_count)
    dataset = dataset.split_levels()[0] if dataset.X.level_count else dataset
    if terms.degree == 1:
        return backend.compute_moments(dataset.X, dataset.sample_weight, zeros)[4]
    basis, sums = Basis(terms, zeros, zeros + 1), np.zeros(terms.count)
    for start in range(0, dataset.row_count, step := max(16, BLOCK_ELEMENTS // terms.count)):
        block = dataset.take_rows(slice(start, start + step))
        is_nonzero = backend.compute_design(block, basis)[:, :-1] != 0
        sums += np.einsum("i,ij->j", block.get_weights(), is_nonzero)
    return sums
