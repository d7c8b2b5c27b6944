# The order in which an epoch samples rows.

from platform cimport ceil_div, multiply_high, prefetch


cdef SampleOrder create_sample_order(
    ParallelTask owner, str sampling, isize row_count, isize batch_size
) except *:
    cdef SampleOrder order = SampleOrder(NULL, row_count, row_count, row_count, 0)
    if sampling != "in_order":
        order.permutation = <uint32_t*>owner.allocate(4 * row_count, False)
    if sampling == "draw":
        order.period = min(batch_size, row_count)
        order.sample_count = ceil_div(row_count, order.period) * order.period
    return order


cdef void begin_epoch(SampleOrder* order, uint64_t key) noexcept nogil:
    cdef uint32_t* permutation = order.permutation
    cdef uint32_t i
    order.key = key
    if permutation != NULL:
        for i in range(<uint32_t>(order.row_count - 1)):
            permutation[i] = i
        permutation[order.row_count - 1] = order.row_count - 1  # 2^32 rows overflow the loop's bound


cdef inline uint64_t splitmix(uint64_t key, uint64_t i) noexcept nogil:
    cdef uint64_t z = key + (i + 1) * 0x9E3779B97F4A7C15ULL
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef const isize* sample_rows(const SampleOrder* source, isize start, isize count, isize* out) noexcept nogil:
    """Return the row indices of `count` samples from `start` by Fisher-Yates, or NULL for rows in order.

    Calls must cover an epoch in order.
    """
    cdef SampleOrder order = source[0]
    if order.permutation == NULL:
        return NULL
    cdef isize i, other, index = start % order.period
    for i in range(count):
        out[i] = index + multiply_high(splitmix(order.key, start + i), order.row_count - index)
        prefetch(order.permutation + out[i])
        index = index + 1 if index + 1 < order.period else 0
    index = start % order.period
    for i in range(count):
        other = out[i]
        out[i] = order.permutation[other]
        order.permutation[other] = order.permutation[index]
        order.permutation[index] = out[i]
        index = index + 1 if index + 1 < order.period else 0
    return out
