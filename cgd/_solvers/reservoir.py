"""A bounded sample of a stream's rows, which detects an ordered stream and supplies its replay.

Stochastic steps follow the latest rows, so on sorted or time-ordered chunks they forget the earlier
ones. Once order is detected, each call trains on a sample of all rows seen instead of on its chunk.
The reservoir holds users' rows, so it is never pickled.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset, concatenate_datasets
from cgd._data.matrix import DenseMatrix, Matrix, create_sparse_matrix
from cgd._reductions.moments import Moments, compute_moments
from cgd._types import EPS, GOLDEN_RATIO, Array

FIT_CAPACITY = 1 << 17  # stored values that `fit` retains for a later `partial_fit`
SHUFFLED_CAPACITY = 1 << 20
ORDERED_CAPACITY = 1 << 24
MIN_CAPACITY_ROWS = 128
REPLAY_FACTOR = 8  # rows replayed for each row of a chunk
# A short stream has too few steps to converge, so its factor is this / seen_row_count.
SHORT_STREAM_ROWS = 50_000
MAX_SHORT_REPLAY_ROWS = 16_384
TEST_INTERVAL = 32  # order is tested when the reservoir has grown by 1 / TEST_INTERVAL
MIN_TEST_ROWS = 32
MIN_MOMENT_TEST_ROWS = 8
MAX_TEST_ROWS = 4096
MAX_TEST_COLUMNS = 256
Z_THRESHOLD = 5.5  # a shuffled stream exceeds it once in 25 million comparisons

type Predictor = Callable[[Dataset], Array]


class Block(NamedTuple):
    dataset: Dataset
    multiplicity: float  # rows of the stream that each row represents


class Reservoir(NamedTuple):
    """Immutable, so that a call that fails leaves the previous one valid."""

    tested: tuple[Block, ...] = ()
    untested: tuple[Block, ...] = ()  # added since the last test of order
    multiplicity: float = 1.0  # of new blocks
    seen_row_count: int = 0
    row_count: int = 0
    untested_row_count: int = 0
    stored_count: int = 0
    is_ordered: bool = False

    def add_chunk(self, chunk: Dataset, predict: Predictor | None, capacity: int = 0) -> Reservoir:
        """Return the reservoir with a sample of `chunk`. `predict` has not been trained on it."""
        capacity = capacity or (ORDERED_CAPACITY if self.is_ordered else SHUFFLED_CAPACITY)
        row_limit = max(MIN_CAPACITY_ROWS, capacity * chunk.row_count // _count_values(chunk))
        multiplicity = max(
            self.multiplicity, 2.0 ** math.ceil(math.log2(chunk.row_count / row_limit))
        )
        if predict and not self.is_ordered and self._is_test_due(chunk.row_count / multiplicity):
            if self._detect_order(chunk, predict):
                return self._replace(is_ordered=True, multiplicity=1.0).add_chunk(chunk, None)
            return self._append(chunk, multiplicity)._compact(capacity)
        result = self._append(chunk, multiplicity)
        is_full = result.stored_count > 2 * capacity
        return result._compact(capacity) if is_full or self.is_ordered or not predict else result

    def add_synthetic_history(
        self, moments: Moments | None, row_count: int, predict: Predictor
    ) -> Reservoir:
        """Represent `row_count` earlier rows, of which an ordered stream has lost its sample.

        Pickling drops it. The substitutes have the columns' moments and the model's targets.
        """
        if row_count <= self.seen_row_count or moments is None:
            return self
        missing_count = row_count - self.seen_row_count
        template = self.tested[0].dataset
        X = _synthesize_rows(moments, template.column_count, missing_count)
        dataset = Dataset(X, None, None, X.row_count, template.schema)
        weights = np.full(dataset.row_count, moments.total_weight / moments.row_count)
        dataset = dataset.with_targets(predict(dataset)).with_weights(weights)
        block = Block(dataset, missing_count / dataset.row_count)
        result = self._replace(tested=(block, *self.tested), seen_row_count=row_count)
        return result._compact(ORDERED_CAPACITY)

    def draw_replay(self, chunk_row_count: int) -> Dataset:
        """Return a uniform sample of the rows seen, to train on in place of the last chunk."""
        count = min(
            MAX_SHORT_REPLAY_ROWS, chunk_row_count * SHORT_STREAM_ROWS // self.seen_row_count
        )
        return self._draw_rows(
            max(count, min(REPLAY_FACTOR * chunk_row_count, self.seen_row_count))
        )

    def get_weighted_blocks(self) -> list[Dataset]:
        """Return the rows, weighted so that their sums estimate those of the whole stream."""
        return [
            dataset.with_weights(multiplicity * dataset.get_weights())
            for dataset, multiplicity in self.tested + self.untested
        ]

    def _append(self, chunk: Dataset, multiplicity: float) -> Reservoir:
        dataset = _subsample(chunk, 1 / multiplicity, self.seen_row_count)
        return Reservoir(
            self.tested,
            (*self.untested, Block(dataset, multiplicity)) if dataset.row_count else self.untested,
            self.multiplicity,
            self.seen_row_count + chunk.row_count,
            self.row_count + dataset.row_count,
            self.untested_row_count + dataset.row_count,
            self.stored_count + _count_values(dataset),
            self.is_ordered,
        )

    def _compact(self, capacity: int) -> Reservoir:
        """Merge blocks into logarithmically many, and subsample them to fit `capacity`."""
        blocks, multiplicity = [*self.tested, *self.untested], self.multiplicity
        while (
            sum(_count_values(block.dataset) for block in blocks) > capacity
            and sum(block.dataset.row_count for block in blocks) > 2 * MIN_CAPACITY_ROWS
        ):
            multiplicity = 2 * min(block.multiplicity for block in blocks)
            blocks = [
                Block(_subsample(block.dataset, 0.5, self.seen_row_count + index), multiplicity)
                if block.multiplicity < multiplicity
                else block
                for index, block in enumerate(blocks)
            ]
            blocks = [block for block in blocks if block.dataset.row_count]
        blocks = _merge_blocks(blocks)
        return self._replace(
            tested=tuple(blocks),
            untested=(),
            multiplicity=multiplicity,
            row_count=sum(block.dataset.row_count for block in blocks),
            untested_row_count=0,
            stored_count=sum(_count_values(block.dataset) for block in blocks),
        )

    def _draw_rows(self, row_count: int) -> Dataset:
        blocks = self.tested
        total = sum(block.dataset.row_count * block.multiplicity for block in blocks)
        fraction, datasets = row_count / total, []
        # Systematic sampling gives each block its exact share, and repeats rows only if it must.
        position = self.seen_row_count * GOLDEN_RATIO % 1
        for dataset, multiplicity in blocks:
            stop = position + dataset.row_count * multiplicity * fraction
            counters = np.arange(int(position), int(stop))
            if len(counters) == dataset.row_count:
                datasets.append(dataset)
            elif len(counters):
                offsets = (counters + self.seen_row_count * REPLAY_FACTOR) * GOLDEN_RATIO % 1
                datasets.append(dataset.take_rows((offsets * dataset.row_count).astype(np.intp)))
            position = stop
        return concatenate_datasets(datasets or [blocks[-1].dataset])

    def _is_test_due(self, new_row_count: float) -> bool:
        threshold = max(MIN_TEST_ROWS, self.row_count / TEST_INTERVAL)
        return self.untested_row_count + new_row_count >= threshold

    def _detect_order(self, chunk: Dataset, predict: Predictor) -> bool:
        """Compare equally many recent and earlier rows, by a z-test on each statistic's mean."""
        earlier_count = self.row_count - self.untested_row_count
        if earlier_count < MIN_TEST_ROWS:
            return False
        count = min(earlier_count, MAX_TEST_ROWS)
        chunk = chunk.sample_rows(count)
        recent = concatenate_datasets([*(block.dataset for block in self.untested), chunk])
        recent = recent.sample_rows(count)
        datasets = self._draw_rows(recent.row_count), recent
        with np.errstate(all="ignore"):
            earlier, later = (_compute_statistics(dataset, predict) for dataset in datasets)
            width = min(earlier.shape[1], later.shape[1])  # only one of them may be sparse
            earlier, later = earlier[:, :width], later[:, :width]
            deviation = np.concatenate([earlier, later]).std(axis=0)
            z = (earlier.mean(axis=0) - later.mean(axis=0)) / deviation
        # A constant statistic differs only by rounding.
        z = np.where(deviation > 1e-13 * np.abs(later[0]), z, 0)
        z /= math.sqrt(1 / len(earlier) + 1 / len(later))
        # The model has trained on the earlier rows, so a lower loss there shows nothing.
        return bool(max(z[0], np.abs(z[1:]).max()) > Z_THRESHOLD)


