"""A ridge model embedded in a ReLU regression network, using x = relu(x) - relu(-x).

The last two units for each output in every hidden layer are reserved for it. Their weights are
zero during training, so their gradients are zero too.
"""

from dataclasses import dataclass

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._data.dataset import Dataset
from cgd._data.matrix import DenseMatrix
from cgd._data.transforms import AffineTransform
from cgd._losses import SQUARED_ERROR, Loss
from cgd._types import Array

MAX_COLUMN_COUNT = 1000
MIN_UNITS_PER_OUTPUT = 20
BLOCK_ROW_COUNT = 2048
RELATIVE_PENALTIES = np.logspace(-12, 1, 40)  # times the largest eigenvalue


def supports_linear_path(layout: MLPLayout, loss: Loss) -> bool:
    column_count, *hidden_sizes, output_count = layout.sizes
    return (
        (layout.activation, loss) == ("relu", SQUARED_ERROR)
        and column_count <= MAX_COLUMN_COUNT
        and min(hidden_sizes, default=0) >= MIN_UNITS_PER_OUTPUT * output_count
    )


def reserve_units(layout: MLPLayout, parameters: Array) -> None:
    layers, unit_count = layout.split_layers(parameters), 2 * layout.sizes[-1]
    for layer in layers[:-1]:
        layer[:, -unit_count:] = 0
    for layer in layers[1:]:
        layer[-1 - unit_count : -1] = 0


def embed_linear_model(
    layout: MLPLayout, parameters: Array, linear: Array, fraction: float
) -> None:
    """Change the outputs to (1 - fraction) * network + fraction * linear, in place."""
    (first, *middle, last), output_count = layout.split_layers(parameters), layout.sizes[-1]
    unit_count, identity = 2 * output_count, np.eye(output_count)
    first[:, -unit_count:] = np.hstack([linear, -linear])
    for layer in middle:
        layer[-1 - unit_count : -1, -unit_count:] = np.eye(unit_count)
    last *= 1 - fraction
    last[-1 - unit_count : -1] = fraction * np.vstack([identity, -identity])


@dataclass
class RidgeProblem:
    gram: Array  # the weighted Gram matrix of [1, scaled X, y]
    column_count: int
    row_count: int

    @staticmethod
    def from_dataset(dataset: Dataset, transform: AffineTransform) -> RidgeProblem:
        gram = np.zeros((1 + dataset.column_count + dataset.output_count,) * 2)
        for start in range(0, dataset.row_count, BLOCK_ROW_COUNT):
            block = dataset.take_rows(slice(start, start + BLOCK_ROW_COUNT))
            X = DenseMatrix(block.X.to_dense()).shift_and_scale(*transform)
            design = np.hstack([np.ones((block.row_count, 1)), X, block.targets])
            design *= np.sqrt(block.get_weights())[:, None]
            gram += design.T @ design
        return RidgeProblem(gram, dataset.column_count, dataset.count_weighted_rows())

    def __add__(self, other: RidgeProblem) -> RidgeProblem:
        row_count = self.row_count + other.row_count
        return RidgeProblem(self.gram + other.gram, self.column_count, row_count)

    def solve(self) -> Array:
        """Return the coefficients, intercept last, at the penalty with the lowest GCV score."""
        d, means = self.column_count, self.gram[0, 1:] / self.gram[0, 0]
        covariance = self.gram[1:, 1:] / self.gram[0, 0] - np.outer(means, means)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance[:d, :d])
        eigenvalues, projections = eigenvalues.clip(0), eigenvectors.T @ covariance[:d, d:]
        inverses = 1 / (eigenvalues + RELATIVE_PENALTIES[:, None] * max(eigenvalues[-1], 1e-12))
        explained = (inverses * (2 - eigenvalues * inverses)) @ np.square(projections).sum(axis=1)
        residuals = np.maximum(np.trace(covariance[d:, d:]) - explained, 1e-14)
        # The factor 1.4 is the usual correction for GCV's tendency to underestimate the penalty.
        degrees_of_freedom = self.row_count - 1 - 1.4 * inverses @ eigenvalues
        best_index = np.argmin(residuals / degrees_of_freedom.clip(1e-9) ** 2)
        coefficients = eigenvectors @ (inverses[best_index, :, None] * projections)
        return np.vstack([coefficients, means[d:] - means[:d] @ coefficients])
