"""Inverses of one output's Hessian: Σ s [x, 1][x, 1]ᵀ / W plus the penalty.

Each maps a negative gradient, shape (output_count, column_count + 1), to a step.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import create_monomials
from cgd._data.dataset import Dataset
from cgd._linalg import add_to_diagonal, compute_inverse_sqrt, invert_scaled
from cgd._reductions.curvature import Gram, GramReduction
from cgd._reductions.executor import Executor
from cgd._reductions.qr.reduction import QRReduction
from cgd._reductions.qr.summary import update_qr_factor
from cgd._solvers.direct.level_system import LevelSystem
from cgd._solvers.direct.system import ScaledSystem
from cgd._solvers.newton.objective import SmoothObjective
from cgd._types import Array

MIN_RECIPROCAL_CONDITION = 1e-11  # of a Gram matrix; a QR factorization resolves the rest
MIN_EIGENVALUE = 1e-14  # with levels, relative to the columns' variances
MIN_RELATIVE_CURVATURE = 1e-40  # of a row or a level, relative to the sum


class Inverse(Protocol):
    @property
    def is_singular(self) -> bool: ...
    def apply(self, gradient: Array) -> Array: ...


class CenteredInverse(NamedTuple):
    """Centering the columns at their weighted means decouples the intercept."""

    means: Array  # of X - shift
    intercept_inverse: float  # 0 without an intercept
    solve_terms: Callable[[Array], Array]
    is_singular: bool = False

    def apply(self, gradient: Array) -> Array:
        step, intercept = np.empty(gradient.shape), gradient[:, -1]
        step[:, :-1] = terms = self.solve_terms(gradient[:, :-1] - intercept[:, None] * self.means)
        step[:, -1] = self.intercept_inverse * intercept - np.einsum("kj,j", terms, self.means)
        return step


def create_centered_inverse(
    objective: SmoothObjective,
    means: Array,
    weight: float,
    solve_terms: Callable[[Array], Array],
    is_singular: bool = False,
) -> CenteredInverse:
    """`means` are of the raw columns, and `weight` is Σ s."""
    if not objective.fit_intercept:
        return CenteredInverse(np.zeros(len(means)), 0.0, solve_terms, is_singular)
    means = means if objective.shift is None else means - objective.shift
    return CenteredInverse(means, objective.total_weight / weight, solve_terms, is_singular)


def invert_gram(
    objective: SmoothObjective, gram: Array, ridge: Array | float = 0.0
) -> CenteredInverse | None:
    """Return None if it is ill-conditioned."""
    weight, matrix = gram[-1, -1], gram[:-1, :-1] / objective.total_weight
    if not weight > 0:
        return None
    add_to_diagonal(matrix, objective.penalty.column_strengths + ridge)
    scale, means = compute_inverse_sqrt(matrix.diagonal()), gram[-1, :-1] / weight
    if objective.fit_intercept:
        matrix -= means[:, None] * (means * (weight / objective.total_weight))
    solve, reciprocal_condition = invert_scaled(matrix, scale)
    if not reciprocal_condition > MIN_RECIPROCAL_CONDITION:
        return None

    def solve_terms(gradient: Array) -> Array:
        return solve(gradient.T).T

    return create_centered_inverse(objective, objective.center + means, weight, solve_terms)


def drop_small_weights(backend: Backend, dataset: Dataset) -> Dataset:
    weights = dataset.get_weights()
    return dataset.with_weights(weights * (weights > MIN_RELATIVE_CURVATURE * dataset.total_weight))


def _prepare_for_qr(backend: Backend, dataset: Dataset) -> Dataset:
    return drop_small_weights(backend, dataset).with_targets(np.zeros((dataset.row_count, 1)))


def _invert_by_qr(objective: SmoothObjective, rows: Executor) -> CenteredInverse:
    """Directions that rounding could explain get no step, by the closed form's rule for rank."""
    d, weight = objective.column_count, objective.total_weight
    reduction = QRReduction(create_monomials(d), objective.fit_intercept, 0.0)
    summary = rows.map(_prepare_for_qr).reduce(reduction)
    if objective.penalty.l2:
        roots = np.zeros((d, d + 1), order="F")
        add_to_diagonal(roots[:, :d], np.sqrt(objective.penalty.column_strengths * weight))
        factor = update_qr_factor(summary.factor, roots, d)
        summary = summary._replace(factor=factor, rounding_statistics=None)
    system = ScaledSystem(summary)
    _, sigma, directions = system.compute_svd()
    root = np.zeros((len(sigma), d))
    root[:, system.active] = directions / sigma[:, None] / system.norms

    def solve_terms(gradient: Array) -> Array:
        return np.einsum("kr,rj", np.einsum("kj,rj->kr", gradient, root) * weight, root).T

    means = summary.basis.center[:d] + summary.means[:d]
    return create_centered_inverse(
        objective, means, summary.total_weight, solve_terms, len(sigma) < d
    )


