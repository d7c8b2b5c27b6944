"""The first pass of Newton's method."""

from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._losses import Loss
from cgd._types import Array

SAMPLE_ROWS = 31
MAX_UNSHIFTED_CENTER = 100  # in median absolute deviations


class Overview(NamedTuple):
    """What a solver needs before its first pass. Medians, unlike means, ignore outlying rows."""

    row_count: int  # of positive weight
    stored_count: int
    total_weight: float
    target_sums: Array
    center: Array  # of each numeric column
    shift: Array  # the center, where a pass must subtract it to keep its digits


class OverviewReduction(NamedTuple):
    loss: Loss

    def compute_partial(self, backend: Backend, dataset: Dataset) -> Overview:
        y, weights = dataset.targets, dataset.sample_weight
        self.loss.check_targets(y)
        with np.errstate(all="ignore"):
            sums = self.loss.sum_targets(y, weights, dataset.offset)
            numeric = dataset.split_levels()[0] if dataset.X.level_count else dataset
            numeric.X.canonicalize()
            sample = numeric.with_targets(None).sample_rows(SAMPLE_ROWS)
            center = sample.estimate_column_medians(SAMPLE_ROWS)
            columns = np.flatnonzero(center)
            deviations = np.abs(sample.X.take_columns(columns).to_dense() - center[columns])
        deviations.sort(axis=0)
        median_deviation, shift = deviations[len(deviations) // 2], np.zeros(len(center))
        is_far = np.abs(center[columns]) > MAX_UNSHIFTED_CENTER * np.where(
            median_deviation > 0, median_deviation, 1
        )
        shift[columns[is_far]] = center[columns[is_far]]
        if not np.isfinite(sums.sum() + center.sum()):
            dataset.raise_nonfinite_error()
        counts = dataset.count_weighted_rows(), dataset.X.stored_count, dataset.total_weight
        return Overview(*counts, sums, center, shift)

    def merge_partials(self, backend: Backend, left: Overview, right: Overview) -> Overview:
        sums = (a + b for a, b in zip(left[:4], right[:4], strict=True))  # type: ignore[operator]
        return Overview(*sums, *max(left, right, key=lambda part: part.row_count)[4:])  # type: ignore[call-arg]
