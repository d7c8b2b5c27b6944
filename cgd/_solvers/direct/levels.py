"""Least squares with levels: project them out, solve for the terms, and recover their effects."""

from typing import NamedTuple

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.encoding import Encoding
from cgd._reductions.levels import LevelSummary
from cgd._reductions.qr.summary import QRSummary, update_qr_factor
from cgd._solvers.direct.level_system import LevelSystem
from cgd._solvers.direct.solver import LeastSquaresSolution, solve_least_squares
from cgd._solvers.direct.system import ScaledSystem
from cgd._types import Array

MIN_LEVEL_WEIGHT = 1e-290  # forgetting would take it to 0
MIN_WITHIN_VARIANCE = 1e-12  # as a fraction of the total; the levels determine a term with less


class LevelFit(NamedTuple):
    solution: LeastSquaresSolution  # on [terms, levels, 1]
    system: LevelSystem
    within: QRSummary  # of [terms, y] after their regression on the levels
    term_solution: LeastSquaresSolution
    regressions: Array  # (level_count + 1, term_count + output_count): those regressions


def _project_levels(summary: LevelSummary, system: LevelSystem) -> tuple[QRSummary, Array]:
    """The terms are whitened first, so that their own condition number costs no digits."""
    dense, p = summary.dense, summary.dense.term_count
    scaled = ScaledSystem(dense._replace(rounding_statistics=None), keeps_products=True)
    U, sigma, Vt = scaled.compute_svd()
    rank = len(sigma)
    whitening = np.zeros((p, len(sigma)))
    inverse_whitening = np.zeros((len(sigma), p))
    whitening[scaled.active] = Vt.T / sigma / scaled.norms[:, None]
    inverse_whitening[:, scaled.active] = sigma[:, None] * Vt * scaled.norms
    z = U.T @ scaled.z
    norms = np.hypot.reduce(dense.factor[:, p:] - dense.factor[:, :p] @ (whitening @ z), initial=0)
    norms_or_one = np.where(norms > 0, norms, 1)
    sums = np.vstack([summary.sums[:, :-1] - summary.sums[:, -1:] * dense.means, 0 * dense.means])
    terms = np.einsum("lj,jr->lr", sums[:, :p], whitening, optimize=p > 16)
    residuals = (sums[:, p:] - np.einsum("lr,rk->lk", terms, z)) / norms_or_one
    x, products = system.solve(np.hstack([terms, residuals]))
    variances, Q = np.linalg.eigh(np.eye(rank) - products[:rank, :rank])
    roots = np.sqrt(variances[variances > MIN_WITHIN_VARIANCE])[:, None]
    Q = Q[:, variances > MIN_WITHIN_VARIANCE]
    projections = -(Q.T @ products[:rank, rank:]) / roots
    rows = np.zeros((len(roots) + 1, len(dense.means)), order="F")
    rows[:-1, :p] = roots * (Q.T @ inverse_whitening)
    rows[:-1, p:] = roots * (Q.T @ z) + projections * norms
    rows[-1, p:] = norms * np.sqrt(
        np.maximum(1 - products.diagonal()[rank:] - np.sum(projections**2, 0), 0)
    )
    rows[:, :p] *= np.sum(rows[:, :p] ** 2, axis=0) > MIN_WITHIN_VARIANCE * np.sum(
        inverse_whitening**2, axis=0
    )
    # With dependent terms the rows are not independent, so the errors of the projection matter.
    error = dense.relative_error + (len(roots) < rank) * 1e-10
    factor, counts = update_qr_factor(rows[:0], rows, p), (dense.row_count, dense.total_weight)
    within = QRSummary(
        dense.basis, False, *counts, 0 * dense.means, factor, error, dense.rounding_statistics
    )
    term_part = np.einsum(
        "lr,rj->lj", x[:, :rank], np.hstack([inverse_whitening, z]), optimize=p > 16
    )
    term_part[:, p:] += x[:, rank:] * norms_or_one
    return within, term_part


def solve_with_levels(
    backend: Backend, summary: LevelSummary, encoding: Encoding, l2: float
) -> LevelFit:
    dense, p = summary.dense, summary.dense.term_count
    weights = dense.total_weight * dense.is_centered, l2 * dense.total_weight
    level_weights = np.maximum(summary.sums[:, -1], MIN_LEVEL_WEIGHT)
    system = LevelSystem(backend, encoding.groups, level_weights, summary.tables, *weights)
    within, regressions = _project_levels(summary, system)
    terms = solve_least_squares(backend, within, l2)
    beta = terms.get_evaluated_coefficients()[:, :p]
    effects = regressions[:, p:].T - np.einsum("kj,lj->kl", beta, regressions[:, :p])
    effects[:, -1] += dense.means[p:] - beta @ dense.means[:p]

    def add_effects(coefficients: Array, fit_intercept: bool) -> Array:
        result = np.hstack([coefficients[:, :p], effects])
        result[:, -1] += coefficients[:, -1]
        encoding.normalize_effects(result, fit_intercept, is_penalized=l2 > 0)
        return result

    solution = terms._replace(
        coefficients=add_effects(terms.coefficients, summary.fit_intercept), rank=None
    )
    if terms.basis_coefficients is not None:
        solution = solution._replace(basis_coefficients=add_effects(terms.basis_coefficients, True))
    return LevelFit(solution, system, within, terms, regressions)
