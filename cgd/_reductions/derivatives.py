"""A linear model's loss and gradient over all rows."""

from dataclasses import dataclass

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis
from cgd._data.dataset import Dataset
from cgd._losses import SQUARED_ERROR, Loss
from cgd._types import Array

type Derivatives = tuple[Array, Array]


class DerivativeSum:
    def merge_partials(
        self, backend: Backend, left: Derivatives, right: Derivatives
    ) -> Derivatives:
        return left[0] + right[0], left[1] + right[1]


@dataclass(frozen=True)
class LossGradient(DerivativeSum):
    """See Backend.compute_loss_gradient."""

    loss: Loss
    coefficients: Array
    shift: Array | None
    uses_targets: bool = True

    def compute_partial(self, backend: Backend, dataset: Dataset) -> Derivatives:
        dataset = dataset if self.uses_targets else dataset.with_targets(None)
        return backend.compute_loss_gradient(dataset, self.loss, self.coefficients, self.shift)


@dataclass(frozen=True)
class CompensatedGradient(DerivativeSum):
    """See Backend.compute_compensated_gradient."""

    basis: Basis
    high: Array
    low: Array

    def compute_partial(self, backend: Backend, dataset: Dataset) -> Derivatives:
        return backend.compute_compensated_gradient(dataset, self.basis, self.high, self.low)


def sum_loss(loss: Loss, coefficients: Array, backend: Backend, dataset: Dataset) -> float:
    return sum(backend.compute_loss(dataset, loss, coefficients).tolist())


def compute_mean_loss(backend: Backend, dataset: Dataset, loss: Loss, coefficients: Array) -> float:
    return sum_loss(loss, coefficients, backend, dataset) / dataset.total_weight


def check_finite_rows(backend: Backend, dataset: Dataset) -> None:
    """Raise for NaN and infinity in one fast pass, before work that would not detect them."""
    if dataset.X.is_sparse and dataset.X.stored_count < dataset.column_count:
        return dataset.check_finite()
    zeros = np.zeros((max(1, dataset.output_count), dataset.column_count + 1))
    if not np.isfinite(backend.compute_loss(dataset, SQUARED_ERROR, zeros)).all():
        dataset.raise_nonfinite_error()
