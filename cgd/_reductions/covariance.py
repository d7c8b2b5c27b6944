"""The means and covariances of [terms, levels, y], which determine penalized least squares."""

from typing import NamedTuple

import numpy as np

from cgd._backends.cross_table import convert_to_matrix
from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, create_monomials
from cgd._data.dataset import Dataset
from cgd._data.encoding import Encoding
from cgd._data.matrix import DenseMatrix
from cgd._data.schema import FeatureSchema
from cgd._reductions.levels import LevelSummary, get_dense_summary
from cgd._reductions.qr.summary import QRSummary, change_basis, convert_values
from cgd._types import EPS, Array


class Covariance(NamedTuple):
    """In raw units. Elements between two outputs are meaningless."""

    column_count: int
    total_weight: float
    means: Array
    matrix: Array

    def merge(self, other: Covariance) -> Covariance:
        weight, difference = self.total_weight + other.total_weight, other.means - self.means
        a, b = self.total_weight / weight, other.total_weight / weight
        matrix = a * self.matrix + b * other.matrix + a * b * difference * difference[:, None]
        return Covariance(self.column_count, weight, self.means + b * difference, matrix)

    def compute_variances(self) -> Array:
        """A variance within the rounding error of the mean is zero."""
        variances = self.matrix.diagonal()
        return variances * (variances > (2 * EPS * self.means) ** 2)

    def compute_losses(self, backend: Backend, coefficients: Array) -> Array:
        """Return half the mean squared error, summed over the outputs, for each of several fits."""
        (count, output_count, _), d = coefficients.shape, self.column_count
        vectors = np.zeros((count, output_count, len(self.means) + 1))
        vectors[..., :d], vectors[..., d:-1] = coefficients[..., :d], -np.eye(output_count)
        flat = vectors.reshape(count * output_count, -1)
        squares = np.einsum(
            "jv,vj->v", backend.predict(DenseMatrix(self.matrix), flat)[0], flat[:, :-1]
        )
        biases = np.einsum("pkj,j->pk", vectors[..., :-1], self.means) + coefficients[..., -1]
        return (squares.reshape(biases.shape).clip(0) + biases**2).sum(axis=1) / 2


def create_raw_basis(basis: Basis) -> Basis:
    scale = None if basis.scale is None else np.ones_like(basis.scale)
    return Basis(basis.monomials, np.zeros_like(basis.center), scale)


def compute_covariance(
    backend: Backend, summary: QRSummary | LevelSummary, encoding: Encoding | None
) -> Covariance:
    dense = get_dense_summary(summary)
    raw, weight = change_basis(backend, dense, create_raw_basis(dense.basis)), dense.total_weight
    means, matrix = raw.means, _multiply_factor(backend, raw.factor) / weight
    if raw.uncentered_means is not None:
        means, squares = raw.uncentered_means, matrix.diagonal().copy()
        matrix -= means * means[:, None]
        is_constant = matrix.diagonal() < 64 * EPS * squares
        matrix[is_constant], matrix[:, is_constant] = 0, 0
    if not np.isfinite(matrix.trace()):
        raise ValueError("The raw terms overflow float64. Rescale X toward 1, or lower the degree.")
    if not isinstance(summary, LevelSummary) or encoding is None:
        return Covariance(raw.term_count, weight, means, matrix)
    p, fractions = raw.term_count, summary.sums[:, -1] / weight
    sums = summary.sums[:, :-1] / weight
    sums -= fractions[:, None] * (
        dense.means if dense.uncentered_means is None else dense.uncentered_means
    )
    cross = convert_values(backend, sums, 0 * fractions, dense.basis, raw.basis)
    levels = np.diag(fractions) - fractions * fractions[:, None]
    columns = {g.column_index: slice(g.start, g.start + g.size) for g in encoding.groups}
    for (i, j), table in summary.tables.items():
        table = convert_to_matrix(table)
        table = (table if isinstance(table, np.ndarray) else table.toarray()) / weight
        levels[columns[i], columns[j]] += table
        levels[columns[j], columns[i]] += table.T
    is_constant = levels.diagonal() < 64 * EPS * fractions
    levels[is_constant], levels[:, is_constant], cross[is_constant] = 0, 0, 0
    order = np.r_[:p, len(means) : len(means) + len(fractions), p : len(means)]
    matrix = np.block([[matrix, cross.T], [cross, levels]])[np.ix_(order, order)]
    return Covariance(p + len(fractions), weight, np.append(means, fractions)[order], matrix)


def _multiply_factor(backend: Backend, factor: Array) -> Array:
    """Return FᵀF by the Gram kernel, whose result does not depend on the thread count."""
    rows = Dataset(DenseMatrix(factor), None, None, len(factor), FeatureSchema(factor.shape[1]))
    basis = Basis(create_monomials(rows.column_count), np.zeros(rows.column_count), None)
    if not len(factor):
        return np.zeros((rows.column_count,) * 2)
    return backend.compute_gram(rows, basis)[:-1, :-1]
