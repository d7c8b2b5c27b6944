# Copying dense rows into a row-major buffer, from either order.

from block cimport ROW_MAJOR, wrap_dense
from platform cimport ceil_div
from runtime cimport RowReduction, create_array, get_address
from simd cimport (
    BUILD_FLOAT32, MAX_WIDTH, fill, get_item_size, load, load_first, round_up_to_vector, store, store_first)

cdef enum:
    PREFETCH_LINES = 128  # how far prefetching runs ahead of a gather
    ROW_STREAMS = 8  # long rows that are copied together

cdef struct RowCopy:
    const char* data
    const char* prefetch_target
    isize row_bytes, prefetch_target_stride, column_count, out_stride
    const real* shift
    const real* scale
    vec padding  # the last vector of a copied row, without the row's own elements


cdef inline vec load_scaled(const RowCopy* c, isize row, isize j, bint is_float32,
                            bint is_scaled) noexcept nogil:
    cdef vec x = load_converted(c.data + row * c.row_bytes, j, is_float32)
    return (x - load(c.shift + j)) * load(c.scale + j) if is_scaled else x


cdef inline void copy_row_group(
    const RowCopy* c, const isize* rows, const isize* prefetch_rows, int count, isize full_vector_count,
    real* out, bint is_float32, bint is_scaled,
) noexcept nogil:
    """Copy `count` rows with their loads interleaved, and prefetch as many others."""
    cdef isize item_size = get_item_size(is_float32), v, j
    cdef int i
    cdef vec x
    for v in range(full_vector_count):
        j = v * WIDTH
        for i in range(count):
            prefetch(c.data + prefetch_rows[i] * c.row_bytes + j * item_size)
            store(out + i * c.out_stride + j, load_scaled(c, rows[i], j, is_float32, is_scaled))
    # The remainder overlaps the last full vector, since a masked load waits even for lines that it skips.
    j = c.column_count - WIDTH if full_vector_count else 0
    for i in range(count):
        prefetch(c.data + prefetch_rows[i] * c.row_bytes + j * item_size)
        prefetch(c.prefetch_target + rows[i] * c.prefetch_target_stride)
        prefetch(c.data + prefetch_rows[i] * c.row_bytes + (j + WIDTH) * item_size - 1)
        if full_vector_count == 0:
            x = load_first_converted(c.data + rows[i] * c.row_bytes, 0, c.column_count, is_float32)
            if is_scaled:
                x = (x - load(c.shift)) * load_first(c.scale, c.column_count)
            store(out + i * c.out_stride, x + c.padding)
        elif full_vector_count * WIDTH < c.out_stride:
            store(out + i * c.out_stride + full_vector_count * WIDTH, c.padding)
            store(out + i * c.out_stride + j, load_scaled(c, rows[i], j, is_float32, is_scaled))


