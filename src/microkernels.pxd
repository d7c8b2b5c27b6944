# Register-blocked products of a row-major block with a few vectors. Callers pass sizes as constants.

from libc.stdint cimport int32_t

from block cimport Block
from platform cimport ceil_div, isize, prefetch
from simd cimport (
    MAX_WIDTH, REGISTERS, WIDTH, get_item_size, horizontal_sum, horizontal_sums, load, load_converted,
    load_first, load_first_converted, real, splat, store, vec)

cdef enum:
    MAX_GROUP = 3  # vectors that share each load from the block
    GROUP_ROWS = REGISTERS // 4  # rows whose sums fit in registers when a group has several vectors

cdef struct MatvecOperands:
    # `count` input vectors, and the padded outputs that their products are added to.
    const real* inputs
    isize input_stride
    real* out
    isize out_stride, count

cdef struct Variant:
    # Constants that select a specialization.
    int group_size
    bint is_float32, has_row_indices


cdef inline int choose_group_size(isize remaining_count) noexcept nogil:
    return 2 if remaining_count == MAX_GROUP + 1 else min(remaining_count, MAX_GROUP)


cdef inline real dot(const real* a, const real* b, isize length) noexcept nogil:
    """`length` is a multiple of WIDTH."""
    cdef vec sums[4]
    cdef isize j = 0
    cdef int i
    for i in range(4):
        sums[i] = splat(0)
    while j + 4 * WIDTH <= length:
        for i in range(4):
            sums[i] += load(a + j + i * WIDTH) * load(b + j + i * WIDTH)
        j += 4 * WIDTH
    for i in range(3):
        if j + i * WIDTH < length:
            sums[i] += load(a + j + i * WIDTH) * load(b + j + i * WIDTH)
    return horizontal_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef inline void add_multiple(real* out, const real* values, real factor, isize count) noexcept nogil:
    cdef isize i
    for i in range(count):
        out[i] += factor * values[i]


cdef inline real indexed_dot(
    const int32_t* indices, const real* values, isize count, const real* vector
) noexcept nogil:
    cdef real[4] sums = [0, 0, 0, 0]
    cdef isize j = 0
    cdef int i
    while j + 4 <= count:
        for i in range(4):
            sums[i] += values[j + i] * vector[indices[j + i]]
        j += 4
    for j in range(j, count):
        sums[0] += values[j] * vector[indices[j]]
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline void indexed_axpy(
    const int32_t* indices, const real* values, isize count, real factor, real* out
) noexcept nogil:
    cdef isize j
    for j in range(count):
        out[indices[j]] += factor * values[j]


cdef inline const char* get_row(const Block* b, isize i, Variant t) noexcept nogil:
    return b.data + (b.row_indices[i] if t.has_row_indices else i) * (b.stride * get_item_size(t.is_float32))


cdef inline const char* get_prefetch_target(const Block* b, isize i, isize j, Variant t) noexcept nogil:
    cdef const char* row = (get_row(b, i + b.prefetch_distance, t) if t.has_row_indices
                            else get_row(b, i, t) + b.prefetch_distance)
    return row + j * get_item_size(t.is_float32)


cdef inline void add_column_products(
    const Block* b, const MatvecOperands* v, vec* sums, isize row_start, int row_count, int height, isize j,
    bint is_last, Variant t,
) noexcept nogil:
    """Add one vector of columns, from column j, to the sums of `row_count` of `height` rows."""
    cdef vec inputs[MAX_GROUP]
    cdef vec x
    cdef int i, g
    for g in range(t.group_size):
        inputs[g] = (load_first(v.inputs + g * v.input_stride + j, b.column_count - j) if is_last
                     else load(v.inputs + g * v.input_stride + j))
    for i in range(height):
        if i < row_count:
            prefetch(get_prefetch_target(b, row_start + i, j, t))
            if is_last and t.has_row_indices:
                prefetch(get_prefetch_target(b, row_start + i, j + WIDTH, t) - 1)
            if is_last:
                x = load_first_converted(get_row(b, row_start + i, t), j, b.column_count - j, t.is_float32)
            else:
                x = load_converted(get_row(b, row_start + i, t), j, t.is_float32)
            for g in range(t.group_size):
                sums[g * WIDTH + i] += x * inputs[g]


