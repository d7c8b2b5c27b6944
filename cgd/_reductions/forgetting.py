"""Exponential forgetting: a row's weight halves with every `half_life` later rows."""

import functools
import math

import numpy as np

from cgd._backends.cross_table import CrossTable, convert_to_cross_table
from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._reductions.executor import Executor
from cgd._reductions.levels import LevelSummary, Summary, convert_level_sums, get_dense_summary
from cgd._reductions.qr.summary import change_basis, choose_recentered_basis
from cgd._types import Array

MIN_DECAY_FACTOR = 1e-200  # at which weights stop falling, so that they do not underflow
BLOCK_ROWS = 4096


@functools.lru_cache(maxsize=8)
def _compute_block_factors(half_life: float) -> Array:
    return 0.5 ** (np.arange(BLOCK_ROWS - 1, -1, -1) / half_life)


def decay_rows(dataset: Dataset, half_life: float, later_row_count: int = 0) -> Dataset:
    """A power for each row would cost more than the fit, so each block scales the same factors."""
    block_factors, row_count = _compute_block_factors(half_life), dataset.row_count
    if row_count > BLOCK_ROWS or later_row_count:
        block_ages = later_row_count + BLOCK_ROWS * np.arange(row_count // BLOCK_ROWS, -1, -1)
        block_factors = np.outer(0.5 ** (block_ages / half_life), block_factors).ravel()
    weights = np.maximum(block_factors[len(block_factors) - row_count :], MIN_DECAY_FACTOR)
    if dataset.sample_weight is not None:
        weights *= dataset.sample_weight
    return dataset.with_weights(weights)


def decay_partitions(executor: Executor, half_life: float) -> Executor:
    ranges, decay = executor.get_row_ranges(), functools.partial(decay_rows, half_life=half_life)
    return executor.map_partitions(
        [functools.partial(decay, later_row_count=ranges[-1].stop - rows.stop) for rows in ranges]
    )


def recenter_summary(backend: Backend, summary: Summary) -> Summary:
    """The center must follow a stream that drifts, or its first rows would never be forgotten."""
    if (basis := choose_recentered_basis(dense := get_dense_summary(summary))) is None:
        return summary
    dense = change_basis(backend, dense, basis)
    if not isinstance(summary, LevelSummary):
        return dense
    return summary._replace(dense=dense, sums=convert_level_sums(backend, summary, basis))


def decay_summary(summary: Summary, halving_count: float) -> Summary:
    """Return the summary of the same rows at lower weights."""
    dense = get_dense_summary(summary)
    factor = max(0.5**halving_count, min(1, MIN_DECAY_FACTOR / min(1, dense.total_weight)))
    squares = dense.target_sum_of_squares
    dense = dense._replace(
        total_weight=dense.total_weight * factor,
        factor=dense.factor * factor**0.5,
        relative_error=dense.relative_error * factor**0.5,  # so that it stays bounded
        log_weight_sum=math.nan,
        target_sum_of_squares=None if squares is None else squares * factor,
    )
    if not isinstance(summary, LevelSummary):
        return dense
    tables = {
        key: convert_to_cross_table(t.to_sparse() * factor)
        if isinstance(t, CrossTable)
        else t * factor
        for key, t in summary.tables.items()
    }
    return LevelSummary(dense, summary.fit_intercept, summary.sums * factor, tables)
