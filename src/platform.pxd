# The primitives of platform.h, and integer helpers. Nothing here depends on the instruction set.

from libc.stdint cimport int64_t, uint64_t

ctypedef Py_ssize_t isize

cdef extern from "platform.h" nogil:
    const bint HAS_OPENMP
    const uint64_t FLUSH_DENORMALS
    void prefetch(const void*)
    void prefetch_to_l2(const void*)
    uint64_t multiply_high(uint64_t, uint64_t)
    int get_team_size()
    int get_thread_limit()
    void register_fork_handler()
    bint has_avx2()
    bint has_avx512()
    int64_t atomic_increment(int64_t*)
    int64_t atomic_add(int64_t*, int64_t)
    double get_time()
    double wait_for_count(const int64_t*, int64_t)
    uint64_t get_float_mode()
    void set_float_mode(uint64_t)

cdef enum:
    CACHE_LINE_BYTES = 64


cdef inline isize clamp(isize value, isize lower, isize upper) noexcept nogil:
    return max(lower, min(value, upper))


cdef inline isize ceil_div(isize count, isize size) noexcept nogil:
    return (count + size - 1) // size
