"""LAPACK wrappers.

Matrices of order up to SMALL_ORDER use single-threaded routines, because BLAS and OpenMP keep
separate pools of spinning threads, and a switch between them stalls for milliseconds. Larger ones
run on a worker thread so that KeyboardInterrupt is delivered.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
lazy from scipy.linalg import blas, lapack

from cgd._types import Array

SMALL_ORDER = 600
MAX_VECTOR_SOLVES = 64
MAX_UNTHREADED_SOLVE_SIZE = 1024  # from which OpenBLAS shares a triangular solve among threads


def run_interruptibly[T, **P](
    shape: tuple[int, ...], function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call `function`, on a worker thread if a matrix of `shape` is large.

    Only the main thread receives signals, so any other thread calls `function` itself.
    """
    is_small = min(shape) ** 2 * max(shape) < SMALL_ORDER**3
    if is_small or threading.current_thread() is not threading.main_thread():
        return function(*args, **kwargs)
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=resolve_future, context=contextvars.copy_context()).start()
    except RuntimeError:  # the interpreter is shutting down, or the thread limit is reached
        return function(*args, **kwargs)
    return future.result()


def factorize_cholesky(matrix: Array) -> tuple[Array, float]:
    """Return upper R with RᵀR = matrix, and about 1 / ‖matrix⁻¹‖, or 0 if not positive definite.

    Only the upper triangle is read.
    """
    order = len(matrix)
    if order > SMALL_ORDER:
        try:  # unlike SciPy's, NumPy's releases the GIL
            factor, has_failed = np.linalg.cholesky(matrix.T).T, False
        except np.linalg.LinAlgError:
            factor, has_failed = matrix, True
    else:
        packed, has_failed = lapack.dpptrf(order, lapack.dtrttp(matrix)[0], overwrite_ap=True)
        factor = lapack.dtpttr(order, packed)[0]
    return factor, 0.0 if has_failed else lapack.dpocon(factor, 1.0)[0]


def solve_upper(R: Array, B: Array, is_transposed: bool = False) -> Array:
    """Return R⁻¹B, or R⁻ᵀB."""
    if B.size < MAX_UNTHREADED_SOLVE_SIZE or B.shape[1] > MAX_VECTOR_SOLVES:
        return blas.dtrsm(1.0, R, B, trans_a=is_transposed)
    R = np.asfortranarray(R)
    return np.array([blas.dtrsv(R, column, trans=is_transposed) for column in B.T]).T


def solve_cholesky(R: Array, B: Array) -> Array:
    """Return (RᵀR)⁻¹B."""
    return solve_upper(R, solve_upper(R, B, is_transposed=True))


def invert_scaled(matrix: Array, scale: Array) -> tuple[Callable[[Array], Array], float]:
    """Factorize `matrix` in place, with its rows and columns times `scale`.

    Return the product with its inverse, in which a coordinate of scale 0 gets 0, and the
    reciprocal condition from `factorize_cholesky`.
    """
    column = scale[:, None]
    matrix *= scale
    matrix *= column
    add_to_diagonal(matrix, scale == 0)
    factor, reciprocal_condition = factorize_cholesky(matrix)
    return (lambda B: column * solve_cholesky(factor, column * B)), reciprocal_condition


def add_to_diagonal(matrix: Array, values: Array | float) -> None:
    np.einsum("jj->j", matrix)[:] += values


def compute_row_dots(a: Array, b: Array) -> Array:
    """Avoid BLAS, whose threads would contend with OpenMP's and affect the rounding."""
    return np.einsum("kj,kj->k", a, b)


def compute_inverse_sqrt(values: Array) -> Array:
    """Return 1 / √values, and 0 for 0, so that a constant column is ignored."""
    roots = np.sqrt(values)
    return np.divide(1, roots, out=roots, where=roots > 0)
