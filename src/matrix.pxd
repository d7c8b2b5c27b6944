from libc.stdint cimport int32_t

from block cimport Block, BlockBuffer, Layout
from platform cimport CACHE_LINE_BYTES, isize, prefetch, prefetch_to_l2
from runtime cimport ParallelTask
from simd cimport WIDTH, load_converted, load_first_converted, real, splat, transpose, vec

cdef struct Segment:
    const char* data
    isize stride  # in bytes
    isize start, stop  # its range of rows

cdef struct Column:
    Segment* segments
    isize segment_count, item_size, lookup_size
    char kind  # of the NumPy type
    double divisor, fill_value
    const int32_t* lookup

cdef struct Matrix:
    Layout layout  # unless COLUMNAR, also that of the blocks that `view_rows` returns without a shift
    isize row_count, column_count
    isize mean_row_nnz, max_row_nnz
    bint is_float32  # the float32 build is given only float32 features
    # Kernels see (x - shift) * scale. Both are padded, or both NULL.
    const real* shift
    const real* scale
    isize shifted_count  # of the columns of an indexed matrix that gain an element in every row
    isize numeric_count, coded_count  # of a columnar matrix, whose other columns are levels
    # The fields below are private to this module.
    const char* data  # NULL for absent targets or weights
    isize row_stride, column_stride  # in elements
    const char* indptr
    const char* indices
    bint has_int64_indices
    const int32_t* shifted_columns
    # Gathers prefetch the same rows of this array, so that both cache misses overlap.
    const char* prefetch_target
    isize prefetch_target_stride
    Column* columns

cdef struct Prefetcher:
    # Prefetches `run_count` runs of bytes, a few cache lines at a time.
    const char* run
    isize run_count, run_length, run_stride, offset, lines_per_prefetch

cdef Matrix wrap_array(object array) except *
cdef Matrix wrap_matrix(ParallelTask owner, object matrix, object shift, object scale) except *
cdef void set_prefetch_target(Matrix* m, const Matrix* other) noexcept
cdef real* copy_padded(ParallelTask owner, object array, isize count, real fill_value) except NULL
cdef BlockBuffer* allocate_buffers(
    ParallelTask owner, const Matrix* m, isize row_count, isize stride, isize count) except NULL
cdef isize choose_block_row_count(const Matrix* m, isize byte_count, isize lower, isize upper) noexcept
cdef isize find_row_quantile(const Matrix* m, isize start, isize count, double fraction) noexcept nogil
cdef Prefetcher create_prefetcher(const Matrix* m, isize start, isize count, isize call_count) noexcept nogil
cdef void prefetch_columns(
    const Matrix* m, const isize* row_indices, isize start, isize count, isize column_start,
    isize column_count
) noexcept nogil

cdef Block view_rows(const Matrix* m, isize start, isize count, const BlockBuffer* buffer) noexcept nogil
cdef Block view_selected_rows(const Matrix* m, const isize* row_indices, isize count) noexcept nogil
cdef Block gather_rows(
    const Matrix* m, const isize* row_indices, isize start, isize count, const BlockBuffer* buffer,
    real trailing_value) noexcept nogil
cdef Block gather_column_range(
    const Matrix* m, const isize* row_indices, isize start, isize count, isize column_start,
    isize column_count, const BlockBuffer* buffer, real trailing_value) noexcept nogil
cdef void read_columns(
    const Matrix* m, isize start, isize count, real* out, isize stride, const real* center, const real* scale
) noexcept nogil
cdef void read_column(
    const Matrix* m, isize column, const isize* row_indices, isize start, isize count, real* out,
    real fill_value
) noexcept nogil
cdef void read_levels(const Matrix* m, isize index, isize start, isize count, int32_t* out) noexcept nogil
cdef void read_targets(
    const Matrix* y, const isize* row_indices, isize start, isize count, real* out, isize stride
) noexcept nogil


cdef inline real* allocate_reals(ParallelTask owner, isize count) except NULL:
    return <real*>owner.allocate(count * sizeof(real))


cdef inline bint is_present(const Matrix* m) noexcept nogil:
    return m.data != NULL


cdef inline double get_stored(const Matrix* m, isize offset) noexcept nogil:
    return (<const float*>m.data)[offset] if m.is_float32 else (<const double*>m.data)[offset]


cdef inline double get_element(const Matrix* m, isize row, isize column, double fill_value) noexcept nogil:
    """Return an element of targets or weights, or `fill_value` if they are absent."""
    return fill_value if m.data == NULL else get_stored(m, row * m.row_stride + column * m.column_stride)


cdef inline void advance_prefetcher(Prefetcher* p) noexcept nogil:
    cdef isize _
    for _ in range(p.lines_per_prefetch):
        if p.run_count == 0:
            return
        prefetch_to_l2(p.run + p.offset)
        p.offset += CACHE_LINE_BYTES
        if p.offset >= p.run_length:
            p.run, p.run_count, p.offset = p.run + p.run_stride, p.run_count - 1, 0


cdef inline void load_transposed(
    vec* v, const char* data, isize byte_stride, int run_count, int run_length, bint is_float32,
    isize prefetch_distance,
) noexcept nogil:
    """Load the transpose of up to WIDTH runs of up to WIDTH elements, padded with zeros."""
    cdef int i
    for i in range(WIDTH):
        if i < run_count:
            prefetch(data + i * byte_stride + prefetch_distance)
            v[i] = (load_converted(data + i * byte_stride, 0, is_float32) if run_length == WIDTH
                    else load_first_converted(data + i * byte_stride, 0, run_length, is_float32))
        else:
            v[i] = splat(0)
    transpose(v)
