# The cross table of two categorical columns: its construction, products and connected components.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from matrix cimport Matrix, allocate_reals, get_element, read_column, read_levels, wrap_array, wrap_matrix
from platform cimport isize, prefetch
from runtime cimport ParallelTask, RowReduction, copy_to_array, create_array, create_vector, get_address
from simd cimport WIDTH, load, real, round_up_to_vector, splat, store, vec


cdef class PairCounts(RowReduction):
    """`sums` is the weight of each pair of levels of two coded columns."""

    cdef Matrix levels, sample_weight
    cdef isize first, second, first_start, second_start, second_size

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef int32_t first_levels[LEVEL_BLOCK_ROWS]
        cdef int32_t second_levels[LEVEL_BLOCK_ROWS]
        cdef real weights[LEVEL_BLOCK_ROWS]
        cdef isize i, size = self.second_size
        read_levels(&self.levels, self.first, start, count, first_levels)
        read_levels(&self.levels, self.second, start, count, second_levels)
        read_column(&self.sample_weight, 0, NULL, start, count, weights, 1)
        sums -= self.first_start * size + self.second_start
        for i in range(count):
            if (first_levels[i] | second_levels[i]) >= 0:
                sums[first_levels[i] * size + second_levels[i]] += weights[i]


def count_level_pairs(levels, sample_weight, isize first, isize second, int thread_count):
    cdef PairCounts task = PairCounts()
    a, b = levels.coded[first], levels.coded[second]
    task.levels, task.sample_weight = wrap_matrix(task, levels, None, None), wrap_array(sample_weight)
    task.first, task.second, task.first_start, task.second_start = first, second, a.start, b.start
    task.second_size = b.size
    task.partition_rows(task.levels.row_count, LEVEL_BLOCK_ROWS, 4, a.size * b.size, thread_count)
    task.run()
    return copy_to_array(task.sums, a.size, b.size, b.size)


def list_level_pairs(levels, sample_weight, isize first, isize second):
    """Return the CSR arrays of the cross table, by a counting sort. Unit weights give no data."""
    cdef ParallelTask owner = ParallelTask()
    cdef Matrix m = wrap_matrix(owner, levels, None, None), weights = wrap_array(sample_weight)
    cdef isize first_start = levels.coded[first].start, second_start = levels.coded[second].start
    cdef isize i, next_level, phase, start, count, size = levels.coded[first].size
    cdef cnp.npy_intp length = size + 2
    cdef cnp.ndarray offset_array = cnp.PyArray_ZEROS(1, &length, cnp.NPY_INT64, 0)
    cdef int64_t* offsets = <int64_t*>get_address(offset_array)
    cdef int32_t* indices = NULL
    cdef real* data = NULL
    cdef int32_t first_levels[LEVEL_BLOCK_ROWS]
    cdef int32_t second_levels[LEVEL_BLOCK_ROWS]
    cdef real block_weights[LEVEL_BLOCK_ROWS]
    index_array = data_array = None
    for phase in range(2):
        with nogil:
            start = 0
            while start < m.row_count:
                count = min(<isize>LEVEL_BLOCK_ROWS, m.row_count - start)
                read_levels(&m, first, start, count, first_levels)
                read_levels(&m, second, start, count, second_levels)
                read_column(&weights, 0, NULL, start, count, block_weights, 1)
                for i in range(count):
                    next_level = first_levels[min(i + PREFETCH_LEVELS, count - 1)]
                    if phase and next_level >= 0:
                        prefetch(indices + offsets[next_level - first_start + 1])
                    if (first_levels[i] | second_levels[i]) < 0 or block_weights[i] == 0:
                        continue
                    if phase:
                        indices[offsets[first_levels[i] - first_start + 1]] = second_levels[i] - second_start
                        if data != NULL:
                            data[offsets[first_levels[i] - first_start + 1]] = block_weights[i]
                    offsets[first_levels[i] - first_start + 2 - phase] += 1
                start += count
        if phase == 0:
            for i in range(size):
                offsets[i + 2] += offsets[i + 1]
            length = offsets[size + 1]
            index_array = cnp.PyArray_EMPTY(1, &length, cnp.NPY_INT32, 0)
            data_array = None if sample_weight is None else create_vector(length)
            indices, data = <int32_t*>get_address(index_array), <real*>get_address(data_array)
    return offset_array[:size + 1], index_array, data_array


cdef class CrossProduct(RowReduction):
    """For a CSR cross table C and padded rows x: C x into `out`, or else C^T x into `sums`."""

    cdef const int64_t* offsets
    cdef const int32_t* indices
    cdef const real* data
    cdef const real* x
    cdef real* out
    cdef isize width

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef isize i, j, k, width = self.width
        cdef const int32_t* indices = self.indices
        cdef const real* data = self.data
        cdef const real* x
        cdef real* out
        cdef vec total
        for j in range(width // WIDTH):
            x, out = self.x + j * WIDTH, <real*>sums + j * WIDTH
            for i in range(start, start + count):
                if self.out != NULL:
                    total = splat(0)
                    for k in range(self.offsets[i], self.offsets[i + 1]):
                        total += load(x + indices[k] * width) * splat(1 if data == NULL else data[k])
                    store(self.out + i * width + j * WIDTH, total)
                    continue
                total = load(x + i * width)
                for k in range(self.offsets[i], self.offsets[i + 1]):
                    store(out + indices[k] * width,
                          load(out + indices[k] * width) + total * splat(1 if data == NULL else data[k]))


def multiply_cross_table(table, x, bint is_transposed, int thread_count):
    cdef CrossProduct task = CrossProduct()
    cdef isize i, j, row_count = len(table.indptr) - 1, column_count = table.column_count
    cdef Matrix source = wrap_array(x)
    cdef isize width = round_up_to_vector(source.column_count)
    cdef real* padded = allocate_reals(task, source.row_count * width)
    for i in range(source.row_count):
        for j in range(source.column_count):
            padded[i * width + j] = get_element(&source, i, j, 0)
    task.offsets, task.indices = <int64_t*>get_address(table.indptr), <int32_t*>get_address(table.indices)
    task.data, task.x, task.width = <real*>get_address(table.data), padded, width
    out = None if is_transposed else create_array(row_count, width, False)
    task.out = <real*>get_address(out)
    task.partition_rows(row_count, 64, (1 + len(table.indices) // row_count) * (2 + width // 4),
                        column_count * width * is_transposed, thread_count)
    task.run()
    if is_transposed:
        return copy_to_array(task.sums, column_count, source.column_count, width)
    return out[:, :source.column_count]


cdef inline int32_t find_root(int32_t* parents, int32_t node) noexcept nogil:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


def count_components(table):
    """Return the number of connected components among the columns, which rows connect."""
    cdef ParallelTask owner = ParallelTask()
    cdef const int64_t* offsets = <const int64_t*>get_address(table.indptr)
    cdef const int32_t* indices = <const int32_t*>get_address(table.indices)
    cdef isize i, k, count = table.column_count
    cdef int32_t* parents = <int32_t*>owner.allocate(4 * count)
    cdef int32_t root, other
    for i in range(count):
        parents[i] = i
    for i in range(len(table.indptr) - 1):
        for k in range(offsets[i] + 1, offsets[i + 1] if count > 1 else 0):
            root, other = find_root(parents, indices[offsets[i]]), find_root(parents, indices[k])
            parents[other] = root
            count -= root != other
    return count
