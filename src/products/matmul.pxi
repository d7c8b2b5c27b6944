# A register-tiled matrix product, for operands that are in cache.

from block cimport ROW_MAJOR, wrap_dense
from platform cimport ceil_div
from simd cimport REGISTERS, WIDTH, fill, load, splat, store, vec

cdef enum:
    TILE_ROWS = 6
    TILE_VECTORS = REGISTERS // 8
    SEGMENT_LENGTH = 256  # of the stack buffers of a one-column product


cdef inline void multiply_tile(
    const MatmulOperands* p, isize row_start, isize column_start, int row_count, int vector_count
) noexcept nogil:
    cdef vec sums[TILE_ROWS][4]
    cdef vec b_row[4]
    cdef vec factor
    cdef const real* a = p.a + row_start * p.a_row_stride
    cdef const real* b = p.b + column_start
    cdef isize _, a_row_stride = p.a_row_stride, a_inner_stride = p.a_inner_stride, b_stride = p.b_stride
    cdef int r, c
    for r in range(row_count):
        for c in range(vector_count):
            sums[r][c] = splat(0)
    for _ in range(p.inner_count):
        for c in range(vector_count):
            b_row[c] = load(b + c * WIDTH)
        for r in range(row_count):
            factor = splat(a[r * a_row_stride])
            for c in range(vector_count):
                sums[r][c] += factor * b_row[c]
        a += a_inner_stride
        b += b_stride
    if p.c != NULL:
        factor = splat(p.beta)
        b = p.c + row_start * p.c_stride + column_start
        for r in range(row_count):
            for c in range(vector_count):
                sums[r][c] += factor * load(b + r * p.c_stride + c * WIDTH)
    for r in range(row_count):
        for c in range(vector_count):
            store(p.out + (row_start + r) * p.out_stride + column_start + c * WIDTH, sums[r][c])


cdef inline void multiply_panel(
    const MatmulOperands* p, isize row_count, isize column_start, int vector_count
) noexcept nogil:
    # Tiles of equal height: ten rows run as five and five, which keeps enough independent sums.
    cdef int max_height = TILE_ROWS if vector_count <= TILE_VECTORS else 4
    cdef isize tile_count = ceil_div(row_count, max_height), tile, height, row_start = 0
    cdef isize min_height = row_count // tile_count, taller_count = row_count % tile_count
    for tile in range(tile_count):
        height = min_height + (tile < taller_count)
        if height == 6 and max_height == 6:
            multiply_tile(p, row_start, column_start, 6, vector_count)
        elif height == 5 and max_height == 6:
            multiply_tile(p, row_start, column_start, 5, vector_count)
        elif height == 4:
            multiply_tile(p, row_start, column_start, 4, vector_count)
        elif height == 3:
            multiply_tile(p, row_start, column_start, 3, vector_count)
        elif height == 2:
            multiply_tile(p, row_start, column_start, 2, vector_count)
        else:
            multiply_tile(p, row_start, column_start, 1, vector_count)
        row_start += height


cdef void multiply_panels(MatmulOperands p, isize row_count, isize column_count) noexcept nogil:
    cdef isize vector_count = ceil_div(column_count, WIDTH), panel, width, column_start = 0
    if TILE_VECTORS == 2 and vector_count % 2 and vector_count > 1 and row_count > 0:
        multiply_panel(&p, row_count, 0, 3)  # a panel of one vector would leave the multipliers idle
        vector_count, column_start = vector_count - 3, 3 * WIDTH
    cdef isize panel_count = ceil_div(vector_count, TILE_VECTORS)
    for panel in range(panel_count if row_count > 0 else 0):
        width = vector_count // panel_count + (panel < vector_count % panel_count)
        if TILE_VECTORS == 4 and width == 4:
            multiply_panel(&p, row_count, column_start, 4)
        elif TILE_VECTORS == 4 and width == 3:
            multiply_panel(&p, row_count, column_start, 3)
        elif width == 2:
            multiply_panel(&p, row_count, column_start, 2)
        else:
            multiply_panel(&p, row_count, column_start, 1)
        column_start += width * WIDTH


cdef void add_product_column(const MatmulOperands* p, isize row_count, isize column) noexcept nogil:
    """Add one column of A B, with vectors along whichever dimension of A is contiguous."""
    cdef real factors[SEGMENT_LENGTH]
    cdef real sums[SEGMENT_LENGTH]
    cdef isize row_start = 0, inner_start, count, length, i
    cdef const real* a
    cdef Block block
    while row_start < row_count:
        count, inner_start = min(<isize>SEGMENT_LENGTH, row_count - row_start), 0
        fill(sums, 0, count)
        while inner_start < p.inner_count:
            length = min(<isize>SEGMENT_LENGTH, p.inner_count - inner_start)
            for i in range(length):
                factors[i] = p.b[(inner_start + i) * p.b_stride + column]
            a = p.a + row_start * p.a_row_stride + inner_start * p.a_inner_stride
            if p.a_inner_stride == 1:
                block = wrap_dense(ROW_MAJOR, a, count, length, p.a_row_stride)
                add_matvec(&block, MatvecOperands(&factors[0], 0, &sums[0], 0, 1))
            else:
                multiply_panels(MatmulOperands(&factors[0], 0, 1, a, p.a_inner_stride, length, &sums[0], 0, 1,
                                               &sums[0], 0), 1, count)
            inner_start += length
        for i in range(count):
            p.out[(row_start + i) * p.out_stride + column] += sums[i]
        row_start += count


cdef void matmul(MatmulOperands p, isize row_count, isize column_count) noexcept nogil:
    cdef isize i
    if 4 * column_count > WIDTH or (p.a_row_stride != 1 and p.a_inner_stride != 1):
        multiply_panels(p, row_count, column_count)
        return
    # At most WIDTH / 4 columns would leave most of each vector empty.
    for i in range(row_count):
        store(p.out + i * p.out_stride,
              splat(0) if p.c == NULL else splat(p.beta) * load(p.c + i * p.c_stride))
    for i in range(column_count):
        add_product_column(&p, row_count, i)
