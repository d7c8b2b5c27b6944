# Factorization and substitution for small matrices. U is upper triangular and row-major.

from libc.math cimport sqrt

from microkernels cimport add_multiple
from platform cimport isize
from simd cimport real


cdef bint factorize_cholesky(real* A, isize p, isize width) noexcept nogil:
    """Replace the p rows of [A B] by [U U^-T B], where U^T U = A. Return whether A is positive definite."""
    cdef isize i, j
    cdef real* row
    cdef real scale
    for j in range(p):
        row = A + j * width
        if not row[j] > 0:
            return False
        scale = 1 / sqrt(row[j])
        for i in range(j, width):
            row[i] *= scale
        for i in range(j + 1, p):
            add_multiple(A + i * width + i, row + i, -row[i], width - i)
    return True


cdef inline void solve_transposed_upper(const real* U, isize p, isize stride, real* x) noexcept nogil:
    """Replace x by U^-T x."""
    cdef isize j
    for j in range(p):
        x[j] /= U[j * stride + j]
        add_multiple(x + j + 1, U + j * stride + j + 1, -x[j], p - j - 1)


cdef double compute_inverse_trace(const real* U, isize p, isize stride, real* zeros) noexcept nogil:
    """Return the trace of (U^T U)^-1. `zeros` has p * p elements, which are overwritten."""
    cdef double trace = 0, scale
    cdef isize i, j
    cdef real* row
    for j in range(p):
        row, scale = zeros + j * p, 1 / U[j * stride + j]
        row[j] = 1
        for i in range(j + 1):
            row[i] *= scale
            trace += row[i] * row[i]
        for i in range(j + 1, p):
            add_multiple(zeros + i * p, row, -U[j * stride + i], j + 1)
    return trace