cdef inline void sum_row_products(
    const Block* b, const MatvecOperands* v, vec* sums, isize row_start, int row_count, int height, Variant t
) noexcept nogil:
    cdef isize j = 0, last_offset = (b.column_count - 1) // WIDTH * WIDTH
    cdef int i, g
    for g in range(t.group_size):
        for i in range(height):
            sums[g * WIDTH + i] = splat(0)
    while j < last_offset:
        add_column_products(b, v, sums, row_start, row_count, height, j, False, t)
        j += WIDTH
    add_column_products(b, v, sums, row_start, row_count, height, last_offset, True, t)


cdef inline void compute_vector_of_dots(
    const Block* b, const MatvecOperands* v, isize row_start, int row_count, Variant t
) noexcept nogil:
    """Add the dot products of up to WIDTH rows."""
    cdef vec sums[MAX_GROUP * MAX_WIDTH]
    cdef real* out
    cdef int g, height = WIDTH if t.group_size == 1 else min(<int>WIDTH, <int>GROUP_ROWS)
    sum_row_products(b, v, sums, row_start, row_count, height, t)
    if height < WIDTH:
        sum_row_products(b, v, sums + height, row_start + height, row_count - height, height, t)
    for g in range(t.group_size):
        out = v.out + g * v.out_stride + row_start
        store(out, load(out) + horizontal_sums(sums + g * WIDTH))


cdef inline void compute_row_dots(Block b, MatvecOperands v, Variant t) noexcept nogil:
    """out[g][i] += row i . inputs[g]"""
    cdef isize i = 0
    while i + WIDTH <= b.row_count:
        compute_vector_of_dots(&b, &v, i, WIDTH, t)
        i += WIDTH
    if i < b.row_count:
        compute_vector_of_dots(&b, &v, i, b.row_count - i, t)


cdef inline void accumulate_row(
    vec* sums, const Block* b, const MatvecOperands* v, isize i, isize column_start, int vector_count,
    Variant t,
) noexcept nogil:
    cdef const char* row = get_row(b, i, t)
    cdef isize j
    cdef int c, g
    cdef vec x
    for c in range(vector_count):
        j = column_start + c * WIDTH
        if b.prefetch_distance:
            prefetch(get_prefetch_target(b, i, j, t))
        if c < vector_count - 1:
            x = load_converted(row, j, t.is_float32)
        else:
            x = load_first_converted(row, j, min(<isize>WIDTH, b.column_count - j), t.is_float32)
        for g in range(t.group_size):
            sums[g * vector_count + c] += splat(v.inputs[g * v.input_stride + i]) * x


cdef inline void accumulate_panel(
    const Block* b, const MatvecOperands* v, isize column_start, int vector_count, Variant t
) noexcept nogil:
    # Narrow panels take several rows at a time, so that eight independent sums hide the latency.
    cdef vec sums[4 * MAX_GROUP]
    cdef int u, c, size = vector_count * t.group_size, height = max(1, 8 // size)
    cdef isize i = 0
    cdef real* out
    for c in range(height * size):
        sums[c] = splat(0)
    while i + height <= b.row_count:
        for u in range(height):
            accumulate_row(sums + u * size, b, v, i + u, column_start, vector_count, t)
        i += height
    while i < b.row_count:
        accumulate_row(sums, b, v, i, column_start, vector_count, t)
        i += 1
    for c in range(size):
        for u in range(1, height):
            sums[c] += sums[u * size + c]
        out = v.out + c // vector_count * v.out_stride + column_start + c % vector_count * WIDTH
        store(out, load(out) + sums[c])


cdef inline void accumulate_rows(Block b, MatvecOperands v, Variant t) noexcept nogil:
    """out[g] += sum of inputs[g][i] * row i"""
    cdef isize column_start = 0, vector_count = ceil_div(b.column_count, WIDTH)
    while vector_count >= 8 and t.group_size == 1:
        accumulate_panel(&b, &v, column_start, 8, t)
        column_start += 8 * WIDTH
        vector_count -= 8
    while vector_count >= 4:
        accumulate_panel(&b, &v, column_start, 4, t)
        column_start += 4 * WIDTH
        vector_count -= 4
    if vector_count & 2:
        accumulate_panel(&b, &v, column_start, 2, t)
        column_start += 2 * WIDTH
    if vector_count & 1:
        accumulate_panel(&b, &v, column_start, 1, t)
