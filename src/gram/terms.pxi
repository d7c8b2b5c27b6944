# Column-major blocks of polynomial terms and targets.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from block cimport COLUMN_MAJOR, Block, wrap_dense
from linear cimport store_predictions
from matrix cimport (
    Matrix, copy_padded, is_present, read_column, read_columns, read_targets, wrap_array, wrap_matrix)
from microkernels cimport MatvecOperands
from platform cimport CACHE_LINE_BYTES, ceil_div, clamp, isize
from products cimport add_matvec
from runtime cimport ParallelTask, RowReduction, create_array, get_address
from simd cimport WIDTH, fill, load, real, round_up_to_vector, splat, square_root, store, vec

cdef struct Terms:
    # The first terms are the inputs u = (x - center) * scale. Each later one is a product:
    # term j = term parents[j] * input factors[j]. The centered targets follow the terms.
    Matrix X, y, sample_weight
    isize count
    const int64_t* parents
    const int64_t* factors
    const real* center  # of the inputs, then the targets
    const real* scale
    const real* offsets  # if set, subtracted from the terms
    const real* cholesky_factor  # if set, the terms are divided by this column-major upper triangle


cdef Terms wrap_terms(ParallelTask owner, dataset, basis) except *:
    cdef Matrix X = wrap_matrix(owner, dataset.X, None, None), y = wrap_array(dataset.y)
    monomials = basis.monomials
    return Terms(X, y, wrap_array(dataset.sample_weight), monomials.count,
                 <const int64_t*>get_address(monomials.parents),
                 <const int64_t*>get_address(monomials.factors),
                 copy_padded(owner, basis.center, X.column_count + y.column_count, 0),
                 copy_padded(owner, basis.scale, X.column_count, 1), NULL, NULL)


cdef void read_terms(const Terms* t, isize start, isize count, real* out, isize stride) noexcept nogil:
    cdef isize i, j
    cdef const real* parent
    cdef const real* factor
    read_columns(&t.X, start, count, out, stride, t.center, t.scale)
    for j in range(t.X.column_count, t.count):
        parent, factor = out + t.parents[j] * stride, out + t.factors[j] * stride
        for i in range(ceil_div(count, WIDTH)):
            store(out + j * stride + i * WIDTH, load(parent + i * WIDTH) * load(factor + i * WIDTH))


cdef void read_design(const Terms* t, isize start, isize count, real* out, isize stride) noexcept nogil:
    """Write sqrt(s) * [(terms - offsets) / cholesky_factor, targets, 1], padded with zero rows."""
    cdef isize i, j, width = t.count + t.y.column_count
    cdef real* sqrt_weights = out + width * stride
    cdef real* column
    cdef vec offset
    cdef bint is_weighted = is_present(&t.sample_weight)
    read_terms(t, start, count, out, stride)
    read_targets(&t.y, NULL, start, count, out + t.count * stride, stride)
    read_column(&t.sample_weight, 0, NULL, start, count, sqrt_weights, 1)
    for i in range(ceil_div(count, WIDTH) if is_weighted else 0):
        store(sqrt_weights + i * WIDTH, square_root(load(sqrt_weights + i * WIDTH)))
    for j in range(width):
        column = out + j * stride
        if j >= t.count:
            offset = splat(t.center[j - t.count + t.X.column_count])
        else:
            offset = splat(t.offsets[j] if t.offsets != NULL else 0)
        i = 0 if is_weighted or j >= t.count or t.offsets != NULL else count // WIDTH * WIDTH
        while i < count:
            store(column + i, (load(column + i) - offset) * load(sqrt_weights + i))
            i += WIDTH
    if t.cholesky_factor != NULL:
        whiten_terms(out, stride, count, t.cholesky_factor, t.count)


cdef isize choose_term_row_count(isize column_count, isize byte_count, isize lower, isize upper) noexcept:
    return clamp(byte_count // (8 * column_count) // (2 * WIDTH) * (2 * WIDTH), lower, upper)


cdef class TermReduction(RowReduction):
    cdef Terms terms
    cdef isize stride, scratch_size
    cdef real* scratch

    cdef int prepare(
        self, isize block_row_count, isize column_count, isize row_work, isize sum_count, int thread_count
    ) except -1:
        """Give each thread scratch for a block of `column_count` columns."""
        cdef isize row_count = self.terms.X.row_count
        self.partition_rows(row_count, min(block_row_count, round_up_to_vector(row_count)), row_work,
                            sum_count, thread_count)
        self.stride = self.block_row_count + WIDTH  # so that columns map to different cache sets
        self.scratch_size = column_count * self.stride + CACHE_LINE_BYTES
        self.scratch = <real*>self.allocate(self.thread_count * self.scratch_size * sizeof(real), False)
        return 0


cdef class DesignCopy(TermReduction):
    cdef real* out

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef real* block = self.scratch + thread * self.scratch_size
        cdef isize j
        read_design(&self.terms, start, count, block, self.stride)
        for j in range(self.terms.count + self.terms.y.column_count + 1):
            memcpy(self.out + j * self.row_count + start, block + j * self.stride, count * sizeof(real))


cdef class TermPrediction(TermReduction):
    cdef const real* coefficients
    cdef real* out
    cdef isize output_count

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef isize k, term_count = self.terms.count
        cdef real* values = self.scratch + thread * self.scratch_size
        cdef real* run = values + term_count * self.stride
        cdef Block block = wrap_dense(COLUMN_MAJOR, values, count, term_count, self.stride)
        read_terms(&self.terms, start, count, values, self.stride)
        for k in range(self.output_count):
            fill(run, self.coefficients[k * (term_count + 1) + term_count], count)
            add_matvec(&block, MatvecOperands(self.coefficients + k * (term_count + 1), 0, run, 0, 1))
            sums[0] += store_predictions(run, count, self.out + start * self.output_count + k,
                                         self.output_count)


def compute_design(dataset, basis, int thread_count):
    cdef DesignCopy task = DesignCopy()
    task.terms = wrap_terms(task, dataset, basis)
    cdef isize width = task.terms.count + task.terms.y.column_count + 1
    task.prepare(choose_term_row_count(width, 1 << 17, 2 * WIDTH, 256), width, 2 * width, 0, thread_count)
    out = create_array(width, task.row_count, False)
    task.out = <real*>get_address(out)
    task.run()
    return out.T


def predict_terms(dataset, basis, coefficients, int thread_count):
    result = predict_indexed_terms(dataset, basis, coefficients, thread_count)
    if result is not None:
        return result
    cdef TermPrediction task = TermPrediction()
    task.terms = wrap_terms(task, dataset, basis)
    cdef isize width = task.terms.count + 1
    task.coefficients, task.output_count = <const real*>get_address(coefficients), len(coefficients)
    task.prepare(choose_term_row_count(width, 1 << 15, 2 * WIDTH, 256), width, width * task.output_count, 1,
                 thread_count)
    out = create_array(task.row_count, task.output_count, False)
    task.out = <real*>get_address(out)
    task.run()
    return out, task.sums[0] == 0
