# Creating and updating the column-major triangular factor of a small QRSummary, in one call each.
#
# Each function returns None for a problem that it cannot factorize accurately, which the general code in
# cgd/_reductions/qr then takes.

cimport numpy as cnp
from libc.math cimport copysign, hypot, sqrt

from matrix cimport allocate_reals
from microkernels cimport add_multiple, dot
from platform cimport isize
from runtime cimport ParallelTask, create_vector, create_zeros
from simd cimport WIDTH, real, round_up_to_vector

cdef const double MIN_SQUARES = 1e-280, MAX_SQUARES = 1e280
cdef const double MAX_CANCELLATION = 256  # of a sum of squares over its centered value


def factorize_gram(cnp.ndarray gram, isize p, bint is_centered, double max_condition):
    """Return the means and the factor of a summary, from the Gram matrix of [terms, y, 1]."""
    cdef isize i, j, width = cnp.PyArray_DIM(gram, 0) - 1
    cdef const real* G = <const real*>cnp.PyArray_DATA(gram)
    cdef const real* sums = G + width * (width + 1)
    cdef cnp.ndarray mean_array = create_vector(width)
    cdef cnp.ndarray workspace = create_vector(p * (width + p) + 2 * width)
    cdef real* means = <real*>cnp.PyArray_DATA(mean_array)
    cdef real* norms = <real*>cnp.PyArray_DATA(workspace)
    cdef real* scale = norms + width
    cdef real* A = scale + width
    cdef double squares
    for j in range(width):
        means[j] = sums[j] / sums[width] if is_centered else 0
        squares = G[j * (width + 2)] - means[j] * sums[j]
        if not (MIN_SQUARES < squares < MAX_SQUARES and G[j * (width + 2)] <= MAX_CANCELLATION * squares):
            return None
        norms[j] = sqrt(squares)
        scale[j] = 1 / norms[j]
    for i in range(p):
        for j in range(i, width):
            A[i * width + j] = (G[i * (width + 1) + j] - means[i] * sums[j]) * scale[i] * scale[j]
    if not (factorize_cholesky(A, p, width)
            and compute_inverse_trace(A, p, width, A + p * width) < max_condition):
        return None
    cdef cnp.ndarray factor_array = create_zeros(p + 1, width, True)
    cdef real* column
    for j in range(width):
        column, squares = <real*>cnp.PyArray_DATA(factor_array) + j * (p + 1), 1
        for i in range(min(j + 1, p)):
            column[i] = A[i * width + j] * norms[j]
            squares -= A[i * width + j] * A[i * width + j]
        if j >= p:
            column[p] = sqrt(max(squares, 0)) * norms[j]
    return mean_array, factor_array


def add_rows_to_factor(summary, dataset):
    """Return the means and the factor of a centered, triangular summary with the rows of `dataset`."""
    cdef ParallelTask owner = ParallelTask()
    cdef Terms terms = wrap_terms(owner, dataset, summary.basis)
    cdef isize j, other, n = terms.X.row_count, p = terms.count, width = p + terms.y.column_count
    cdef isize stride = round_up_to_vector(n + 1) + WIDTH, length = stride - WIDTH
    cdef real* rows = allocate_reals(owner, (width + 1) * stride)
    cdef const real* sqrt_weights = rows + width * stride
    cdef cnp.ndarray mean_array = cnp.PyArray_NewCopy(summary.means, cnp.NPY_CORDER)
    cdef cnp.ndarray factor_array = cnp.PyArray_NewCopy(summary.factor, cnp.NPY_FORTRANORDER)
    cdef real* means = <real*>cnp.PyArray_DATA(mean_array)
    cdef real* R = <real*>cnp.PyArray_DATA(factor_array)
    cdef real* column
    cdef double weight = dataset.total_weight, previous_weight = summary.total_weight
    cdef double fraction = weight / (weight + previous_weight), mean, squares, diagonal, pivot, factor
    read_design(&terms, 0, n, rows, stride)
    for j in range(width):  # center the rows, and append the difference of the means
        column = rows + j * stride
        squares = dot(column, column, length)
        for other in range(n if squares < MIN_SQUARES else 0):
            if column[other] != 0:
                return None
        if not squares < MAX_SQUARES:
            return None
        mean = dot(column, sqrt_weights, length) / weight
        add_multiple(column, sqrt_weights, -mean, n)
        column[n] = sqrt(previous_weight * fraction) * (mean - means[j])
        means[j] += fraction * (mean - means[j])
    for j in range(p):  # a Householder reflection moves each column into the diagonal
        column, pivot = rows + j * stride, R[j * (p + 2)]
        squares = dot(column, column, length)
        if squares < MIN_SQUARES:
            continue
        R[j * (p + 2)] = diagonal = -copysign(sqrt(pivot * pivot + squares), pivot)
        pivot -= diagonal
        for other in range(j + 1, width):
            factor = pivot * R[other * (p + 1) + j] + dot(column, rows + other * stride, length)
            factor /= diagonal * pivot
            R[other * (p + 1) + j] += factor * pivot
            add_multiple(rows + other * stride, column, factor, length)
    for j in range(p, width):
        column = rows + j * stride
        R[j * (p + 1) + p] = hypot(R[j * (p + 1) + p], sqrt(dot(column, column, length)))
    return mean_array, factor_array
