# Copying rows into a column-major buffer, so that vectors run along the rows.

from block cimport COLUMN_MAJOR, COLUMNAR, INDEXED
from simd cimport BUILD_FLOAT32, MAX_WIDTH, fill, get_item_size, store


cdef inline void store_columns(
    const vec* v, isize column_start, int count, real* out, isize stride, const real* center,
    const real* scale
) noexcept nogil:
    cdef isize j
    cdef int c
    for c in range(WIDTH):
        j = column_start + c
        if c < count:
            store(out + j * stride, v[c] if center == NULL else (v[c] - splat(center[j])) * splat(scale[j]))


cdef inline void transpose_to_columns(
    const Matrix* m, isize start, isize count, real* out, isize stride, const real* center, const real* scale,
    bint is_float32,
) noexcept nogil:
    cdef isize item_size = get_item_size(is_float32), row_bytes = m.row_stride * item_size, i = 0, j
    cdef isize distance = row_bytes * (WIDTH if row_bytes > 512 else 4 * WIDTH), column_count = m.column_count
    cdef const char* data = m.data + start * row_bytes
    cdef vec v[MAX_WIDTH]
    cdef int width
    while i < count:
        j = 0
        while j < column_count:
            width = min(<isize>WIDTH, column_count - j)
            if i + WIDTH <= count and width == WIDTH:
                load_transposed(v, data + j * item_size, row_bytes, WIDTH, WIDTH, is_float32, distance)
                store_columns(v, j, WIDTH, out + i, stride, center, scale)
            else:
                load_transposed(v, data + j * item_size, row_bytes, count - i, width, is_float32, distance)
                store_columns(v, j, width, out + i, stride, center, scale)
            j += WIDTH
        i += WIDTH
        data += WIDTH * row_bytes


cdef inline void copy_column(
    const char* data, const char* prefetch_start, bint is_float32, isize count, real* out, real center,
    real scale,
) noexcept nogil:
    cdef isize i = 0
    while i + WIDTH <= count:
        prefetch(prefetch_start + i * get_item_size(is_float32))
        store(out + i, (load_converted(data, i, is_float32) - splat(center)) * splat(scale))
        i += WIDTH
    if i < count:
        store(out + i, (load_first_converted(data, i, count - i, is_float32) - splat(center)) * splat(scale))


cdef void read_columns(
    const Matrix* m, isize start, isize count, real* out, isize stride, const real* center, const real* scale
) noexcept nogil:
    """Write each column of `count` rows as a padded run: (x - center) * scale, or x if `center` is NULL."""
    cdef isize i, j, offset, item_size = get_item_size(m.is_float32)
    cdef isize column_bytes = m.column_stride * item_size
    cdef const char* column
    if m.layout == INDEXED:
        for j in range(m.column_count):
            fill(out + j * stride, 0 if center == NULL else -center[j] * scale[j], count)
        for i in range(count):
            for offset in range(get_index(m, m.indptr, start + i), get_index(m, m.indptr, start + i + 1)):
                j = get_index(m, m.indices, offset)
                out[j * stride + i] = (get_stored(m, offset) if center == NULL
                                       else (get_stored(m, offset) - center[j]) * scale[j])
    elif m.layout == COLUMNAR:
        for j in range(m.numeric_count):
            read_numeric_column(m.columns + j, start, count, out + j * stride,
                                0 if center == NULL else center[j], 1 if center == NULL else scale[j])
    elif m.layout == COLUMN_MAJOR:
        for j in range(m.column_count):
            column = m.data + j * column_bytes + start * item_size
            copy_column(column, column + (2 * column_bytes if j + 2 < m.column_count else count * item_size),
                        m.is_float32, count, out + j * stride, 0 if center == NULL else center[j],
                        1 if center == NULL else scale[j])
    elif m.is_float32:
        transpose_to_columns(m, start, count, out, stride, center, scale, True)
    else:
        transpose_to_columns(m, start, count, out, stride, center, scale, False)


cdef void read_column(
    const Matrix* m, isize column, const isize* row_indices, isize start, isize count, real* out,
    real fill_value
) noexcept nogil:
    """Copy targets or weights, and pad with zeros. A matrix that is not present reads as `fill_value`."""
    cdef Matrix source = m[0]
    cdef isize i, offset = column * source.column_stride
    if count % WIDTH:
        store(out + count - count % WIDTH, splat(0))
    if source.data == NULL:
        for i in range(count):
            out[i] = fill_value
    elif row_indices != NULL:
        for i in range(count):
            out[i] = get_stored(&source, offset + row_indices[i] * source.row_stride)
    elif source.row_stride == 1:
        for i in range(count):
            out[i] = get_stored(&source, offset + start + i)
    else:
        for i in range(count):
            out[i] = get_stored(&source, offset + (start + i) * source.row_stride)


cdef void read_targets(
    const Matrix* y, const isize* row_indices, isize start, isize count, real* out, isize stride
) noexcept nogil:
    """Write one run for each output, padded with zeros."""
    cdef isize k
    if row_indices == NULL and 4 * y.column_count >= WIDTH and (y.is_float32 or not BUILD_FLOAT32):
        read_columns(y, start, count, out, stride, NULL, NULL)
    else:
        for k in range(y.column_count):
            read_column(y, k, row_indices, start, count, out + k * stride, 0)
