"""Standard errors of multinomial logistic regression, relative to the first class."""

import functools
import itertools
import operator

import numpy as np

from cgd._backends.protocol import Backend
from cgd._data.basis import Basis, create_monomials
from cgd._data.dataset import Dataset
from cgd._linalg import compute_inverse_sqrt
from cgd._losses import MULTINOMIAL_LOG_LOSS
from cgd._models.glm import SoftmaxErrors
from cgd._reductions.curvature import compute_hessian_blocks
from cgd._reductions.executor import FunctionReduction
from cgd._reductions.prediction import predict_linear
from cgd._solvers.newton.objective import SmoothObjective
from cgd._types import Array

MAX_COEFFICIENTS = 2000
MIN_EIGENVALUE = 1e-12
MIN_NULL_FRACTION = 1e-6


def _sum_score_products(scores: Array, center: Array, backend: Backend, dataset: Dataset) -> Array:
    """Return the layout of `compute_hessian_blocks`, with zeros for the first class."""
    basis = Basis(create_monomials(len(center)), center, None)
    result = np.zeros((scores.shape[1], basis.width) * 2)
    for k, m in itertools.combinations_with_replacement(range(1, scores.shape[1]), 2):
        for sign in 1, -1:  # the Gram kernel takes no negative weights
            if (weights := np.maximum(sign * scores[:, k] * scores[:, m], 0)).any():
                result[k, :, m] += sign * backend.compute_gram(dataset.with_weights(weights), basis)
        result[m, :, k] = result[k, :, m]
    return result


def _sum_outer_products(
    coefficients: Array, center: Array, is_robust: bool, backend: Backend, dataset: Dataset
) -> Array:
    """Return the information matrix, and if `is_robust`, the sum of the scores' outer products."""
    raw = dataset.add_offset(predict_linear(backend, dataset, coefficients))
    p, (count, width) = MULTINOMIAL_LOG_LOSS.apply_inverse_link(raw), coefficients.shape
    results = [compute_hessian_blocks(center, backend, dataset.with_targets(p))]
    if is_robust:
        scores = (dataset.targets - p) * dataset.get_weights()[:, None]
        results.append(_sum_score_products(scores, center, backend, dataset.with_targets(None)))
    return np.array(results)[:, 1:, :, 1:].reshape(len(results), (count - 1) * width, -1)


def compute_softmax_errors(
    objective: SmoothObjective, coefficients: Array, covariance: str
) -> SoftmaxErrors | str:
    count, width = len(coefficients) - 1, coefficients.shape[1]
    if count * width > MAX_COEFFICIENTS:
        return f"With three classes or more, inference has a limit of {MAX_COEFFICIENTS:,} terms."
    center, encoding = np.zeros(width - 1), objective.executor.dataset.schema.encoding
    center[: len(objective.center)] = objective.center
    compute = functools.partial(
        _sum_outer_products, coefficients, center, covariance != "classical"
    )
    information, *score_products = objective.executor.reduce(
        FunctionReduction(compute, operator.add)
    )
    is_free = np.append(np.ones(width - 1, bool), objective.fit_intercept)
    for start in encoding.get_references(objective.fit_intercept) if encoding else ():
        is_free[len(objective.center) + start] = False
    scale = compute_inverse_sqrt(information.diagonal()) * np.tile(is_free, count)
    eigenvalues, vectors = np.linalg.eigh(information * scale * scale[:, None])
    is_kept = eigenvalues > MIN_EIGENVALUE
    is_null = (np.sum(vectors[:, ~is_kept] ** 2, axis=1) > MIN_NULL_FRACTION).reshape(count, width)
    root = vectors[:, is_kept] * scale[:, None] / np.sqrt(eigenvalues[is_kept])
    raw = root.reshape(count, width, -1).copy()
    raw[:, -1] -= np.einsum("j,kjr->kr", center, raw[:, :-1])
    centered = np.vstack([0 * raw[:1], raw]) - raw.sum(axis=0) / (count + 1)
    raw = np.vstack([raw, centered])
    variances = np.einsum(
        "kjr,kjr->kj", raw @ (root.T @ score_products[0] @ root) if score_products else raw, raw
    )
    n, rank = objective.overview.row_count, int(np.count_nonzero(is_kept))
    if covariance == "HC1":
        variances *= n / (n - rank) if n > rank else np.nan
    errors, is_undetermined = np.sqrt(variances.clip(0)), is_null.any(axis=0)
    return SoftmaxErrors(
        np.where(is_null, np.nan, errors[:count]),
        np.where(is_undetermined, np.nan, errors[count:]),
        is_undetermined & is_free,
        rank,
        n,
        covariance,
    )
