# The Gram matrix of the design, from dense blocks.

from cpython.exc cimport PyErr_CheckSignals

from matrix cimport Prefetcher, advance_prefetcher, allocate_reals, create_prefetcher
from platform cimport ceil_div, clamp, isize
from runtime cimport ParallelTask, create_array, get_address
from simd cimport REGISTERS, WIDTH, fill, horizontal_sums, load, load_once, real, splat, store, vec

cdef enum:
    TILE_SIDE = 4  # sums are kept in square tiles, which cover the lower triangle
    TILE_SIZE = TILE_SIDE * TILE_SIDE
    PATCH_TILES = 16  # along the side of one work item of a wide matrix
    MAX_NARROW_COLUMNS = 256  # beyond which threads share one matrix
    READ_ITEM_ROWS = 64


cdef inline isize count_triangle(isize side) noexcept nogil:
    return side * (side + 1) // 2


cdef inline void add_tile(
    const real* a, const real* b, isize stride, isize length, real* out, int height, bint is_diagonal
) noexcept nogil:
    """Add the dot products of `height` columns from a with TILE_SIDE columns from b."""
    cdef vec sums[TILE_SIZE]
    cdef vec right[TILE_SIDE]
    cdef vec left
    cdef isize i = 0
    cdef int r, c
    for r in range(height * TILE_SIDE):
        sums[r] = splat(0)
    while i < length:
        for c in range(TILE_SIDE):
            right[c] = load_once(b + c * stride + i)
        for r in range(height):
            left = right[r] if is_diagonal else load_once(a + r * stride + i)
            for c in range(TILE_SIDE):
                if c <= r or not is_diagonal:
                    sums[r * TILE_SIDE + c] += left * right[c]
        i += WIDTH
    for r in range(height * TILE_SIDE // WIDTH):
        store(out + r * WIDTH, load(out + r * WIDTH) + horizontal_sums(sums + r * WIDTH))


cdef void add_tiles(
    const real* block, isize stride, isize length, real* sums, isize row_start, isize row_stop,
    isize column_start, isize column_stop, Prefetcher prefetcher,
) noexcept nogil:
    """Add a column-major block's products to a range of the lower triangle, counted in tiles."""
    cdef isize i, j
    cdef const real* a
    cdef const real* b
    cdef real* out
    for i in range(row_start, row_stop):
        a = block + i * TILE_SIDE * stride
        for j in range(column_start, min(column_stop, i + 1)):
            b, out = block + j * TILE_SIDE * stride, sums + (count_triangle(i) + j) * TILE_SIZE
            advance_prefetcher(&prefetcher)
            if i == j:
                add_tile(a, b, stride, length, out, TILE_SIDE, True)
            elif REGISTERS == 32:
                add_tile(a, b, stride, length, out, TILE_SIDE, False)
            else:
                add_tile(a, b, stride, length, out, 2, False)
                add_tile(a + 2 * stride, b, stride, length, out + 2 * TILE_SIDE, 2, False)


cdef class NarrowGram(TermReduction):
    cdef isize tile_count

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef real* block = self.scratch + thread * self.scratch_size
        read_design(&self.terms, start, count, block, self.stride)
        add_tiles(block, self.stride, count, sums, 0, self.tile_count, 0, self.tile_count,
                  create_prefetcher(&self.terms.X, start + count, count, self.sum_count // TILE_SIZE))


cdef class WideGram(ParallelTask):
    """Threads fill one block by rows, and then each updates patches of the one matrix."""

    cdef Terms terms
    cdef real* block
    cdef real* sums
    cdef isize tile_count, patch_count, stride, start, count
    cdef bint is_reading

    cdef void run_item(self, isize item, int thread) noexcept nogil:
        cdef isize row, column
        if self.is_reading:
            row = item * READ_ITEM_ROWS
            read_design(&self.terms, self.start + row, min(<isize>READ_ITEM_ROWS, self.count - row),
                        self.block + row, self.stride)
        else:
            row = (self.patch_count - 1 - item // self.patch_count) * PATCH_TILES
            column = item % self.patch_count * PATCH_TILES
            add_tiles(self.block, self.stride, self.count, self.sums, row,
                      min(row + PATCH_TILES, self.tile_count),
                      column, column + PATCH_TILES, create_prefetcher(&self.terms.X, 0, 0, 1))

    cdef int run(self) except -1:
        cdef isize row_count = clamp((1 << 30) // self.tile_count ** 2 // 64 * 64, 64, 16 * REGISTERS)
        self.stride, self.patch_count = row_count + WIDTH, ceil_div(self.tile_count, PATCH_TILES)
        self.block = allocate_reals(self, self.tile_count * TILE_SIDE * self.stride)
        self.sums = allocate_reals(self, count_triangle(self.tile_count) * TILE_SIZE)
        while self.start < self.terms.X.row_count:
            self.count = min(row_count, self.terms.X.row_count - self.start)
            with nogil:
                self.is_reading = True
                self.run_parallel_for(ceil_div(self.count, READ_ITEM_ROWS))
                self.is_reading = False
                self.run_parallel_for(self.patch_count * self.patch_count)
            self.start += self.count
            PyErr_CheckSignals()
        return 0


cdef inline unpack_triangle(const real* sums, isize width, isize side):
    """Return the symmetric matrix whose lower triangle is packed as tiles with this `side`."""
    matrix = create_array(width, width, False)
    cdef real* out = <real*>get_address(matrix)
    cdef isize i, j, row_start
    # Sixteen rows at a time, so that their transposes fill whole cache lines.
    for row_start in range(0, width, 16):
        for j in range(min(row_start + 16, width)):
            for i in range(max(row_start, j), min(row_start + 16, width)):
                out[i * width + j] = out[j * width + i] = sums[
                    (count_triangle(i // side) + j // side) * side * side + i % side * side + j % side]
        PyErr_CheckSignals()
    return matrix


def compute_gram(dataset, basis, offsets, cholesky_factor, int thread_count):
    cdef NarrowGram narrow = NarrowGram()
    cdef WideGram wide
    cdef Terms terms = wrap_terms(narrow, dataset, basis)
    terms.offsets, terms.cholesky_factor = <real*>get_address(offsets), <real*>get_address(cholesky_factor)
    cdef isize thread, width = terms.count + terms.y.column_count + 1
    cdef isize tile_count = ceil_div(width, TILE_SIDE), size = count_triangle(tile_count) * TILE_SIZE
    packed = compute_packed_gram(dataset, basis, thread_count) if offsets is None else None
    if packed is not None:
        return unpack_triangle(<real*>get_address(packed), width, 1)
    if width > MAX_NARROW_COLUMNS:
        wide = WideGram()
        wide.terms, wide.tile_count, wide.thread_count = terms, tile_count, thread_count
        wide.run()
        return unpack_triangle(wide.sums, width, TILE_SIDE)
    narrow.terms, narrow.tile_count = terms, tile_count
    narrow.prepare(choose_term_row_count(width, 1 << 15, 256, 512), tile_count * TILE_SIDE,
                   2 * width + size // 16, size, thread_count)
    for thread in range(narrow.thread_count):
        fill(narrow.scratch + thread * narrow.scratch_size + width * narrow.stride, 0,
             (tile_count * TILE_SIDE - width) * narrow.stride)
    narrow.run()
    return unpack_triangle(narrow.sums, width, TILE_SIDE)
