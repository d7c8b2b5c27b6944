"""A sparse design's Gram matrix, stored so that it is factorized only if a summary is needed."""

import math
from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, choose_basis
from cgd._data.dataset import Dataset
from cgd._data.matrix import create_sparse_matrix
from cgd._data.schema import FeatureSchema
from cgd._reductions.qr.gram import CenteredGram, split_gram, subtract_means
from cgd._reductions.qr.reduction import MAX_REFINED_CONDITION, QRReduction, sum_log_weights
from cgd._reductions.qr.rounding import measure_rounding
from cgd._reductions.qr.summary import QRSummary
from cgd._types import Array


class PackedGram(NamedTuple):
    basis: Basis
    is_centered: bool
    row_count: int  # of positive weight
    triangle: Array  # the lower one, packed by rows
    rounding_statistics: Array | None
    log_weight_sum: float

    @np.errstate(all="ignore")
    def factorize(self, backend: Backend) -> QRSummary:
        basis, width, p = self.basis, self.basis.width, self.basis.monomials.count
        gram, is_lower = np.empty((width, width)), np.tri(width, dtype=bool)
        gram[is_lower] = gram.T[is_lower] = self.triangle
        matrix, squares, sums, weight = split_gram(gram, p)
        means, diagonal = subtract_means(matrix, squares, sums, self.is_centered / weight)
        no_elements = np.zeros(0, np.intp)
        X = create_sparse_matrix(no_elements, no_elements, no_elements, (self.row_count, p))
        counts = Dataset(X, None, None, weight, FeatureSchema(p))
        centered = CenteredGram(
            backend, counts, basis, self.is_centered, means, matrix, diagonal, sums
        )
        # An infinite penalty selects the pivoted factorization that needs no rows.
        summary = centered.factorize(MAX_REFINED_CONDITION, math.inf, may_whiten=False)
        assert summary is not None
        return summary._replace(
            rounding_statistics=self.rounding_statistics, log_weight_sum=self.log_weight_sum
        )


def compute_packed_gram(backend: Backend, dataset: Dataset, reduction: QRReduction) -> PackedGram:
    basis = choose_basis(dataset, reduction.monomials, reduction.fit_intercept)
    triangle = backend.compute_packed_gram(dataset, basis)
    if triangle is None:
        triangle = backend.compute_gram(dataset, basis)[np.tri(basis.width, dtype=bool)]
    statistics = measure_rounding(backend, dataset), sum_log_weights(dataset)
    row_count = dataset.count_weighted_rows()
    return PackedGram(basis, reduction.fit_intercept, row_count, triangle, *statistics)
