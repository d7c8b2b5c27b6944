# The nonzero polynomial terms of sparse rows, and predictions from them.

from libc.stdint cimport int32_t, int64_t

from block cimport Block, BlockBuffer, get_values
from matrix cimport Matrix, allocate_buffers, allocate_reals, choose_block_row_count, view_rows, wrap_matrix
from microkernels cimport indexed_dot
from platform cimport CACHE_LINE_BYTES, isize
from runtime cimport RowReduction, create_array, get_address
from simd cimport real

cdef enum:
    MAX_DENSITY_INVERSE = 8  # a denser design is faster in dense blocks

cdef struct TermRow:
    const int32_t* indices
    const real* values
    isize count


cdef class IndexedTermReduction(RowReduction):
    """Expands each row into its nonzero polynomial terms, in the order of their indices."""

    cdef Matrix X
    cdef BlockBuffer* buffers
    cdef isize term_count, degree, mean_term_count, capacity
    cdef bint interaction_only
    cdef const int32_t* child_offsets  # term t times input j is term child_offsets[t] + j
    cdef int32_t* term_indices  # for each thread: the indices, then the position of each last factor
    cdef real* term_values

    cdef bint wrap_inputs(self, dataset, basis) except -1:
        """Return whether the design is sparse enough."""
        cdef isize g, nnz
        cdef double count = 1, total = 0
        if not dataset.X.is_sparse:
            return False
        monomials = basis.monomials
        self.X = wrap_matrix(self, dataset.X, basis.center, basis.scale)
        self.term_count, self.degree = monomials.count, monomials.degree
        self.interaction_only, nnz = monomials.interaction_only, self.X.mean_row_nnz + self.X.shifted_count
        for g in range(self.degree):
            count *= <double>(nnz + g) / (g + 1)
            total += count
        self.mean_term_count = <isize>min(total, self.term_count)
        cdef int32_t* offsets = <int32_t*>self.allocate(4 * self.term_count, False)
        cdef const int64_t* parents = <const int64_t*>get_address(monomials.parents)
        cdef const int64_t* factors = <const int64_t*>get_address(monomials.factors)
        for g in range(self.X.column_count, self.term_count):
            offsets[parents[g]] = g - factors[g]
        self.child_offsets = offsets
        return MAX_DENSITY_INVERSE * (total - 1) < self.term_count

    cdef int allocate_rows(self) except -1:
        self.buffers = allocate_buffers(self, &self.X, self.block_row_count, 0, self.thread_count)
        self.capacity = self.term_count * (self.degree > 1) + CACHE_LINE_BYTES
        self.term_indices = <int32_t*>self.allocate(8 * self.thread_count * self.capacity, False)
        self.term_values = allocate_reals(self, self.thread_count * self.capacity)
        return 0

    cdef inline TermRow expand_row(self, const Block* block, isize row, int thread) noexcept nogil:
        cdef isize offset = block.row_offsets[row], nnz = block.row_offsets[row + 1] - offset
        cdef TermRow inputs = TermRow(block.indices + offset, get_values(block) + offset, nnz)
        if self.degree == 1:
            return inputs
        cdef int32_t* indices = self.term_indices + 2 * thread * self.capacity
        cdef int32_t* positions = indices + self.capacity
        cdef real* values = self.term_values + thread * self.capacity
        cdef isize _, a, parent, start = 0, stop, count = nnz
        for a in range(nnz):
            indices[a], positions[a], values[a] = inputs.indices[a], a, inputs.values[a]
        for _ in range(1, self.degree):
            stop = count
            for parent in range(start, stop):
                for a in range(positions[parent] + self.interaction_only, nnz):
                    indices[count] = self.child_offsets[indices[parent]] + inputs.indices[a]
                    positions[count], values[count] = a, values[parent] * inputs.values[a]
                    count += 1
            start = stop
        return TermRow(indices, values, count)


cdef class IndexedPrediction(IndexedTermReduction):
    cdef const real* coefficients
    cdef real* out
    cdef isize output_count

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef Block block = view_rows(&self.X, start, count, self.buffers + thread)
        cdef const real* coefficients
        cdef TermRow row
        cdef real value
        cdef isize i, k
        for i in range(count):
            row = self.expand_row(&block, i, thread)
            for k in range(self.output_count):
                coefficients = self.coefficients + k * (self.term_count + 1)
                value = indexed_dot(row.indices, row.values, row.count, coefficients)
                self.out[(start + i) * self.output_count + k] = value = value + coefficients[self.term_count]
                sums[0] += 0 * value


cdef predict_indexed_terms(dataset, basis, coefficients, int thread_count):
    """Return None unless the design is sparse."""
    cdef IndexedPrediction task = IndexedPrediction()
    if not task.wrap_inputs(dataset, basis):
        return None
    task.coefficients, task.output_count = <const real*>get_address(coefficients), len(coefficients)
    task.partition_rows(task.X.row_count, choose_block_row_count(&task.X, 1 << 15, 1, 256),
                        4 * task.mean_term_count * task.output_count, 1, thread_count)
    task.allocate_rows()
    out = create_array(task.row_count, task.output_count, False)
    task.out = <real*>get_address(out)
    task.run()
    return out, task.sums[0] == 0
