# A block of any layout times any number of vectors, from either side.

from block cimport COLUMN_MAJOR, INDEXED, ROW_MAJOR, get_values
from microkernels cimport (
    Variant, accumulate_rows, choose_group_size, compute_row_dots, indexed_axpy, indexed_dot)
from platform cimport ceil_div
from simd cimport BUILD_FLOAT32, get_item_size

cdef enum:
    COLUMN_STREAMS = 8  # columns of a column-major block that are read together


cdef inline void run_variant(const Block* b, MatvecOperands v, bint is_dot, Variant t) noexcept nogil:
    if is_dot:
        compute_row_dots(b[0], v, t)
    else:
        accumulate_rows(b[0], v, t)


cdef inline void run_group(const Block* b, MatvecOperands v, bint is_dot, int group_size) noexcept nogil:
    if b.row_indices != NULL:
        run_variant(b, v, is_dot, Variant(group_size, False, True))
    elif b.is_float32 and not BUILD_FLOAT32:
        run_variant(b, v, is_dot, Variant(group_size, True, False))
    else:
        run_variant(b, v, is_dot, Variant(group_size, False, False))


cdef inline void run_groups(const Block* b, MatvecOperands v, bint is_dot) noexcept nogil:
    cdef int group_size
    while v.count:
        group_size = choose_group_size(v.count)
        if group_size == 1:
            run_group(b, v, is_dot, 1)
        elif group_size == 2:
            run_group(b, v, is_dot, 2)
        else:
            run_group(b, v, is_dot, 3)
        v.inputs += group_size * v.input_stride
        v.out += group_size * v.out_stride
        v.count -= group_size


cdef void add_row_dots(const Block* row_major, MatvecOperands v) noexcept nogil:
    run_groups(row_major, v, True)


cdef void add_row_combinations(const Block* row_major, MatvecOperands v) noexcept nogil:
    run_groups(row_major, v, False)


cdef inline Block transpose_columns(const Block* block, isize start, isize count) noexcept nogil:
    """View `count` columns of a column-major block as the rows of a row-major one."""
    return Block(ROW_MAJOR, block.data + start * block.stride * get_item_size(block.is_float32), count,
                 block.row_count, block.stride, block.is_float32, block.prefetch_distance, NULL, NULL, NULL)


cdef void add_matvec(const Block* block, MatvecOperands v) noexcept nogil:
    """out[g][i] += row i . inputs[g]"""
    cdef Block columns
    cdef isize i, g, start, column_bytes = block.stride * get_item_size(block.is_float32)
    if block.layout == INDEXED:
        for g in range(v.count):
            for i in range(block.row_count):
                start = block.row_offsets[i]
                v.out[g * v.out_stride + i] += indexed_dot(
                    block.indices + start, get_values(block) + start, block.row_offsets[i + 1] - start,
                    v.inputs + g * v.input_stride)
    elif block.layout == COLUMN_MAJOR:
        # A few columns at a time, prefetching the next few, or else the first of the next block.
        for i in range(ceil_div(block.column_count, COLUMN_STREAMS)):
            start = i * COLUMN_STREAMS
            columns = transpose_columns(block, start, min(<isize>COLUMN_STREAMS, block.column_count - start))
            if block.prefetch_distance and start + COLUMN_STREAMS < block.column_count:
                columns.prefetch_distance = COLUMN_STREAMS * column_bytes
            elif block.prefetch_distance:
                columns.prefetch_distance -= start * column_bytes
            add_row_combinations(&columns, v)
            v.inputs += COLUMN_STREAMS
    else:
        add_row_dots(block, v)


cdef void add_rmatvec(const Block* block, MatvecOperands v) noexcept nogil:
    """out[g] += sum of inputs[g][i] * row i"""
    cdef Block columns
    cdef isize i, g, start
    if block.layout == INDEXED:
        for g in range(v.count):
            for i in range(block.row_count):
                start = block.row_offsets[i]
                indexed_axpy(block.indices + start, get_values(block) + start,
                             block.row_offsets[i + 1] - start,
                             v.inputs[g * v.input_stride + i], v.out + g * v.out_stride)
    elif block.layout == COLUMN_MAJOR:
        columns = transpose_columns(block, 0, block.column_count)
        add_row_dots(&columns, v)
    else:
        add_row_combinations(block, v)
