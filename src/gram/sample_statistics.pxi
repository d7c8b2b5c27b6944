# Column statistics of the evenly spread rows that Dataset.sample_row_indices selects.

cimport numpy as cnp
from libc.math cimport fabs, rint
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from matrix cimport Matrix, get_element, wrap_array
from platform cimport isize
from runtime cimport create_vector, create_zeros
from simd cimport real

cdef const double GOLDEN_RATIO = 0.6180339887498949


def estimate_center(dataset):
    """Return the median of three rows of positive weight, for each column of a dense [X y]."""
    cdef Matrix X = wrap_array(dataset.X.array), y = wrap_array(dataset.y)
    cdef Matrix weights = wrap_array(dataset.sample_weight)
    cdef cnp.ndarray center = create_vector(X.column_count + y.column_count)
    cdef isize row_indices[3]
    cdef double v[3]
    cdef isize i, j, d = X.column_count
    for i in range(3):
        row_indices[i] = <isize>((i + 1) * GOLDEN_RATIO % 1 * X.row_count)
        for j in range(X.row_count):
            if get_element(&weights, row_indices[i], 0, 1) > 0:
                break
            row_indices[i] = row_indices[i] + 1 if row_indices[i] + 1 < X.row_count else 0
    for j in range(d + y.column_count):
        for i in range(3):
            v[i] = (get_element(&X, row_indices[i], j, 0) if j < d
                    else get_element(&y, row_indices[i], j - d, 0))
        (<real*>cnp.PyArray_DATA(center))[j] = max(min(v[0], v[1]), min(max(v[0], v[1]), v[2]))
    return center


def measure_float32_rounding(dataset, isize sample_size):
    """Return the counts of nonzero and of rounded values, and the sum of exponents, in a dense sample."""
    cdef Matrix X = wrap_array(dataset.X.array), weights = wrap_array(dataset.sample_weight)
    cdef isize i, j, row, d = X.column_count, sampled_count = 0
    cdef cnp.ndarray statistics = create_zeros(3, d, False)
    cdef real* out = <real*>cnp.PyArray_DATA(statistics)
    cdef float value
    cdef uint32_t bits
    for i in range(min(sample_size, X.row_count)):
        row = <isize>(i * GOLDEN_RATIO % 1 * X.row_count) if sample_size < X.row_count else i
        if get_element(&weights, row, 0, 1) > 0:
            sampled_count += 1
            for j in range(d):
                value = get_element(&X, row, j, 0)
                memcpy(&bits, &value, 4)
                out[j] += value != 0
                out[d + j] += bits & ((fabs(value) > 1 << 24) | (value != rint(value)))
                out[2 * d + j] += (<int>(bits >> 23 & 255) - 126) * (value != 0)
    return (statistics, sampled_count) if sampled_count else None