cdef inline void copy_row_groups(
    const RowCopy* c, const isize* row_indices, isize start, isize count, int group_size,
    isize full_vector_count, real* out, bint is_float32, bint is_scaled,
) noexcept nogil:
    cdef isize byte_count = c.column_count * get_item_size(is_float32), copied_count = 0, i
    cdef isize distance = max(<isize>ROW_STREAMS,
                              PREFETCH_LINES * CACHE_LINE_BYTES // (byte_count + CACHE_LINE_BYTES))
    cdef isize rows[ROW_STREAMS]
    cdef isize prefetch_rows[ROW_STREAMS]
    for i in range(min(distance, count) if row_indices != NULL else 0):
        prefetch_bytes(c.data + row_indices[i] * c.row_bytes, min(byte_count - 1, 4 * CACHE_LINE_BYTES))
    while copied_count < count:
        for i in range(group_size):
            rows[i] = (row_indices[min(copied_count + i, count - 1)] if row_indices != NULL
                       else start + copied_count + i)
            prefetch_rows[i] = (row_indices[min(copied_count + i + distance, count - 1)]
                                if row_indices != NULL else rows[i] + distance)
        if copied_count + group_size <= count:
            copy_row_group(c, rows, prefetch_rows, group_size, full_vector_count, out, is_float32, is_scaled)
        else:
            copy_row_group(c, rows, prefetch_rows, count - copied_count, full_vector_count, out, is_float32,
                           is_scaled)
        copied_count += group_size
        out += group_size * c.out_stride


cdef inline void copy_rows(
    RowCopy c, const isize* row_indices, isize start, isize count, real* out, bint is_float32, bint is_scaled
) noexcept nogil:
    # Memory serves several long rows at once much faster than one. Short rows need a short loop,
    # since the processor overlaps only the misses that are close together in the program.
    cdef isize full_vector_count = c.column_count // WIDTH
    if full_vector_count == 0:
        copy_row_groups(&c, row_indices, start, count, 1, 0, out, is_float32, is_scaled)
    elif full_vector_count == 1:
        copy_row_groups(&c, row_indices, start, count, 1, 1, out, is_float32, is_scaled)
    elif c.column_count * get_item_size(is_float32) < 6 * CACHE_LINE_BYTES:
        copy_row_groups(&c, row_indices, start, count, 1, full_vector_count, out, is_float32, is_scaled)
    else:
        copy_row_groups(&c, row_indices, start, count, ROW_STREAMS, full_vector_count, out, is_float32,
                        is_scaled)


cdef inline void transpose_to_rows(
    const Matrix* m, isize start, isize count, isize column_start, isize column_count, real* out,
    isize stride, bint is_float32,
) noexcept nogil:
    cdef isize item_size = get_item_size(is_float32), column_bytes = m.column_stride * item_size, i, j = 0
    cdef vec v[MAX_WIDTH]
    cdef vec shift = splat(0), scale = splat(1)
    cdef int r, width, height
    while j < column_count:
        width = min(<isize>WIDTH, column_count - j)
        if m.shift != NULL:
            shift = load(m.shift + column_start + j)
            scale = load_first(m.scale + column_start + j, width)
        i = 0
        while i < count:
            height = min(<isize>WIDTH, count - i)
            load_transposed(v, m.data + (column_start + j) * column_bytes + (start + i) * item_size,
                            column_bytes, width, height, is_float32, count * item_size)
            for r in range(WIDTH):
                if r < height:
                    store(out + (i + r) * stride + j, (v[r] - shift) * scale)
            i += WIDTH
        j += WIDTH


cdef Block gather_column_range(
    const Matrix* m, const isize* row_indices, isize start, isize count, isize column_start,
    isize column_count, const BlockBuffer* buffer, real trailing_value,
) noexcept nogil:
    """Copy some columns of dense rows, followed by `trailing_value` if there is space, and by zeros.

    The rows are row_indices[:count], which requires a row-major matrix, or else `count` rows from `start`.
    """
    cdef real* out = buffer.values
    cdef bint is_float32 = m.is_float32 and not BUILD_FLOAT32
    cdef isize i, stride = buffer.stride, item_size = get_item_size(is_float32)
    cdef real padding[MAX_WIDTH]
    fill(padding, 0, WIDTH)
    padding[column_count % WIDTH] = trailing_value
    cdef RowCopy c = RowCopy(m.data + column_start * item_size, m.prefetch_target, m.row_stride * item_size,
                             m.prefetch_target_stride, column_count, stride, NULL, NULL, load(padding))
    if m.column_stride != 1:
        if is_float32:
            transpose_to_rows(m, start, count, column_start, column_count, out, stride, True)
        else:
            transpose_to_rows(m, start, count, column_start, column_count, out, stride, False)
        for i in range(count if column_count < stride else 0):
            if column_count % WIDTH == 0:
                store(out + i * stride + column_count, splat(0))
            out[i * stride + column_count] = trailing_value
    elif m.shift != NULL:
        c.shift, c.scale = m.shift + column_start, m.scale + column_start
        copy_rows(c, row_indices, start, count, out, is_float32, True)
    elif is_float32:
        copy_rows(c, row_indices, start, count, out, True, False)
    else:
        copy_rows(c, row_indices, start, count, out, False, False)
    return wrap_dense(ROW_MAJOR, out, count, column_count, stride)


cdef inline void prefetch_bytes(const char* start, isize byte_count) noexcept nogil:
    cdef isize line
    for line in range(byte_count // CACHE_LINE_BYTES + 1):
        prefetch(start + line * CACHE_LINE_BYTES)
    prefetch(start + byte_count)


cdef void prefetch_columns(
    const Matrix* m, const isize* row_indices, isize start, isize count, isize column_start,
    isize column_count
) noexcept nogil:
    """Prefetch into L2 what gather_column_range will read with the same arguments."""
    cdef isize i, line, row, item_size = get_item_size(m.is_float32)
    for i in range(count if m.layout == ROW_MAJOR else 0):
        row = row_indices[i] if row_indices != NULL else start + i
        for line in range(ceil_div(column_count * item_size, CACHE_LINE_BYTES)):
            prefetch_to_l2(m.data + (row * m.row_stride + column_start) * item_size + line * CACHE_LINE_BYTES)


cdef class RowMajorCopy(RowReduction):
    cdef Matrix X
    cdef BlockBuffer* buffers
    cdef real* out

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef Block block = gather_rows(&self.X, NULL, start, count, self.buffers + thread, 0)
        cdef const real* values = self.buffers[thread].values
        cdef real* out = self.out + start * block.column_count
        cdef isize i, j, offset, size = count * block.column_count
        # Masked stores are slow on some processors, so the next row overwrites each row's padding.
        for i in range(count):
            for j in range(ceil_div(block.column_count, WIDTH)):
                offset = i * block.column_count + j * WIDTH
                if offset + WIDTH <= size:
                    store(out + offset, load(values + i * block.stride + j * WIDTH))
                else:
                    store_first(out + offset, load(values + i * block.stride + j * WIDTH), size - offset)


def copy_to_row_major(array, int thread_count):
    """Copy a column-major array of `real`, for epochs that sample rows."""
    cdef RowMajorCopy task = RowMajorCopy()
    cdef Matrix X = wrap_array(array)
    task.X = X
    task.partition_rows(X.row_count, choose_block_row_count(&X, 1 << 18, 32, 256), X.column_count, 0,
                        thread_count)
    task.buffers = allocate_buffers(task, &X, task.block_row_count, round_up_to_vector(X.column_count),
                                    task.thread_count)
    out = create_array(X.row_count, X.column_count, BUILD_FLOAT32)
    task.out = <real*>get_address(out)
    task.run()
    return out
