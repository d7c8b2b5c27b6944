# The vector type, and the helpers built directly on the primitives of simd.h.

from platform cimport ceil_div, isize

cdef extern from "simd.h" nogil:
    # Cython treats both as plain numbers. In C, `real` is float or double and `vec` is WIDTH of them.
    ctypedef double real
    ctypedef double vec
    enum:
        WIDTH
        REGISTERS
        MANTISSA_BITS
        BUILD_FLOAT32
    vec load(const real*)
    vec load_once(const real*)
    vec load_first(const real*, int)
    vec load_float32(const float*)
    vec load_first_float32(const float*, int)
    void store(real*, vec)
    void store_first(real*, vec, int)
    vec splat(real)
    real get_lane(vec, int)
    real horizontal_sum(vec)
    vec interleave(vec, vec, int, int)
    vec select_if_greater(vec, vec, vec, vec)
    vec vector_max(vec, vec)
    vec vector_min(vec, vec)
    vec square_root(vec)
    vec power_of_two(vec)
    vec get_mantissa(vec)
    vec get_exponent(vec)
    vec prevent_fusion(vec)
    vec product_error(vec, vec, vec)

cdef enum:
    MAX_WIDTH = 16


cdef inline isize round_up_to_vector(isize count) noexcept nogil:
    return ceil_div(count, WIDTH) * WIDTH


cdef inline isize get_item_size(bint is_float32) noexcept nogil:
    return 4 if is_float32 or BUILD_FLOAT32 else 8


cdef inline vec load_converted(const char* data, isize offset, bint is_float32) noexcept nogil:
    """Load from an array of `real`, or of float32 if `is_float32`."""
    if is_float32:
        return load_float32(<const float*>data + offset)
    return load(<const real*>data + offset)


cdef inline vec load_first_converted(
    const char* data, isize offset, int count, bint is_float32
) noexcept nogil:
    if is_float32:
        return load_first_float32(<const float*>data + offset, count)
    return load_first(<const real*>data + offset, count)


cdef inline vec load_bounded(const real* values, isize offset, isize length) noexcept nogil:
    """Load a vector at `offset`, with zeros in the lanes from `length` on."""
    return load_first(values + offset, min(<isize>WIDTH, length - offset))


cdef inline vec horizontal_sums(vec* v) noexcept nogil:
    """Return the vector whose lane i is the sum of v[i], for WIDTH vectors, which are overwritten."""
    add_pairs(v, 1)
    add_pairs(v, 2)
    add_pairs(v, 4)
    add_pairs(v, 8)
    return v[0]


cdef inline void add_pairs(vec* v, int run) noexcept nogil:
    cdef int i
    for i in range(WIDTH // (2 * run)):
        v[i] = interleave(v[2 * i], v[2 * i + 1], run, 0) + interleave(v[2 * i], v[2 * i + 1], run, 1)


cdef inline void swap_runs(vec* v, int run) noexcept nogil:
    cdef int i
    for i in range(WIDTH - run):
        if not i & run:
            v[i], v[i + run] = interleave(v[i], v[i + run], run, 0), interleave(v[i], v[i + run], run, 1)


cdef inline void transpose(vec* v) noexcept nogil:
    """Transpose WIDTH vectors in place."""
    swap_runs(v, 1)
    swap_runs(v, 2)
    swap_runs(v, 4)
    swap_runs(v, 8)


cdef inline void fill(real* out, real value, isize count) noexcept nogil:
    """Set the first round_up_to_vector(count) elements."""
    cdef isize i
    for i in range(ceil_div(count, WIDTH)):
        store(out + i * WIDTH, splat(value))


cdef inline real compute_nonfinite_flag(const real* values, isize count) noexcept nogil:
    """Return NaN if any value is not finite, else zero."""
    cdef vec zeros = splat(0)
    cdef isize i
    for i in range(count // WIDTH):
        zeros += prevent_fusion(splat(0) * load(values + i * WIDTH))
    return horizontal_sum(zeros + splat(0) * load_first(values + count // WIDTH * WIDTH, count % WIDTH))
