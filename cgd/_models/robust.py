"""Heteroskedasticity-consistent and cluster-robust covariances."""

import numpy as np

from cgd._data.encoding import Encoding
from cgd._exceptions import emit_warning
from cgd._models.inference import Inference, InverseHessian, RobustCovariance
from cgd._reductions.executor import Executor
from cgd._reductions.sandwich import (
    ClusterReduction,
    ClusterScores,
    RowScores,
    ScoreProducts,
    ScoreSource,
)
from cgd._solvers.direct.solver import LeastSquaresSolution
from cgd._types import Array

COVARIANCES = "classical", "HC0", "HC1", "HC2", "HC3", "cluster"
MAX_CLUSTER_ELEMENTS = 50_000_000  # of the sums, beyond which the levels' errors are omitted
MIN_CLUSTER_VARIANCE = 1e-14  # of the classical variance; less is rounding error
MIN_EXACT_VARIANCE = 1e-12  # of the classical variance, that rows of leverage 1 may contribute


def _compute_variances(inverse: InverseHessian, products: ScoreProducts) -> Array:
    raw, levels = inverse.raw_rows, slice(inverse.start, inverse.start + len(inverse.diagonal))
    variances = np.array([np.einsum("rj,rj->j", raw, matrix @ raw) for matrix in products.matrix])
    mixed = np.einsum("klr,rl->kl", products.level_products, raw[:, levels])
    variances[:, levels] += inverse.diagonal * (
        2 * mixed + inverse.diagonal * products.level_squares
    )
    return variances


def estimate_robust_covariance(
    executor: Executor, inference: Inference, solution: LeastSquaresSolution, method: str
) -> RobustCovariance:
    n, groups, has_levels, notes = inference.row_count, executor.dataset.groups, True, []
    inverse = inference.get_inverse_hessian()
    cluster_count = n if len(groups) == 2 else max((len(g.labels) for g in groups), default=0)
    if inverse.group_index is not None and cluster_count * len(inverse.rows) > MAX_CLUSTER_ELEMENTS:
        inverse, has_levels = inference.get_inverse_hessian(has_levels=False), False
        notes.append("The errors of the levels are not computed: there are too many clusters.")
    coefficients = solution.get_evaluated_coefficients()
    if inverse.basis and not solution.basis:  # a linear basis only centers the columns
        coefficients = coefficients.copy()
        coefficients[:, -1] += (
            coefficients[:, :-1] @ inverse.basis.center[: inverse.basis.monomials.count]
        )
    rows = np.vstack([coefficients, inverse.rows])
    source = ScoreSource(
        rows, inverse.basis, len(coefficients), inverse.group_index, inverse.diagonal
    )
    degrees = inference.degrees_of_freedom
    if method == "cluster":
        scores = executor.reduce(ClusterReduction(source))
        products, degrees = _combine_clusters(
            scores, inference, executor.dataset.schema.encoding, notes
        )
    else:
        products = executor.reduce(RowScores(source, {"HC2": 1, "HC3": 2}.get(method, 0)))
        if method == "HC1":
            products = products.add(products, n / degrees - 1 if degrees > 0 else np.nan)
        notes.append(f"Standard errors are heteroskedasticity-consistent ({method}).")
    variances = _compute_variances(inverse, products)
    matrices = products.matrix[: len(coefficients)]
    if method in ("HC2", "HC3"):
        variances, exact = variances[:-1], variances[-1]
        if not inference.has_level_errors:
            variances[:] = np.nan
            notes.append(f"{method} is undefined without the leverage of the levels. Use HC1.")
        elif (is_exact := exact > MIN_EXACT_VARIANCE * inverse.compute_norms() ** 2).any():
            variances[:, is_exact] = np.nan
            notes.append(
                f"{method} is undefined for the coefficients that rows of leverage 1 determine."
            )
    classical = inference.variance[:, None] * inverse.compute_norms() ** 2
    if groups and (is_zero := np.abs(variances) < MIN_CLUSTER_VARIANCE * classical).any():
        notes.append("Errors are undefined for coefficients whose scores sum to 0 in each cluster.")
    if len(groups) == 2:
        _clip_eigenvalues(inference, inverse, matrices, variances, notes)
    if groups:
        variances[is_zero] = np.nan
    variances[:, inference.find_omitted(has_levels)] = np.nan
    variances = (
        variances.clip(0)
        if degrees > 0 and inference.degrees_of_freedom > 0
        else variances * np.nan
    )
    return RobustCovariance(variances, matrices, degrees, notes)


def _combine_clusters(
    scores: ClusterScores, inference: Inference, encoding: Encoding | None, notes: list[str]
) -> tuple[ScoreProducts, int]:
    """Return V₁, or V₁ + V₂ - V₁₂, with small-sample factors, and the degrees of freedom."""
    n, parameter_count = inference.row_count, inference.row_count - inference.degrees_of_freedom
    for group, *level_clusters in zip(
        encoding.groups if encoding else (), *scores.level_clusters, strict=True
    ):
        parameter_count -= (group.size - 1) * any(
            clusters is not None for clusters in level_clusters
        )
    parameter_count = max(
        parameter_count, inference.rank + inference.spans_constant() * bool(encoding)
    )
    counts = [int(np.count_nonzero(clustering.weights)) for clustering in scores.clusterings]
    total = None
    for sign, count, clustering in zip((1, 1, -1), counts, scores.clusterings, strict=False):
        factor = sign * count / max(1, count - 1) * (n - 1) / max(1, n - parameter_count)
        products = clustering.compute_products()
        total = total.add(products, factor) if total else products.add(products, factor - 1)
    notes.append(
        f"Standard errors are clustered, in {' and '.join(f'{c:,}' for c in counts[:2])} clusters."
    )
    if min(counts) < 2:
        notes.append("They are undefined, since they need at least 2 clusters.")
    assert total is not None
    return total, min(counts) - 1


def _clip_eigenvalues(
    inference: Inference,
    inverse: InverseHessian,
    matrices: Array,
    variances: Array,
    notes: list[str],
) -> None:
    """With levels, only the terms' block is clipped, and a level's negative variance is NaN."""
    has_levels = variances.shape[1] > inference.summary.term_count + 1
    directions = slice(inference.rank if has_levels else None)
    columns = slice(inference.summary.term_count if has_levels else None)
    raw, is_clipped = inverse.raw_rows[directions, columns], False
    for matrix, output_variances in zip(
        matrices[:, directions, directions], variances, strict=True
    ):
        eigenvalues = np.linalg.eigvalsh(matrix)
        if eigenvalues.min(initial=0) < -1e-12 * eigenvalues.max(initial=0):
            eigenvalues, eigenvectors = np.linalg.eigh(raw.T @ matrix @ raw)
            output_variances[columns], is_clipped = eigenvectors**2 @ eigenvalues.clip(0), True
    if is_clipped:
        notes.append("The two-way covariance had negative eigenvalues, which were clipped to 0.")
        emit_warning(notes[-1])
    if (variances < 0).any():
        variances[variances < 0] = np.nan
        notes.append("Errors are undefined for levels whose two-way variance is negative.")
