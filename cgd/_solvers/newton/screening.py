"""Bounds, by the Cauchy-Schwarz inequality, on the gradients of the columns that are 0."""

import math
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._losses import Loss
from cgd._reductions.moments import Moments
from cgd._solvers.newton.objective import SmoothObjective
from cgd._types import Array


class ColumnSet(NamedTuple):
    """An objective, with each of its columns' statistics."""

    objective: SmoothObjective
    means: Array
    norms: Array  # root mean squares, about the means if there is an intercept
    densities: Array

    def take(self, indices: Array) -> ColumnSet:
        densities, row_count = self.densities[indices], self.objective.overview.row_count
        objective = self.objective.take_columns(indices, int(densities.sum() * row_count))
        return ColumnSet(objective, self.means[indices], self.norms[indices], densities)


def create_column_set(objective: SmoothObjective, moments: Moments) -> ColumnSet:
    norms = np.sqrt(moments.compute_mean_squares(objective.fit_intercept))
    densities = np.broadcast_to(moments.get_column_density(), len(norms))
    return ColumnSet(objective, moments.mean, norms, densities)


def find_candidates(columns: ColumnSet, l1: float, constant_loss: float) -> Array:
    """Return the columns that can be non-zero in the solution at `l1` or any larger penalty."""
    objective = columns.objective
    limits = columns.norms * objective.loss.bound_slopes(max(constant_loss, 0))
    thresholds = objective.penalty._replace(l1=l1).column_thresholds
    return np.flatnonzero((columns.norms > 0) & (limits >= thresholds * (1 - 1e-9)))


def measure_slope_change(
    loss: Loss, points: tuple[Array, Array], backend: Backend, dataset: Dataset
) -> float:
    """Return the root mean square change of the rows' derivatives, for the output with the most."""
    raws = (dataset.add_offset(backend.predict(dataset.X, point)[0]) for point in points)
    before, after = (loss.compute_scores(raw, dataset.targets)[0] for raw in raws)
    squares = np.einsum("i,ik->k", dataset.get_weights(), (after - before) ** 2)
    return math.sqrt(squares.max() / dataset.total_weight)
