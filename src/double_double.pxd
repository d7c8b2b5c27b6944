# Vectors of unevaluated sums high + low, which hold about 32 digits.

from platform cimport isize
from simd cimport load, prevent_fusion, product_error, real, store, vec

cdef struct DoubleDouble:
    vec high, low


cdef inline DoubleDouble pack_dd(vec high, vec low) noexcept nogil:
    cdef DoubleDouble out
    out.high, out.low = high, low
    return out


cdef inline DoubleDouble two_sum(vec a, vec b) noexcept nogil:
    cdef vec high = a + b, rounded_b = high - a
    return pack_dd(high, (a - (high - rounded_b)) + (b - rounded_b))


cdef inline DoubleDouble add_dd(DoubleDouble a, DoubleDouble b) noexcept nogil:
    cdef DoubleDouble out = two_sum(a.high, b.high)
    return pack_dd(out.high, a.low + (out.low + b.low))


cdef inline DoubleDouble multiply_dd(DoubleDouble a, DoubleDouble b) noexcept nogil:
    cdef vec high = prevent_fusion(a.high * b.high)
    return pack_dd(high, product_error(a.high, b.high, high) + a.high * b.low + a.low * b.high)


cdef inline DoubleDouble load_dd(const real* high, isize low_offset) noexcept nogil:
    return pack_dd(load(high), load(high + low_offset))


cdef inline void store_dd(real* high, isize low_offset, DoubleDouble value) noexcept nogil:
    store(high, value.high)
    store(high + low_offset, value.low)
