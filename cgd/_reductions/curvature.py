"""The rows' curvatures: Hessians from them, and how far a step changes them."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, create_monomials
from cgd._data.dataset import Dataset
from cgd._losses import MULTINOMIAL_LOG_LOSS, Loss
from cgd._reductions.levels import CrossTables, add_tables, count_pairs
from cgd._types import Array

MIN_CURVATURE = 1e-200  # below which a row has no effect on a Hessian
# Under separation, the inverse of a class's smaller curvature would amplify the rounding errors of
# the other classes' gradients. These are relative to a row's mean, and to the largest such mean.
MIN_CLASS_CURVATURE, MIN_ROW_CURVATURE = 1e-11, 1e-16
SMALL_DRIFT = 0.3  # in the logarithm of a row's curvature
BLOCK_ELEMENTS = 1 << 18


def attach_curvatures(dataset: Dataset, loss: Loss, curvatures: Array) -> Dataset:
    """Return the rows weighted by their curvatures; for a softmax, with probabilities as y."""
    if loss is MULTINOMIAL_LOG_LOSS:
        return dataset._replace(y=curvatures.T, offset=None)
    weights = curvatures[0]
    return Dataset(dataset.X, None, weights, float(weights.sum()), *dataset[4:6])


def weight_by_curvature(
    loss: Loss, coefficients: Array, shift: Array | None, backend: Backend, dataset: Dataset
) -> Dataset:
    curvatures = np.empty((len(coefficients), dataset.row_count))
    backend.compute_loss_gradient(dataset, loss, coefficients, shift, curvatures)
    return attach_curvatures(dataset, loss, curvatures)


def convert_to_class_curvatures(backend: Backend, dataset: Dataset) -> Dataset:
    """Replace the probabilities in y by the diagonal of each row's softmax Hessian."""
    curvatures = 1 - dataset.targets
    curvatures *= dataset.targets
    means = curvatures.mean(axis=1, keepdims=True)
    curvatures += MIN_CLASS_CURVATURE * means
    curvatures[means[:, 0] < MIN_ROW_CURVATURE * means.max(initial=0)] = 0
    return dataset.with_targets(curvatures)


def weight_by_class(index: int | None, backend: Backend, dataset: Dataset) -> Dataset:
    """Apply one column of `convert_to_class_curvatures`, or the mean over the classes."""
    curvatures = dataset.targets.mean(axis=1) if index is None else dataset.targets[:, index]
    return dataset.with_targets(None).with_weights(dataset.get_weights() * curvatures)


class Gram(NamedTuple):
    """The blocks of Σ s z zᵀ for z = [numeric columns - center, 1, levels]."""

    numeric: Array
    level_sums: Array | None  # (level_count, numeric_count + 1)
    tables: CrossTables


class GramReduction(NamedTuple):
    center: Array

    def compute_partial(self, backend: Backend, dataset: Dataset) -> Gram:
        basis = Basis(create_monomials(len(self.center)), self.center, None)
        if len(self.center) == dataset.column_count:
            return Gram(backend.compute_gram(dataset, basis), None, {})
        numeric, levels = dataset.split_levels()
        sums = backend.sum_by_level(numeric, levels, basis)
        return Gram(backend.compute_gram(numeric, basis), sums, count_pairs(backend, dataset))

    def merge_partials(self, backend: Backend, left: Gram, right: Gram) -> Gram:
        sums = None if left.level_sums is None else left.level_sums + right.level_sums
        return Gram(left.numeric + right.numeric, sums, add_tables(left.tables, right.tables))


def compute_hessian_blocks(center: Array, backend: Backend, dataset: Dataset) -> Array:
    """Return shape (k, d + 1, k, d + 1), for rows that `attach_curvatures` has weighted."""
    basis, rows = Basis(create_monomials(len(center)), center, None), dataset.with_targets(None)
    if (p := dataset.y) is None:
        return backend.compute_gram(rows, basis)[None, :, None]
    hessian = np.zeros((p.shape[1], len(center) + 1) * 2)
    for a, b in itertools.combinations(range(p.shape[1]), 2):
        weights = dataset.get_weights() * p[:, a] * p[:, b]
        gram = backend.compute_gram(rows.with_weights(weights), basis)
        hessian[a, :, b] = hessian[b, :, a] = -gram
        hessian[a, :, a] += gram
        hessian[b, :, b] += gram
    return hessian


def iterate_row_blocks(dataset: Dataset, width: int) -> list[tuple[slice, Dataset]]:
    """Split the rows so that `width` numbers for each row of a block stay in cache."""
    step = max(256, BLOCK_ELEMENTS // width)
    if dataset.row_count <= step or (dataset.X.is_sparse and not dataset.X.is_columnar):
        return [(slice(None), dataset)]  # a slice of CSR rows is a copy
    ranges = (slice(start, start + step) for start in range(0, dataset.row_count, step))
    return [(rows, dataset.take_rows(rows)) for rows in ranges]


@np.errstate(all="ignore")
def measure_steps(
    loss: Loss, mean_weight: float, steps: Array, backend: Backend, dataset: Dataset
) -> Array:
    """Return the largest `Loss.measure_changes` of a step, on the rows that have curvature.

    A second of `steps` is the drift since the curvatures were computed, which inflates the changes.
    The second result is the decrement, so inflated, of the rows that drifted beyond SMALL_DRIFT.
    """
    maximum, drifted_decrement, flat = 0.0, 0.0, steps.reshape(-1, steps.shape[2])
    for _, block in iterate_row_blocks(dataset, len(flat)):
        changes = backend.predict(block.X, flat)[0].reshape(-1, *steps.shape[:2])
        weights = block.get_weights()[:, None]
        if block.y is not None:
            changes -= np.einsum("isk,ik->is", changes, block.y)[:, :, None]
            weights = weights * block.y
        curvatures = weights if mean_weight == 1 else weights / mean_weight
        sizes, *drifts = (
            loss.measure_changes(np.abs(changes[:, i]), curvatures) for i in range(len(steps))
        )
        for drift in drifts:
            sizes *= math.exp(SMALL_DRIFT)
            rows = np.nonzero(drift > SMALL_DRIFT)
            factors = np.exp(drift[rows].clip(max=100))
            sizes[rows] *= factors
            drifted_decrement += np.sum(weights[rows] * changes[:, 0][rows] ** 2 * factors)
        if not curvatures.min() > MIN_CURVATURE:
            sizes[curvatures <= MIN_CURVATURE] = 0
        maximum = np.maximum(maximum, sizes.max())
    return np.array([maximum, drifted_decrement])


def merge_step_sizes(left: Array, right: Array) -> Array:
    return np.array([max(left[0], right[0]), left[1] + right[1]])
