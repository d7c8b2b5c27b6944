from block cimport Block
from microkernels cimport MatvecOperands
from platform cimport isize
from simd cimport real

cdef struct MatmulOperands:
    # out = beta * C + A B. The rows of B, C and `out` are padded; A has any strides.
    const real* a
    isize a_row_stride, a_inner_stride
    const real* b
    isize b_stride, inner_count
    const real* c  # may be NULL
    isize c_stride
    real beta
    real* out
    isize out_stride

cdef void add_matvec(const Block* block, MatvecOperands v) noexcept nogil
cdef void add_rmatvec(const Block* block, MatvecOperands v) noexcept nogil
cdef void matmul(MatmulOperands p, isize row_count, isize column_count) noexcept nogil
