"""The only compiled code that knows a storage format. It turns rows into blocks, shifted and scaled."""

cimport numpy as cnp

from block cimport COLUMN_MAJOR, COLUMNAR, INDEXED, ROW_MAJOR, wrap_dense
from platform cimport ceil_div, clamp
from simd cimport BUILD_FLOAT32, get_item_size, round_up_to_vector

include "matrix/dense.pxi"
include "matrix/csr.pxi"
include "matrix/columns.pxi"
include "matrix/columnar.pxi"

cdef enum:
    COLUMNAR_RUN_LENGTH = 256
    MAX_INDEXED_BUFFER_ELEMENTS = 1 << 21
    MIN_PREFETCHED_COLUMNS = 24  # shorter rows leave too little arithmetic to overlap prefetches with


cdef Matrix wrap_array(object array) except *:
    """View a 2-D array, or a 1-D array as a column. None gives a matrix that is not present."""
    cdef Matrix m = Matrix(ROW_MAJOR, 0, 0, 0, 0, False, NULL, NULL, 0, 0, 0, NULL, 0, 0, NULL, NULL, False,
                           NULL, NULL, 0, NULL)
    if array is None:
        return m
    cdef cnp.ndarray a = array
    cdef isize item_size = cnp.PyArray_ITEMSIZE(a)
    m.data = m.prefetch_target = <const char*>cnp.PyArray_DATA(a)
    m.is_float32 = item_size == 4
    m.row_count = cnp.PyArray_DIM(a, 0)
    m.column_count = m.mean_row_nnz = m.max_row_nnz = cnp.PyArray_DIM(a, 1) if cnp.PyArray_NDIM(a) == 2 else 1
    m.row_stride = cnp.PyArray_STRIDE(a, 0) // item_size
    m.column_stride = cnp.PyArray_STRIDE(a, 1) // item_size if m.column_count > 1 else 1
    if m.row_stride == 1 and (m.column_stride != 1 or m.column_count == 1):
        m.layout = COLUMN_MAJOR
    return m


cdef Matrix wrap_matrix(ParallelTask owner, object matrix, object shift, object scale) except *:
    """View a Python Matrix as (x - shift) * scale. Either array may be None."""
    cdef Matrix m
    if matrix.is_columnar:
        m = wrap_columnar(owner, matrix)
    else:
        m = wrap_csr(owner, matrix) if matrix.is_sparse else wrap_array(matrix.array)
    if shift is not None or scale is not None:
        m.shift = copy_padded(owner, shift, m.column_count, 0)
        m.scale = copy_padded(owner, scale, m.column_count, 1)
        if m.layout == INDEXED:
            list_shifted_columns(owner, &m, scale is not None)
    return m


cdef void set_prefetch_target(Matrix* m, const Matrix* other) noexcept:
    m.prefetch_target = other.data
    m.prefetch_target_stride = other.row_stride * (4 if other.is_float32 else 8)


cdef real* copy_padded(ParallelTask owner, object array, isize count, real fill_value) except NULL:
    cdef real* out = allocate_reals(owner, round_up_to_vector(count) + WIDTH)
    cdef Matrix values = wrap_array(array)
    cdef isize j
    for j in range(count):
        out[j] = get_element(&values, j, 0, fill_value)
    return out


cdef BlockBuffer* allocate_buffers(
    ParallelTask owner, const Matrix* m, isize row_count, isize stride, isize count
) except NULL:
    cdef BlockBuffer* buffers = <BlockBuffer*>owner.allocate(count * sizeof(BlockBuffer))
    cdef isize i, size = row_count * (m.max_row_nnz + m.shifted_count + 1 if m.layout == INDEXED else stride)
    for i in range(count):
        buffers[i].stride = stride
        buffers[i].values = <real*>owner.allocate(size * sizeof(real), False)
        if m.layout == INDEXED:
            buffers[i].indices = <int32_t*>owner.allocate(4 * (size + CACHE_LINE_BYTES), False)
            buffers[i].row_offsets = <isize*>owner.allocate((row_count + 1) * sizeof(isize), False)
    return buffers


cdef isize choose_block_row_count(const Matrix* m, isize byte_count, isize lower, isize upper) noexcept:
    """Return the row count of a block of about `byte_count`: if dense, a multiple of `lower`."""
    if m.layout != INDEXED:
        return clamp(byte_count // (round_up_to_vector(m.column_count) * sizeof(real)) // lower * lower,
                     lower, upper)
    # A buffer has space for a block of the longest rows, so very long rows force short blocks.
    return clamp(min(byte_count // (12 * m.mean_row_nnz), MAX_INDEXED_BUFFER_ELEMENTS // (m.max_row_nnz + 1)),
                 1, upper)


cdef Prefetcher create_prefetcher(const Matrix* m, isize start, isize count, isize call_count) noexcept nogil:
    """Prepare to prefetch `count` rows from `start`, over `call_count` calls of advance_prefetcher."""
    cdef isize item_size = get_item_size(m.is_float32), row_count = min(count, m.row_count - start)
    cdef isize run_count = m.column_count, length = row_count * item_size
    cdef isize stride = m.column_stride * item_size
    if m.layout == ROW_MAJOR:
        run_count, length, stride = row_count, m.column_count * item_size, m.row_stride * item_size
        if stride == length:
            run_count, length = 1, row_count * length
    if m.layout in (INDEXED, COLUMNAR) or row_count <= 0 or (
            m.layout == ROW_MAJOR and m.column_count < MIN_PREFETCHED_COLUMNS):
        run_count = 0
    return Prefetcher(m.data + start * m.row_stride * item_size, run_count, length, stride, 0,
                      ceil_div(run_count * ceil_div(length, CACHE_LINE_BYTES), call_count))


cdef Block gather_rows(
    const Matrix* m, const isize* row_indices, isize start, isize count, const BlockBuffer* buffer,
    real trailing_value,
) noexcept nogil:
    """Copy rows into a row-major or an indexed block; see gather_column_range."""
    if m.layout == INDEXED:
        return gather_csr_rows(m, row_indices, start, count, buffer)
    if m.layout == COLUMNAR:
        gather_numeric_rows(m, start, count, buffer.values, buffer.stride)
        return wrap_dense(ROW_MAJOR, buffer.values, count, m.numeric_count, buffer.stride)
    return gather_column_range(m, row_indices, start, count, 0, m.column_count, buffer, trailing_value)


cdef Block view_rows(const Matrix* m, isize start, isize count, const BlockBuffer* buffer) noexcept nogil:
    """Return consecutive rows, without a copy where their format allows it."""
    cdef bint is_float32 = m.is_float32 and not BUILD_FLOAT32
    cdef isize row_bytes = m.row_stride * get_item_size(is_float32)
    if m.shift != NULL:
        return gather_rows(m, NULL, start, count, buffer, 0)
    if m.layout == INDEXED:
        return view_csr_rows(m[0], start, count, buffer)
    return Block(m.layout, m.data + start * row_bytes, count, m.column_count,
                 m.column_stride if m.layout == COLUMN_MAJOR else m.row_stride, is_float32, count * row_bytes,
                 NULL, NULL, NULL)


cdef Block view_selected_rows(const Matrix* m, const isize* row_indices, isize count) noexcept nogil:
    """View unscaled row-major rows of `real`. `row_indices` holds `count` more, which are prefetched."""
    cdef isize i
    for i in range(count):
        prefetch(m.prefetch_target + row_indices[count + i] * m.prefetch_target_stride)
    return Block(ROW_MAJOR, m.data, count, m.column_count, m.row_stride, False, count, row_indices, NULL,
                 NULL)
