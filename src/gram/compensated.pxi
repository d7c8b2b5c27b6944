# Residuals, their products with the terms, and changes of basis, in double-double arithmetic.

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from block cimport COLUMN_MAJOR
from double_double cimport DoubleDouble, add_dd, load_dd, multiply_dd, pack_dd, store_dd, two_sum
from matrix cimport is_present, read_column, read_columns
from platform cimport ceil_div, isize
from runtime cimport copy_to_array, get_address
from simd cimport WIDTH, get_lane, load, load_first, real, splat, store, store_first, vec


cdef class CompensatedGradient(TermReduction):
    """For each output, `sums` has a DoubleDouble for each of sum s r t, sum s r and sum s r^2."""

    cdef const real* high  # the coefficients, with each output's intercept last
    cdef const real* low
    cdef isize output_count

    cdef void merge_sums(self, double* total, const double* sums) noexcept nogil:
        cdef isize j
        for j in range(0, self.output_count * (self.terms.count + 2)):
            store_dd(total + 2 * WIDTH * j, WIDTH,
                     add_dd(load_dd(total + 2 * WIDTH * j, WIDTH), load_dd(sums + 2 * WIDTH * j, WIDTH)))

    cdef void read_exact_terms(self, isize start, isize count, real* block, isize low_offset) noexcept nogil:
        cdef Terms* t = &self.terms
        cdef isize i, j, stride = self.stride
        cdef real* column
        cdef const real* parent
        cdef const real* factor
        cdef vec center, scale
        cdef DoubleDouble u
        read_columns(&t.X, start, count, block, stride, NULL, NULL)
        for j in range(t.X.column_count):
            column, center = block + j * stride, splat(-t.center[j])
            scale = splat(t.scale[j])  # a power of two, so exact
            for i in range(ceil_div(count, WIDTH)):
                u = two_sum(load(column + i * WIDTH), center)
                store_dd(column + i * WIDTH, low_offset, pack_dd(u.high * scale, u.low * scale))
        for j in range(t.X.column_count, t.count):
            parent, factor = block + t.parents[j] * stride, block + t.factors[j] * stride
            for i in range(ceil_div(count, WIDTH)):
                store_dd(block + j * stride + i * WIDTH, low_offset, multiply_dd(
                    load_dd(parent + i * WIDTH, low_offset), load_dd(factor + i * WIDTH, low_offset)))

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef Terms* t = &self.terms
        cdef isize i, j, k, stride = self.stride, term_count = t.count
        cdef isize low_offset = (term_count + 1) * stride, vector_count = ceil_div(count, WIDTH)
        cdef real* block = self.scratch + thread * self.scratch_size
        cdef real* residuals = block + term_count * stride
        cdef real* weights = block + 2 * low_offset
        cdef const real* high
        cdef const real* low
        cdef vec center, squares
        cdef DoubleDouble coefficient, r, weighted, gradient
        self.read_exact_terms(start, count, block, low_offset)
        read_column(&t.sample_weight, 0, NULL, start, count, weights, 1)
        for k in range(self.output_count):
            high, low = self.high + k * (term_count + 1), self.low + k * (term_count + 1)
            read_column(&t.y, k, NULL, start, count, residuals, 0)
            center = splat(-t.center[t.X.column_count + k] if is_present(&t.y) else 0)
            coefficient = pack_dd(splat(-high[term_count]), splat(-low[term_count]))
            for i in range(vector_count):
                store_dd(residuals + i * WIDTH, low_offset,
                         add_dd(two_sum(load(residuals + i * WIDTH), center), coefficient))
            for j in range(term_count):
                coefficient = pack_dd(splat(-high[j]), splat(-low[j]))
                for i in range(vector_count):
                    store_dd(residuals + i * WIDTH, low_offset, add_dd(
                        load_dd(residuals + i * WIDTH, low_offset),
                        multiply_dd(coefficient, load_dd(block + j * stride + i * WIDTH, low_offset))))
            squares, gradient = splat(0), load_dd(sums + 2 * WIDTH * term_count, WIDTH)
            for i in range(vector_count):
                r = two_sum(load(residuals + i * WIDTH), load(residuals + low_offset + i * WIDTH))
                weighted = multiply_dd(r, pack_dd(load(weights + i * WIDTH), splat(0)))
                store_dd(residuals + i * WIDTH, low_offset, weighted)
                squares += weighted.high * r.high
                gradient = add_dd(gradient, weighted)
            store_dd(sums + 2 * WIDTH * term_count, WIDTH, gradient)
            for j in range(term_count):
                gradient = load_dd(sums, WIDTH)
                for i in range(vector_count):
                    gradient = add_dd(gradient, multiply_dd(load_dd(residuals + i * WIDTH, low_offset),
                                                            load_dd(block + j * stride + i * WIDTH,
                                                                    low_offset)))
                store_dd(sums, WIDTH, gradient)
                sums += 2 * WIDTH
            store(sums + 2 * WIDTH, load(sums + 2 * WIDTH) + squares)
            sums += 4 * WIDTH


def compute_compensated_gradient(dataset, basis, high, low, int thread_count):
    cdef CompensatedGradient task = CompensatedGradient()
    task.terms = wrap_terms(task, dataset, basis)
    task.high, task.low, task.output_count = <real*>get_address(high), <real*>get_address(low), len(high)
    cdef isize i, j, width = task.terms.count + 2, size = width * task.output_count
    cdef isize min_row_count = 128 if task.terms.X.layout == COLUMN_MAJOR else 32
    task.prepare(choose_term_row_count(2 * width, 1 << 15, min_row_count, 256), 2 * width - 1, 4 * size,
                 2 * WIDTH * size, thread_count)
    task.run()
    cdef const double* lanes
    cdef DoubleDouble total
    for j in range(size):
        lanes, total = task.sums + 2 * WIDTH * j, pack_dd(splat(0), splat(0))
        for i in range(WIDTH):
            total = add_dd(total, pack_dd(splat(lanes[i]), splat(lanes[WIDTH + i])))
        task.sums[j] = get_lane(total.high + total.low, 0)
    return (copy_to_array(task.sums + width - 1, task.output_count, 1, width)[:, 0],
            copy_to_array(task.sums, task.output_count, width - 1, width))


def apply_row_operations(high_array, low_array, row_operations, multiplier_array):
    cdef real* high = <real*>get_address(high_array)
    cdef real* low = <real*>get_address(low_array)
    cdef const int64_t* operation = <const int64_t*>get_address(row_operations)
    cdef const real* multipliers = <const real*>get_address(multiplier_array)
    cdef isize index, j, target, source, width = high_array.shape[1]
    cdef int count
    cdef DoubleDouble value
    for index in range(len(row_operations)):
        for j in range(ceil_div(width, WIDTH)):
            count = min(<isize>WIDTH, width - j * WIDTH)
            target, source = operation[0] * width + j * WIDTH, operation[1] * width + j * WIDTH
            value = add_dd(
                pack_dd(load_first(high + target, count), load_first(low + target, count)),
                multiply_dd(pack_dd(load_first(high + source, count), load_first(low + source, count)),
                            pack_dd(splat(multipliers[operation[2]]), splat(0))))
            value = two_sum(value.high, value.low)
            store_first(high + target, value.high, count)
            store_first(low + target, value.low, count)
        operation += 3
        if index % 256 == 255:
            PyErr_CheckSignals()