def have_different_means(previous: Moments, backend: Backend, chunk: Dataset) -> bool:
    """Apply a z-test to each column, for a stream whose earlier rows are not in the reservoir."""
    if min(previous.row_count, chunk.row_count) < MIN_MOMENT_TEST_ROWS:
        return False
    current, count = compute_moments(backend, chunk), len(previous.mean)
    variance = np.maximum(previous.variance, current.variance[:count])
    limits = Z_THRESHOLD * np.sqrt(variance * (1 / previous.row_count + 1 / chunk.row_count))
    return bool(
        (
            np.abs(current.mean[:count] - previous.mean) > limits + EPS * 4 * np.abs(previous.mean)
        ).any()
    )


EMPTY_RESERVOIR = Reservoir()


def _compute_statistics(dataset: Dataset, predict: Predictor) -> Array:
    """Return each row's squared error, then its targets, predictions and some dense columns."""
    predictions = predict(dataset.with_targets(None))
    errors = np.square(dataset.targets - predictions).sum(axis=1, keepdims=True)
    parts = [errors, dataset.targets, predictions]
    if not dataset.X.is_sparse:
        parts.append(dataset.X.to_dense()[:, :: math.ceil(dataset.column_count / MAX_TEST_COLUMNS)])
    return np.concatenate(parts, axis=1, dtype=np.float64)


