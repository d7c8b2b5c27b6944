cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t

from platform cimport get_time, isize

# Work is counted in elements read from memory, or in arithmetic that takes as long.
cdef enum:
    INTERRUPT_WORK = 1 << 25  # between checks for KeyboardInterrupt
    THREAD_WORK = 1 << 16  # the minimum for which waking a thread saves time
    COUNTER_STRIDE = 16  # keeps counters on separate cache lines

cdef struct SampleOrder:
    uint32_t* permutation  # NULL for rows in order
    isize row_count, sample_count
    isize period  # samples after which Fisher-Yates restarts: an epoch, or one drawn batch
    uint64_t key

cdef struct StallMonitor:
    # Thread 0's long waits in the current parallel region, in seconds.
    double start_time, stall_time
    bint is_contended  # so the kernel should finish the region on thread 0 alone


cdef inline void record_wait(StallMonitor* monitor, int thread, double wait_time) noexcept nogil:
    if wait_time > 5e-4 and thread == 0:
        monitor.stall_time += wait_time
        monitor.is_contended |= monitor.stall_time > max(2e-3, 0.7 * (get_time() - monitor.start_time))


cdef class ParallelTask:
    cdef list buffers
    cdef int thread_count
    cdef StallMonitor stalls
    cdef void* allocate(self, isize byte_count, bint is_zeroed=*) except NULL
    cdef void run_item(self, isize item, int thread) noexcept nogil
    cdef void run_parallel_for(self, isize item_count) noexcept nogil
    cdef void claim_items(
        self, int64_t* cursors, isize item_count, int thread_count, int thread, double* serial_time
    ) noexcept nogil
    cdef void run_on_all_threads(self) noexcept nogil
    cdef void run_team_member(self, isize team_size, int thread, double* elapsed_time) noexcept nogil


cdef class RowReduction(ParallelTask):
    cdef isize row_count, block_row_count, partition_count, interrupt_interval, sum_count
    cdef isize interval_start, interval_row_count
    cdef double* sums
    cdef int partition_rows(
        self, isize row_count, isize block_row_count, isize row_work, isize sum_count, int thread_count
    ) except -1
    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil
    cdef void initialize_sums(self, double* sums) noexcept nogil
    cdef void merge_sums(self, double* total, const double* sums) noexcept nogil
    cdef isize find_first_block(self, isize partition) noexcept nogil
    cdef int run(self) except -1


cdef SampleOrder create_sample_order(ParallelTask owner, str sampling, isize row_count,
                                     isize batch_size) except *
cdef void begin_epoch(SampleOrder* order, uint64_t key) noexcept nogil
cdef const isize* sample_rows(const SampleOrder* source, isize start, isize count, isize* out) noexcept nogil
cdef void* get_address(object array) except? NULL
cdef cnp.ndarray create_array(isize row_count, isize column_count, bint is_float32)
cdef cnp.ndarray create_zeros(isize row_count, isize column_count, bint is_column_major)
cdef cnp.ndarray create_vector(isize length)
cdef cnp.ndarray copy_to_array(const double* values, isize row_count, isize column_count, isize stride)
