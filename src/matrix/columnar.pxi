# The columns of a data frame, each read in place with its own type.

cimport numpy as cnp
from libc.math cimport isnan
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from block cimport COLUMNAR
from platform cimport ceil_div
from runtime cimport get_address
from simd cimport load, store

ctypedef fused element:
    double
    float
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t


cdef Matrix wrap_columnar(ParallelTask owner, object matrix) except *:
    cdef Matrix m = wrap_array(None)
    cdef Column* column
    cdef Segment* segment
    cdef isize j, row
    m.layout, m.row_count, m.column_count = COLUMNAR, matrix.row_count, matrix.column_count
    m.numeric_count, m.coded_count = len(matrix.numeric), len(matrix.coded)
    m.mean_row_nnz = m.max_row_nnz = m.numeric_count + m.coded_count
    m.columns = column = <Column*>owner.allocate(m.mean_row_nnz * sizeof(Column))
    m.data = <const char*>column
    for j, source in enumerate([*matrix.numeric, *matrix.coded]):
        segments = source.segments if j < m.numeric_count else [source.codes]
        column.segment_count, row = len(segments), 0
        column.segments = segment = <Segment*>owner.allocate(len(segments) * sizeof(Segment))
        for array in segments:
            segment[0] = Segment(<const char*>get_address(array), cnp.PyArray_STRIDE(array, 0), row,
                                 row + cnp.PyArray_DIM(array, 0))
            row, segment = segment.stop, segment + 1
        column.kind, column.item_size = ord(segments[0].dtype.kind), segments[0].itemsize
        if j < m.numeric_count:
            column.divisor, column.fill_value = source.divisor, source.fill_value
        else:
            column.lookup, column.lookup_size = <const int32_t*>get_address(source.lookup), len(source.lookup)
        column += 1
    return m


cdef inline void convert_elements(const element* data, isize stride, isize count, real* out) noexcept nogil:
    cdef isize i
    if stride == sizeof(element):
        for i in range(count):
            out[i] = data[i]
    else:
        for i in range(count):
            out[i] = (<const element*>(<const char*>data + i * stride))[0]


cdef void convert_segment(const Column* c, const char* data, isize stride, isize n, real* out) noexcept nogil:
    if c.kind == c"f" and c.item_size == 8:
        convert_elements(<const double*>data, stride, n, out)
    elif c.kind == c"f":
        convert_elements(<const float*>data, stride, n, out)
    elif c.kind == c"i" and c.item_size == 8:
        convert_elements(<const int64_t*>data, stride, n, out)
    elif c.kind == c"i" and c.item_size == 4:
        convert_elements(<const int32_t*>data, stride, n, out)
    elif c.kind == c"i" and c.item_size == 2:
        convert_elements(<const int16_t*>data, stride, n, out)
    elif c.kind == c"i":
        convert_elements(<const int8_t*>data, stride, n, out)
    elif c.item_size == 8:
        convert_elements(<const uint64_t*>data, stride, n, out)
    elif c.item_size == 4:
        convert_elements(<const uint32_t*>data, stride, n, out)
    elif c.item_size == 2:
        convert_elements(<const uint16_t*>data, stride, n, out)
    else:
        convert_elements(<const uint8_t*>data, stride, n, out)


cdef void read_numeric_column(
    const Column* c, isize start, isize count, real* out, real center, real scale
) noexcept nogil:
    cdef isize i, line, length, lower = 0, upper = c.segment_count - 1, copied_count = 0
    cdef real divisor = c.divisor, fill_value = c.fill_value
    cdef const Segment* segment
    while lower < upper:
        if c.segments[(lower + upper) // 2].stop <= start:
            lower = (lower + upper) // 2 + 1
        else:
            upper = (lower + upper) // 2
    segment = c.segments + lower
    if count % WIDTH:
        store(out + count - count % WIDTH, splat(0))
    while copied_count < count:
        length = min(count - copied_count, segment.stop - start - copied_count)
        i = start + copied_count - segment.start
        convert_segment(c, segment.data + i * segment.stride, segment.stride, length, out + copied_count)
        for line in range(length * segment.stride // CACHE_LINE_BYTES if segment.stride <= 8 else 0):
            prefetch_to_l2(segment.data + (i + length) * segment.stride + line * CACHE_LINE_BYTES)
        copied_count, segment = copied_count + length, segment + 1
    for i in range(count if divisor != 1 else 0):
        out[i] /= divisor
    for i in range(0 if isnan(fill_value) else count):
        out[i] = out[i] if out[i] == out[i] else fill_value
    for i in range(ceil_div(count, WIDTH) if center != 0 or scale != 1 else 0):
        store(out + i * WIDTH, (load(out + i * WIDTH) - splat(center)) * splat(scale))


cdef inline void look_up_codes(
    const element* codes, const Column* c, isize count, int32_t* out
) noexcept nogil:
    cdef const int32_t* lookup = c.lookup
    cdef uint64_t last_index = c.lookup_size - 1
    cdef isize i
    for i in range(count):
        out[i] = lookup[min(<uint64_t>(<int64_t>codes[i] + 1), last_index)]


cdef void read_levels(const Matrix* m, isize index, isize start, isize count, int32_t* out) noexcept nogil:
    """Write each row's level in a coded column, counted from the first level column, or -1 for none."""
    cdef const Column* c = m.columns + m.numeric_count + index
    if c.item_size == 1:
        look_up_codes(<const int8_t*>c.segments.data + start, c, count, out)
    elif c.item_size == 2:
        look_up_codes(<const int16_t*>c.segments.data + start, c, count, out)
    else:
        look_up_codes(<const int32_t*>c.segments.data + start, c, count, out)


cdef void gather_numeric_rows(
    const Matrix* m, isize start, isize count, real* out, isize stride
) noexcept nogil:
    """Copy consecutive rows of the numeric columns into a row-major buffer, padded with zeros."""
    cdef real run[COLUMNAR_RUN_LENGTH]
    cdef isize i, j, length, copied_count = 0
    while copied_count < count:
        length = min(count - copied_count, <isize>COLUMNAR_RUN_LENGTH)
        for j in range(stride):
            if j < m.numeric_count:
                read_numeric_column(m.columns + j, start + copied_count, length, run,
                                    0 if m.shift == NULL else m.shift[j],
                                    1 if m.shift == NULL else m.scale[j])
            for i in range(length):
                out[(copied_count + i) * stride + j] = run[i] if j < m.numeric_count else 0
        copied_count += length
