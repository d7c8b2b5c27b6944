from libc.stdint cimport int32_t

from block cimport Block, BlockBuffer
from loss cimport Loss
from matrix cimport Matrix
from platform cimport isize
from runtime cimport RowReduction
from simd cimport real


cdef class LinearPass(RowReduction):
    cdef Matrix X, y, sample_weight, offsets
    cdef Loss loss
    cdef isize output_count, coefficient_stride, sum_stride, gradient_size, run_stride, scratch_size
    cdef isize dense_count  # of the columns; the others are levels
    cdef bint has_fixed_coefficients  # which do not change between runs
    cdef bint is_transposed  # blocks are copied to column order
    cdef const real* coefficients  # each row ends with its intercept
    cdef const isize* row_indices  # if set, the pass is over these rows
    cdef real* transposed_coefficients  # if set, many outputs of long rows use matrix products
    cdef real* products
    cdef real* predictions
    cdef real* curvatures  # if set, receives a run of all rows for each output
    cdef real* scratch
    cdef BlockBuffer* buffers
    cdef int prepare(self, bint needs_gradient, int thread_count) except -1
    cdef void add_products(self, const Block* block, real* runs, int thread) noexcept nogil
    cdef int32_t* get_levels(self, isize index, int thread) noexcept nogil
    cdef void add_effects(self, const int32_t* levels, isize count, real* runs) noexcept nogil
    cdef void add_level_gradients(
        self, const int32_t* levels, isize count, const real* runs, double* sums) noexcept nogil
    cdef void add_gradients(self, const Block* block, real* runs, double* sums) noexcept nogil


cdef real store_predictions(const real* run, isize count, real* out, isize stride) noexcept nogil