def _synthesize_rows(moments: Moments, column_count: int, max_row_count: int) -> Matrix:
    """Draw rows of independent columns with the means, variances and densities of `moments`."""
    capacity_rows = (
        SHUFFLED_CAPACITY * moments.row_count // (moments.stored_count + moments.row_count)
    )
    row_count = min(max_row_count, max(MIN_CAPACITY_ROWS, capacity_rows))
    generator = np.random.default_rng(moments.row_count)
    mean, deviation = moments.mean[:column_count], np.sqrt(moments.variance[:column_count])
    if moments.column_density is None:
        return DenseMatrix(generator.normal(mean, deviation, (row_count, column_count)))
    density = np.broadcast_to(moments.column_density, column_count).clip(0, 1)
    counts = generator.binomial(row_count, density)
    columns = np.repeat(np.arange(column_count), counts)
    # A stride that is coprime to row_count gives each column distinct rows.
    stride = next(n for n in itertools.count(row_count // 3 + 1) if math.gcd(n, row_count) == 1)
    starts = generator.integers(row_count, size=column_count)[columns]
    rows = (starts + stride * np.arange(len(columns))) % row_count
    means = mean[columns] / density[columns]
    squares = (mean**2 + deviation**2)[columns] / density[columns]
    values = generator.normal(means, np.sqrt(np.maximum(squares - means**2, 0)))
    return create_sparse_matrix(rows, columns, values, (row_count, column_count))


def _count_values(dataset: Dataset) -> int:
    return dataset.X.stored_count + dataset.row_count * (dataset.output_count + 1)


def _subsample(dataset: Dataset, fraction: float, offset: int) -> Dataset:
    """Copy an evenly spread `fraction` of the rows of positive weight."""
    indices, weights = np.arange(dataset.row_count), dataset.sample_weight
    if fraction < 1:
        count = int(dataset.row_count * fraction + offset * GOLDEN_RATIO % 1)
        indices = dataset.sample_row_indices(count)
        indices = (indices + offset) % dataset.row_count if weights is None else indices
    return dataset.take_rows(indices if weights is None else indices[weights[indices] > 0])


def _merge_blocks(blocks: list[Block]) -> list[Block]:
    """Concatenate blocks of equal multiplicity until their sizes fall geometrically."""
    merged = []
    for multiplicity in sorted({block.multiplicity for block in blocks}):
        datasets = [block.dataset for block in blocks if block.multiplicity == multiplicity]
        start, row_count = len(datasets) - 1, datasets[-1].row_count
        while start and datasets[start - 1].row_count <= 2 * row_count:
            start -= 1
            row_count += datasets[start].row_count
        datasets[start:] = [concatenate_datasets(datasets[start:])]
        merged += [Block(dataset, multiplicity) for dataset in datasets]
    return merged
