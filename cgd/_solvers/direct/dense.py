"""Least squares on a small dense matrix A, by the method that suits its shape and condition.

`errors` is the relative rounding error of each column of A.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
lazy from scipy import linalg

from cgd._linalg import add_to_diagonal, invert_scaled, solve_cholesky, solve_upper
from cgd._types import Array

MAX_NORMAL_CONDITION = 1e5  # up to which a product AᵀA or AAᵀ may be formed

type Operator = Callable[[Array], Array]


@dataclass(slots=True)
class DenseSolution:
    x: Array
    rank: int
    condition: float  # an estimate for A
    apply_inverse: Operator | None  # multiplies by the pseudo-inverse of AᵀA
    penalty_product: Array | None = None  # P x of a ridge solution, computed without cancellation


def solve_triangular(A: Array, z: Array, errors: Array) -> DenseSolution | None:
    """Return None unless A, whose columns have norm 1, is clearly of full rank."""
    reciprocal_condition = linalg.lapack.dtrcon(A)[0]
    if not reciprocal_condition > 4 * errors.max() * len(A) ** 0.5:
        return None
    x = solve_upper(A, z)
    return DenseSolution(x, len(A), 1 / reciprocal_condition, lambda g: solve_cholesky(A, g))


def _invert_if_well_conditioned(matrix: Array) -> tuple[Operator, float] | None:
    """Return the inverse and the square root of its condition. `matrix` is overwritten."""
    solve, reciprocal_condition = invert_scaled(matrix, 1 / np.sqrt(matrix.diagonal()))
    if not reciprocal_condition * MAX_NORMAL_CONDITION > 1:
        return None
    return solve, reciprocal_condition**-0.5


def solve_underdetermined(A: Array, z: Array, errors: Array) -> DenseSolution | None:
    """Return the solution of minimum norm, if the rows of A are clearly independent."""
    products = A @ A.T
    min_norm = products.diagonal().min() ** 0.5
    inverse = _invert_if_well_conditioned(products) if min_norm > 0 else None
    if inverse is None or min_norm < 4 * inverse[1] * errors.max():
        return None
    solve, condition = inverse[0], inverse[1] / min(1, min_norm)
    x = A.T @ solve(z)
    x += A.T @ solve(z - A @ x)
    return DenseSolution(x, len(A), condition, lambda g: A.T @ solve(solve(A @ g)))


def compute_truncated_svd(
    A: Array, errors: Array, propagate_rounding: Operator | None = None
) -> tuple[Array, Array, Array]:
    """Return the thin SVD, without the directions that the columns' errors could explain.

    `propagate_rounding(Vt)` is the further error of A v, for each row v, due to rounded inputs.
    """
    if A.size == 0:
        return np.zeros((len(A), 0)), np.zeros(0), np.zeros((0, A.shape[1]))
    U, sigma, Vt = np.linalg.svd(A, full_matrices=False)
    thresholds = np.sqrt(Vt**2 @ errors**2) + errors.min() * sigma[0]
    is_kept = sigma > (thresholds + propagate_rounding(Vt) if propagate_rounding else thresholds)
    return U[:, is_kept], sigma[is_kept], Vt[is_kept]


def solve_by_svd(U: Array, sigma: Array, Vt: Array, z: Array) -> DenseSolution:
    W, condition = Vt.T / sigma, sigma[0] / sigma[-1] if len(sigma) else 1.0
    return DenseSolution(W @ (U.T @ z), len(sigma), condition, lambda g: W @ (W.T @ g))


def _factorize_stiff_qr(matrix: Array) -> tuple[Array, Array, Array]:
    """Sorting rows and pivoting columns keeps QR accurate on rows of very different norms."""
    rows = np.argsort(-np.abs(matrix).max(axis=1))
    Q, R, columns = linalg.qr(matrix[rows], mode="economic", pivoting=True, check_finite=False)
    return Q[np.argsort(rows)], R, columns


def solve_ridge(A: Array, z: Array, errors: Array, penalty: Array) -> DenseSolution:
    """Minimize ‖A x - z‖² + ‖P x‖², where `penalty` is P or its diagonal."""
    normal = A.T @ A
    if penalty.ndim == 1:
        add_to_diagonal(normal, penalty**2)
    else:
        normal += penalty.T @ penalty
    if inverse := _invert_if_well_conditioned(normal):
        return DenseSolution(inverse[0](A.T @ z), A.shape[1], inverse[1], inverse[0])
    U, sigma, Vt = compute_truncated_svd(A, errors)
    penalty = np.diag(penalty) if penalty.ndim == 1 else penalty
    solution = _solve_stacked(sigma[:, None] * Vt, U.T @ z, penalty)
    assert solution.penalty_product is not None
    if is_sensitive_to_rounding(A, z, errors, solution.x, solution.penalty_product):
        return _solve_stacked(A, z, penalty, np.diag(errors))
    return solution


def is_sensitive_to_rounding(A: Array, z: Array, errors: Array, x: Array, Px: Array) -> bool:
    """Return whether the rounding error of A x is significant in the ridge objective.

    The remedy is to add that error, ‖errors * x‖², to the objective.
    """
    objective, target_norms = np.hypot.reduce(np.concatenate([A @ x - z, Px])), np.hypot.reduce(z)
    tolerance = (1e-3 * objective).clip(1e-6 * target_norms, 1e-3 * target_norms)
    return not (np.hypot.reduce(errors[:, None] * x) <= tolerance).all()


def _solve_stacked(A: Array, z: Array, *penalties: Array) -> DenseSolution:
    """Minimize ‖A x - z‖² plus ‖P x‖² for each P of `penalties`."""
    Q, R, columns = _factorize_stiff_qr(np.concatenate([A, *penalties]))
    order, condition, projection = np.argsort(columns), abs(R[0, 0] / R[-1, -1]), Q[: len(A)].T @ z
    x, Px = solve_upper(R, projection)[order], Q[len(A) : len(A) + len(penalties[0])] @ projection
    return DenseSolution(x, len(x), condition, lambda g: solve_cholesky(R, g[columns])[order], Px)


def solve_wide_ridge(A: Array, z: Array) -> Array:
    """Minimize ‖A x - z‖² + ‖x‖², as the solution of minimum norm of [A I] [x; r] = z."""
    products = A @ A.T
    add_to_diagonal(products, 1)
    if inverse := _invert_if_well_conditioned(products):
        return A.T @ inverse[0](z)
    Q, R, columns = _factorize_stiff_qr(np.concatenate([A.T, np.eye(len(A))]))
    return Q[: A.shape[1]] @ solve_upper(R, z[columns], is_transposed=True)
