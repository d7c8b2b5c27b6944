# CSR rows as indexed blocks, with 32-bit indices and values of `real`.

from libc.stdint cimport int64_t

from block cimport INDEXED
from runtime cimport get_address
from simd cimport BUILD_FLOAT32


cdef Matrix wrap_csr(ParallelTask owner, object matrix) except *:
    array = matrix.array
    owner.buffers.append(array)  # canonicalization may replace the attribute
    cdef Matrix m = wrap_array(array.data)
    m.layout, m.max_row_nnz, stored_count = INDEXED, matrix.max_row_nnz, m.row_count
    m.row_count, m.column_count = array.shape
    m.mean_row_nnz = <isize>stored_count // max(1, m.row_count) + 1
    m.indptr = <const char*>get_address(array.indptr)
    m.indices = <const char*>get_address(array.indices)
    m.has_int64_indices = array.indices.itemsize == 8
    return m


cdef int list_shifted_columns(ParallelTask owner, Matrix* m, bint has_scale) except -1:
    cdef int32_t* columns = <int32_t*>owner.allocate(4 * m.column_count, False)
    cdef isize j
    for j in range(m.column_count):
        if m.shift[j] != 0:
            columns[m.shifted_count] = j
            m.shifted_count += 1
    m.shifted_columns = columns
    if m.shifted_count == 0 and not has_scale:
        m.shift = m.scale = NULL
    return 0


cdef inline isize get_index(const Matrix* m, const char* array, isize offset) noexcept nogil:
    return (<const int64_t*>array)[offset] if m.has_int64_indices else (<const int32_t*>array)[offset]


cdef isize find_row_quantile(const Matrix* m, isize start, isize count, double fraction) noexcept nogil:
    """Return how many of `count` indexed rows hold `fraction` of their elements, plus one for each row."""
    cdef isize offset = get_index(m, m.indptr, start), lower = 0, middle
    cdef double threshold = fraction * (get_index(m, m.indptr, start + count) - offset + count)
    while lower < count:
        middle = (lower + count) // 2
        if get_index(m, m.indptr, start + middle) - offset + middle < threshold:
            lower = middle + 1
        else:
            count = middle
    return lower


cdef inline isize copy_csr_row(const Matrix* m, isize row, int32_t* indices, real* values) noexcept nogil:
    """Return the number of elements written. A shifted column gains an element where the row has none."""
    cdef isize start = get_index(m, m.indptr, row), stop = get_index(m, m.indptr, row + 1)
    cdef isize offset, j, count = 0, shifted_index = 0
    if m.shifted_count == 0:
        for offset in range(start, stop):
            indices[offset - start] = get_index(m, m.indices, offset)
        for offset in range(start, stop):
            values[offset - start] = get_stored(m, offset)
        for offset in range(stop - start if m.scale != NULL else 0):
            values[offset] *= m.scale[indices[offset]]
        return stop - start
    for offset in range(start, stop + 1):
        j = get_index(m, m.indices, offset) if offset < stop else m.column_count
        while shifted_index < m.shifted_count and m.shifted_columns[shifted_index] <= j:
            if m.shifted_columns[shifted_index] < j:
                indices[count] = m.shifted_columns[shifted_index]
                values[count] = -m.shift[indices[count]] * m.scale[indices[count]]
                count += 1
            shifted_index += 1
        if offset < stop:
            indices[count] = j
            values[count] = (get_stored(m, offset) - m.shift[j]) * m.scale[j]
            count += 1
    return count


cdef Block gather_csr_rows(
    const Matrix* source, const isize* row_indices, isize start, isize count, const BlockBuffer* buffer
) noexcept nogil:
    cdef Matrix m = source[0]
    cdef isize index_size = 8 if m.has_int64_indices else 4, item_size = 4 if m.is_float32 else 8
    cdef isize i, row, offset, nnz, size = 0
    for i in range(count):
        if row_indices != NULL:
            # A row's offset is prefetched 16 rows ahead, and its first 128 elements 6 rows ahead.
            prefetch(m.indptr + row_indices[min(i + 16, count - 1)] * index_size)
            row = row_indices[min(i + 6, count - 1)]
            offset = get_index(&m, m.indptr, row)
            nnz = min(get_index(&m, m.indptr, row + 1) - offset, 128)
            prefetch_bytes(m.indices + offset * index_size, nnz * index_size)
            prefetch_bytes(m.data + offset * item_size, nnz * item_size)
        row = row_indices[i] if row_indices != NULL else start + i
        prefetch(m.prefetch_target + row * m.prefetch_target_stride)
        buffer.row_offsets[i] = size
        size += copy_csr_row(&m, row, buffer.indices + size, buffer.values + size)
    buffer.row_offsets[count] = size
    return Block(INDEXED, <const char*>buffer.values, count, m.column_count, 0, False, 0, NULL,
                 buffer.row_offsets, buffer.indices)


cdef Block view_csr_rows(Matrix m, isize start, isize count, const BlockBuffer* buffer) noexcept nogil:
    cdef isize i, offset = get_index(&m, m.indptr, start)
    cdef Block block = Block(INDEXED, m.data + offset * sizeof(real), count, m.column_count, 0, False, 0,
                             NULL, buffer.row_offsets, <const int32_t*>m.indices + offset)
    for i in range(count + 1):
        buffer.row_offsets[i] = get_index(&m, m.indptr, start + i) - offset
    if m.has_int64_indices:
        block.indices = buffer.indices
        for i in range(buffer.row_offsets[count]):
            buffer.indices[i] = get_index(&m, m.indices, offset + i)
    if m.is_float32 and not BUILD_FLOAT32:
        block.data = <const char*>buffer.values
        for i in range(buffer.row_offsets[count]):
            buffer.values[i] = get_stored(&m, offset + i)
    return block
