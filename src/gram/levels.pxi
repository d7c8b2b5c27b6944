# Sums of rows for each level of a categorical column.

from libc.stdint cimport int32_t

from matrix cimport Matrix, load_transposed, read_column, read_levels, read_targets, wrap_matrix
from microkernels cimport add_multiple
from platform cimport ceil_div, isize, prefetch
from runtime cimport copy_to_array, get_address
from simd cimport MAX_WIDTH, WIDTH, load, real, round_up_to_vector, splat, store, vec

cdef enum:
    LEVEL_BLOCK_ROWS = 256
    PREFETCH_LEVELS = 16


cdef class LevelSums(TermReduction):
    """`sums` has a padded row of sum s [terms, y - center, 1] for each level."""

    cdef Matrix levels
    cdef isize width, padded_width

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef const Terms* t = &self.terms
        cdef isize i, j, g, stride = self.stride, width = self.width, padded_width = self.padded_width
        cdef real* columns = self.scratch + thread * self.scratch_size
        cdef real* weights = columns + (width - 1) * stride
        cdef real* rows = columns + width * stride
        cdef real* out
        cdef int32_t indices[LEVEL_BLOCK_ROWS]
        cdef vec v[MAX_WIDTH]
        cdef vec center
        cdef int r
        read_terms(t, start, count, columns, stride)
        read_targets(&t.y, NULL, start, count, columns + t.count * stride, stride)
        read_column(&t.sample_weight, 0, NULL, start, count, weights, 1)
        for j in range(width - 1):
            center = splat(t.center[j - t.count + t.X.column_count] if j >= t.count else 0)
            out = columns + j * stride
            for i in range(ceil_div(count, WIDTH)):
                store(out + i * WIDTH, (load(out + i * WIDTH) - center) * load(weights + i * WIDTH))
        for i in range(ceil_div(count, WIDTH)):
            for j in range(padded_width // WIDTH):
                load_transposed(v, <const char*>(columns + (j * stride + i) * WIDTH), stride * sizeof(real),
                                min(<isize>WIDTH, width - j * WIDTH), WIDTH, False, 0)
                for r in range(WIDTH):
                    store(rows + (i * WIDTH + r) * padded_width + j * WIDTH, v[r])
        for g in range(self.levels.coded_count):
            read_levels(&self.levels, g, start, count, indices)
            for i in range(count):
                prefetch(sums + indices[min(i + PREFETCH_LEVELS, count - 1)] * padded_width)
                if indices[i] >= 0:
                    add_vectors(sums + indices[i] * padded_width, rows + i * padded_width, padded_width)


cdef inline void add_vectors(real* out, const real* values, isize length) noexcept nogil:
    cdef isize j = 0
    while j < length:
        store(out + j, load(out + j) + load(values + j))
        j += WIDTH


def sum_by_level(numeric_dataset, levels, basis, int thread_count):
    cdef LevelSums task = LevelSums()
    task.terms, task.levels = wrap_terms(task, numeric_dataset, basis), wrap_matrix(task, levels, None, None)
    task.width = task.terms.count + task.terms.y.column_count + 1
    task.padded_width = round_up_to_vector(task.width)
    task.prepare(choose_term_row_count(2 * task.width, 1 << 15, 2 * WIDTH, LEVEL_BLOCK_ROWS),
                 task.width + task.padded_width, task.width + 4 * task.levels.coded_count,
                 task.levels.column_count * task.padded_width, thread_count)
    task.run()
    return copy_to_array(task.sums, task.levels.column_count, task.width, task.padded_width)


def add_rows_by_code(out_array, codes_array, values_array, multiplier_array):
    """out[codes[i]] += multipliers[i] * values[i], for row-major arrays."""
    cdef real* out = <real*>get_address(out_array)
    cdef const int32_t* codes = <const int32_t*>get_address(codes_array)
    cdef const real* values = <const real*>get_address(values_array)
    cdef const real* multipliers = <const real*>get_address(multiplier_array)
    cdef isize i, count = len(codes_array), width = out_array.shape[1], stride = values_array.strides[0] // 8
    with nogil:
        for i in range(count):
            prefetch(out + codes[min(i + PREFETCH_LEVELS, count - 1)] * width)
            add_multiple(out + codes[i] * width, values + i * stride, multipliers[i], width)
