"""Weighted sums and squares of each column about an origin, in float64."""

from libc.math cimport INFINITY

from block cimport INDEXED, ROW_MAJOR, Block, BlockBuffer, get_values
from matrix cimport (
    Matrix, allocate_buffers, choose_block_row_count, gather_rows, read_column, view_rows, wrap_array,
    wrap_matrix)
from platform cimport isize, prefetch
from runtime cimport RowReduction, copy_to_array, get_address
from simd cimport (
    WIDTH, fill, load, real, round_up_to_vector, select_if_greater, splat, store, vec, vector_max, vector_min)

cdef enum:
    MAX_BLOCK_ROWS = 256
    PREFETCH_ELEMENTS = 32


cdef class DenseMoments(RowReduction):
    """`sums` has padded rows: sums, squares, extremes among rows of positive weight, and nonzeros' weight."""

    cdef Matrix X, sample_weight
    cdef isize width
    cdef BlockBuffer* buffers

    cdef void initialize_sums(self, double* sums) noexcept nogil:
        fill(<real*>sums, 0, 2 * self.width)
        fill(<real*>sums + 2 * self.width, INFINITY, self.width)
        fill(<real*>sums + 3 * self.width, -INFINITY, self.width)
        fill(<real*>sums + 4 * self.width, 0, self.width)

    cdef void merge_sums(self, double* total, const double* sums) noexcept nogil:
        cdef isize j, width = self.width
        for j in range(2 * width):
            total[j] += sums[j]
        for j in range(2 * width, 3 * width):
            total[j] = min(total[j], sums[j])
            total[j + width] = max(total[j + width], sums[j + width])
            total[j + 2 * width] += sums[j + 2 * width]

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef Block block = gather_rows(&self.X, NULL, start, count, self.buffers + thread, 0)
        cdef real weights[MAX_BLOCK_ROWS]
        cdef isize i, j, width = self.width
        cdef vec x, weighted, total, square, minimum, maximum, origin, nonzero
        read_column(&self.sample_weight, 0, NULL, start, count, weights, 1)
        for j in range(width // WIDTH):
            total = square = nonzero = splat(0)
            origin = load(self.X.shift + j * WIDTH)
            minimum, maximum = load(sums + 2 * width), load(sums + 3 * width)
            for i in range(count):
                x = load(get_values(&block) + i * width + j * WIDTH)
                weighted = x * splat(weights[i])
                total += weighted
                square += weighted * x
                nonzero += select_if_greater(vector_max(x + origin, -x - origin), splat(0), splat(weights[i]),
                                             splat(0))
                if weights[i] > 0:
                    minimum, maximum = vector_min(minimum, x), vector_max(maximum, x)
            store(sums, load(sums) + total)
            store(sums + width, load(sums + width) + square)
            store(sums + 2 * width, minimum)
            store(sums + 3 * width, maximum)
            store(sums + 4 * width, load(sums + 4 * width) + nonzero)
            sums += WIDTH


cdef class IndexedMoments(RowReduction):
    """Over each column's stored elements: sum, squares, weight, count of weights > 0, nonzeros' weight."""

    cdef Matrix X, sample_weight
    cdef const real* origin
    cdef BlockBuffer* buffers

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef Block block = view_rows(&self.X, start, count, self.buffers + thread)
        cdef real weights[MAX_BLOCK_ROWS]
        cdef isize i, offset, last_offset = block.row_offsets[count] - 1
        cdef double x
        cdef double* column
        read_column(&self.sample_weight, 0, NULL, start, count, weights, 1)
        for i in range(count):
            for offset in range(block.row_offsets[i], block.row_offsets[i + 1]):
                prefetch(sums + 5 * <isize>block.indices[min(offset + PREFETCH_ELEMENTS, last_offset)])
                x = get_values(&block)[offset] - self.origin[block.indices[offset]]
                column = sums + 5 * <isize>block.indices[offset]
                column[0] += weights[i] * x
                column[1] += weights[i] * x * x
                column[2] += weights[i]
                column[3] += weights[i] > 0
                column[4] += weights[i] * (get_values(&block)[offset] != 0)


cdef compute_dense_moments(matrix, sample_weight, origin, int thread_count):
    cdef DenseMoments task = DenseMoments()
    cdef Matrix X = wrap_matrix(task, matrix, origin, None)
    task.X, task.sample_weight, task.width = X, wrap_array(sample_weight), round_up_to_vector(X.column_count)
    cdef isize row_count = (
        choose_block_row_count(&X, 1 << 14, 4, MAX_BLOCK_ROWS) if X.layout == ROW_MAJOR or X.column_count == 1
        else choose_block_row_count(&X, 1 << 17, 32, MAX_BLOCK_ROWS))
    task.partition_rows(X.row_count, min(row_count, X.row_count), task.width, 5 * task.width, thread_count)
    task.buffers = allocate_buffers(task, &X, task.block_row_count, task.width, task.thread_count)
    task.run()
    return copy_to_array(task.sums, 5, X.column_count, task.width)


def compute_moments(matrix, sample_weight, origin, int thread_count):
    cdef IndexedMoments task = IndexedMoments()
    cdef Matrix X = wrap_matrix(task, matrix, None, None)
    if X.layout != INDEXED:
        return compute_dense_moments(matrix, sample_weight, origin, thread_count)
    task.X, task.sample_weight, task.origin = X, wrap_array(sample_weight), <const real*>get_address(origin)
    task.partition_rows(X.row_count, choose_block_row_count(&X, 1 << 15, 1, MAX_BLOCK_ROWS),
                        8 * X.mean_row_nnz, 5 * X.column_count, thread_count)
    task.buffers = allocate_buffers(task, &X, task.block_row_count, 0, task.thread_count)
    task.run()
    return copy_to_array(task.sums, X.column_count, 5, 5).T
