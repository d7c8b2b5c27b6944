# A block of rows, which is all that a kernel sees of a matrix.

from libc.stdint cimport int32_t

from platform cimport isize
from simd cimport real

cdef enum Layout:
    ROW_MAJOR, COLUMN_MAJOR, INDEXED
    COLUMNAR  # only of a matrix, whose numeric columns are read into a dense block

cdef struct Block:
    Layout layout
    const char* data
    isize row_count, column_count, stride
    bint is_float32
    isize prefetch_distance  # in bytes, or in rows if `row_indices` is set
    const isize* row_indices  # if set, row i of a row-major block is row row_indices[i] of `data`
    # Row i of an indexed block is elements row_offsets[i] to row_offsets[i + 1] of `data` and `indices`.
    const isize* row_offsets
    const int32_t* indices

cdef struct BlockBuffer:
    real* values
    isize stride
    isize* row_offsets
    int32_t* indices


cdef inline Block wrap_dense(
    Layout layout, const real* values, isize row_count, isize column_count, isize stride
) noexcept nogil:
    return Block(layout, <const char*>values, row_count, column_count, stride, False, 0, NULL, NULL, NULL)


cdef inline const real* get_values(const Block* block) noexcept nogil:
    """Return the elements of an indexed or a gathered block."""
    return <const real*>block.data


cdef inline Block slice_rows(const Block* block, isize start, isize count) noexcept nogil:
    """Return part of a gathered block."""
    cdef Block part = block[0]
    part.row_count = count
    if part.layout == INDEXED:
        part.row_offsets += start
    else:
        part.data += start * part.stride * sizeof(real)
    return part