class LevelInverse:
    """Eliminates the levels and the intercept, and then inverts the numeric columns' block."""

    is_singular = False

    def __init__(self, objective: SmoothObjective, gram: Gram) -> None:
        executor, (numeric, sums, tables) = objective.executor, gram
        encoding, p, weight = executor.dataset.schema.encoding, len(numeric) - 1, numeric[-1, -1]
        assert encoding is not None and sums is not None
        self.total_weight = total = objective.total_weight
        self.center = objective.center - (0 if objective.shift is None else objective.shift[:p])
        self.system = LevelSystem(
            executor.backend,
            encoding.groups,
            sums[:, -1] + MIN_RELATIVE_CURVATURE * weight,
            tables,
            weight * objective.fit_intercept,
            objective.penalty.l2 * total,
        )
        matrix = numeric[:p, :p].copy()
        strengths = np.broadcast_to(objective.penalty.column_strengths, objective.column_count)
        add_to_diagonal(matrix, strengths[:p] * total)
        scale = compute_inverse_sqrt(matrix.diagonal())
        cross = np.vstack([sums[:, :p], numeric[-1:, :p] * objective.fit_intercept]) * scale
        regressions, products = self.system.solve(cross)
        eigenvalues, eigenvectors = np.linalg.eigh(matrix * scale * scale[:, None] - products)
        self.root = eigenvectors * scale[:, None] / np.sqrt(eigenvalues.clip(MIN_EIGENVALUE))
        self.regressions = regressions * np.sqrt(matrix.diagonal())

    def apply(self, gradient: Array) -> Array:
        p, step = len(self.center), np.empty(gradient.shape)
        levels = gradient[:, p:].T
        terms = gradient[:, :p] - gradient[:, -1:] * self.center
        terms -= np.einsum("lk,lj->kj", levels, self.regressions)
        step[:, :p] = terms = np.einsum(
            "kr,jr->kj", np.einsum("kj,jr", terms, self.root), self.root
        )
        norms = np.sqrt(
            np.einsum("lk,lk,l->k", levels, levels, 1 / self.system.diagonal.clip(1e-300))
        )
        effects = self.system.solve(levels / np.where(norms > 0, norms, 1))[0] * norms
        step[:, p:] = effects.T - np.einsum("kj,lj->kl", terms, self.regressions)
        step[:, -1] -= np.einsum("kj,j", terms, self.center)
        return step * self.total_weight


def invert_hessian(
    objective: SmoothObjective, rows: Executor, may_fail: bool, gram: Gram | None = None
) -> Inverse | None:
    """Factorize the Gram matrix of `rows`. With `may_fail`, an ill-conditioned one gives None."""
    gram = gram or rows.reduce(GramReduction(objective.center))
    if not np.isfinite(gram.numeric.trace()):
        objective.executor.dataset.raise_nonfinite_error()
    if gram.level_sums is not None:
        return LevelInverse(objective, gram)
    inverse = invert_gram(objective, gram.numeric)
    if may_fail:  # a column that the rows lack would get no step
        is_missing = (gram.numeric.diagonal()[:-1] + objective.penalty.column_strengths) == 0
        return None if is_missing.any() else inverse
    return inverse or _invert_by_qr(objective, rows)
