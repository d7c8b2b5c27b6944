# Creating NumPy arrays without a Python call.

cimport numpy as cnp


cdef void* get_address(object array) except? NULL:
    return NULL if array is None else cnp.PyArray_DATA(<cnp.ndarray?>array)


cdef cnp.ndarray create_array(isize row_count, isize column_count, bint is_float32):
    cdef cnp.npy_intp[2] shape = [row_count, column_count]
    return cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT32 if is_float32 else cnp.NPY_FLOAT64, 0)


cdef cnp.ndarray create_zeros(isize row_count, isize column_count, bint is_column_major):
    cdef cnp.npy_intp[2] shape = [row_count, column_count]
    return cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, is_column_major)


cdef cnp.ndarray create_vector(isize length):
    """Return `length` float64 zeros."""
    cdef cnp.npy_intp size = length
    return cnp.PyArray_ZEROS(1, &size, cnp.NPY_FLOAT64, 0)


cdef cnp.ndarray copy_to_array(const double* values, isize row_count, isize column_count, isize stride):
    cdef cnp.ndarray array = create_array(row_count, column_count, False)
    cdef double* out = <double*>get_address(array)
    cdef isize i, j
    for i in range(row_count):
        for j in range(column_count):
            out[i * column_count + j] = values[i * stride + j]
    return array
