"""A wide sparse stream's model, whose updates and predictions cost only their stored elements."""

import functools
import threading
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend, SGDState
from cgd._data.dataset import Dataset
from cgd._data.schema import FeatureSchema
from cgd._data.transforms import AffineTransform
from cgd._models.linear import GradientDescentModel
from cgd._models.task import Task
from cgd._reductions.moments import Moments
from cgd._reductions.prediction import predict_linear
from cgd._solvers.history import TrainingHistory
from cgd._solvers.reservoir import Reservoir
from cgd._solvers.sgd import average_iterates
from cgd._types import Array

STATISTIC_COUNT = 7  # that precede a column's coefficients and iterate sums in its record
NORM_REFRESH_GROWTH = 1.02  # of the total weight
MIN_COLUMNS_PER_ELEMENT = 16  # for a prediction to gather its columns


class ColumnState(NamedTuple):
    """Of some columns, and of the intercept and the targets."""

    moments: Moments
    state: SGDState
    transform: AffineTransform

    def unscale_coefficients(self) -> Array:
        return self.transform.unscale_coefficients(average_iterates(self.state))


class ColumnStore:
    """One record for each column, as of the last chunk that stored it. It is updated in place.

    Later chunks add only zeros to a column's moments and leave its coefficients unchanged, so
    `gather` can bring any record up to date.
    """

    def __init__(self, full: ColumnState) -> None:
        output_count, width = full.state.coefficients.shape
        self.records = np.zeros((width - 1, STATISTIC_COUNT + 2 * output_count))
        self.lock, self.version, self.seen_column_count = threading.Lock(), 0, 0
        self.norm_cache = 0.0, 0.0, 0.0  # the total weight, l2 and the result
        self.scatter(np.arange(width - 1), full)

    def scatter(self, columns: Array, subset: ColumnState) -> int:
        """Return the new version. `columns` must include all the shifted ones."""
        (moments, state, (shift, scale)), d = subset, len(columns)
        k, density = len(state.coefficients), moments.get_column_density()
        fields = np.zeros((self.records.shape[1], d))
        fields[0], fields[1], fields[2] = moments.mean[:d], moments.variance[:d], density
        fields[3], fields[4] = moments.total_weight, state.iterate_weight_sum
        fields[5], fields[6] = shift, scale
        fields[STATISTIC_COUNT:-k] = state.coefficients[:, :d]
        fields[-k:] = 0 if state.iterate_sum is None else state.iterate_sum[:, :d]
        with self.lock:
            self.seen_column_count += int(np.count_nonzero(density > 0))
            self.seen_column_count -= int(np.count_nonzero(self.records[:, 2][columns] > 0))
            record_type = f"V{self.records.strides[0]}"  # copied whole, not element by element
            records = np.ascontiguousarray(fields.T).view(record_type)
            self.records.view(record_type).put(columns, records)
            self.latest, self.shifted_columns = subset, columns[fields[5] != 0]
            self.version += 1
            return self.version

    def gather(self, columns: Array | None = None) -> ColumnState:
        """Return the given columns, or all."""
        with self.lock:
            records = self.records if columns is None else self.records.take(columns, 0)
            (moments, state, _), fields = self.latest, np.array(records.T, order="C")
        mean, variance, density, weight, iterate_weight, shift, scale = fields[:STATISTIC_COUNT]
        k, iterate_sum = len(state.coefficients), None
        fraction, coef = weight / moments.total_weight, fields[STATISTIC_COUNT:-k]
        variance = fraction * (variance + (1 - fraction) * mean * mean)
        moments = replace(
            moments,
            mean=np.concatenate([fraction * mean, moments.mean[-k:]]),
            variance=np.concatenate([variance, moments.variance[-k:]]),
            column_density=fraction * density,
            nonzero_fraction=None,
        )
        if state.iterate_sum is not None:
            sums = fields[-k:] + coef * (state.iterate_weight_sum - iterate_weight)
            iterate_sum = np.concatenate([sums, state.iterate_sum[:, -1:]], axis=1)
        coefficients = np.concatenate([coef, state.coefficients[:, -1:]], axis=1)
        state = SGDState(
            coefficients, None, iterate_sum, state.step_count, state.iterate_weight_sum
        )
        return ColumnState(moments, state, AffineTransform(shift.copy(), scale.copy()))

    def compress_columns(self, dataset: Dataset) -> tuple[Array, Dataset]:
        """Return the columns that `dataset` stores or that are shifted, and its data in them."""
        columns, X = dataset.X.compress_columns(np.append(self.shifted_columns, 0))  # never empty
        return columns, dataset._replace(X=X)

    def estimate_omitted_norm(
        self, columns: Array, subset: Moments, chunk_weight: float, l2: float
    ) -> float:
        """Return the mean ‖x‖² of the columns outside `subset`, under `choose_transform`."""
        if not l2:
            return self.seen_column_count - int(np.count_nonzero(subset.get_column_density() > 0))
        total_weight = subset.total_weight + chunk_weight
        cached_weight, cached_l2, norm = self.norm_cache
        if l2 != cached_l2 or total_weight > NORM_REFRESH_GROWTH * cached_weight:
            mean, variance, density, weight = self.records.T[:4]
            squares = (mean * mean + variance) * density * (weight / total_weight) ** 2
            squares[columns] = 0
            norm = float((squares / (squares + l2)).sum())
            self.norm_cache = total_weight, l2, norm
        return norm


class SparseStreamModel(GradientDescentModel):
    """Computes its fields for all columns from `store` when they are first used.

    A model that a concurrent `partial_fit` has superseded then gets the newer, complete state.
    """

    store: ColumnStore
    version: int

    def __init__(
        self,
        schema: FeatureSchema,
        history: TrainingHistory,
        reservoir: Reservoir,
        store: ColumnStore,
        version: int,
        task: Task,
    ) -> None:
        self.__dict__.update(
            schema=schema,
            history=history,
            reservoir=reservoir,
            store=store,
            version=version,
            task=task,
        )

    @functools.cached_property
    def all_columns(self) -> ColumnState:
        return self.store.gather()

    coefficients = functools.cached_property(lambda self: self.all_columns.unscale_coefficients())
    moments = property(lambda self: self.all_columns.moments)
    state = property(lambda self: self.all_columns.state)
    transform = property(lambda self: self.all_columns.transform)

    def predict_raw(self, backend: Backend, dataset: Dataset) -> Array:
        X = dataset.X
        is_small = X.is_sparse and MIN_COLUMNS_PER_ELEMENT * X.stored_count < X.column_count
        if "all_columns" in self.__dict__ or not is_small:
            return super().predict_raw(backend, dataset)
        dataset.check_finite()
        while True:  # a concurrent update may change the shifted columns
            version = self.store.version
            columns, subset = self.store.compress_columns(dataset)
            coefficients = self.store.gather(columns).unscale_coefficients()
            if version == self.store.version:
                return predict_linear(backend, subset, coefficients)
