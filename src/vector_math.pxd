# Elementary functions of vectors, none of which overflows.

from simd cimport (
    BUILD_FLOAT32, MANTISSA_BITS, get_exponent, get_mantissa, power_of_two, real, select_if_greater, splat,
    vec, vector_max, vector_min)


cdef inline vec exp_minus(vec x, real subtrahend) noexcept nogil:
    """Return exp(x) - subtrahend for an x that cannot overflow, accurately for a subtrahend of 0 or 1."""
    cdef vec rounding_bias = splat(1.5 * (1LL << MANTISSA_BITS))
    x = vector_max(splat(-87 if BUILD_FLOAT32 else -708), x)
    cdef vec biased = x * splat(1.4426950408889634) + rounding_bias
    cdef vec n = biased - rounding_bias
    # ln 2 in two parts, the first short enough that its product with n is exact.
    cdef vec r = (x - n * splat(0.693359375)) + n * splat(2.1219444005469058e-4)
    cdef int k, term_count = 7 if BUILD_FLOAT32 else 13
    cdef double factorial = 5040.0 if BUILD_FLOAT32 else 6227020800.0
    cdef vec series = splat(1 / factorial)
    for k in range(term_count, 1, -1):
        factorial /= k
        series = series * r + splat(1 / factorial)
    cdef vec power = power_of_two(biased)
    return power * (series * r) + (power - splat(subtrahend))


cdef inline vec log1p_unit(vec x) noexcept nogil:
    """Return log(1 + x) for 0 <= x <= 1, by the series of 2 atanh(x / (2 + x))."""
    # Above sqrt(2) - 1, halve 1 + x, so that the series' argument stays below 0.172.
    cdef vec is_halved = select_if_greater(x, splat(0.41421356237309503), splat(1), splat(0))
    cdef vec t = (x - is_halved) / (x + is_halved + splat(2))
    cdef int k, term_count = 4 if BUILD_FLOAT32 else 10
    cdef vec series = splat(2.0 / (2 * term_count + 1))
    for k in range(term_count - 1, -1, -1):
        series = series * (t * t) + splat(2.0 / (2 * k + 1))
    return series * t + is_halved * splat(0.6931471805599453)


cdef inline vec bounded_exp(vec x) noexcept nogil:
    """Saturate where the result, times a feature and summed over the rows, is still finite."""
    return exp_minus(vector_min(splat(60 if BUILD_FLOAT32 else 400), x), 0)


cdef inline vec bounded_log(vec x) noexcept nogil:
    """Return log(x), which is finite for x = 0."""
    x = vector_max(splat(2e-38 if BUILD_FLOAT32 else 3e-308), x)
    return log1p_unit(get_mantissa(x) - splat(1)) + get_exponent(x) * splat(0.6931471805599453)


cdef inline vec exp_of_negative_magnitude(vec z) noexcept nogil:
    return exp_minus(vector_min(z, -z), 0)


cdef inline vec sigmoid(vec z) noexcept nogil:
    cdef vec exponential = exp_of_negative_magnitude(z)
    return select_if_greater(z, splat(0), splat(1), exponential) / (splat(1) + exponential)


cdef inline vec tanh(vec z) noexcept nogil:
    cdef vec t = exp_minus(splat(2) * vector_min(z, -z), 1)
    return select_if_greater(z, splat(0), -t, t) / (t + splat(2))
