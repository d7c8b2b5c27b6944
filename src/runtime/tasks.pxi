# Parallel work whose result does not depend on the thread count.

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport parallel, threadid

from platform cimport CACHE_LINE_BYTES, atomic_increment, ceil_div, get_team_size, get_time

cnp.import_array()

cdef enum:
    MAX_PARTITIONS = 64
    MAX_THREADS = 256
    # Sums up to this size stay in cache. Larger ones must be a small fraction of each partition's work.
    CACHED_SUM_BYTES = 1 << 22
    MIN_WORK_PER_SUM = 16


cdef class ParallelTask:
    """Work for several threads, and the owner of its workspace."""

    def __cinit__(self):
        self.buffers = []

    cdef void* allocate(self, isize byte_count, bint is_zeroed=True) except NULL:
        """Return memory that is aligned to a cache line, shares none, and lives as long as the task."""
        cdef cnp.npy_intp length = byte_count + 3 * CACHE_LINE_BYTES
        cdef cnp.ndarray buffer = (cnp.PyArray_ZEROS(1, &length, cnp.NPY_UINT8, 0) if is_zeroed
                                   else cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, 0))
        self.buffers.append(buffer)
        return <void*>(ceil_div(<isize>cnp.PyArray_DATA(buffer), CACHE_LINE_BYTES) * CACHE_LINE_BYTES)

    cdef void run_item(self, isize item, int thread) noexcept nogil:
        pass

    cdef void run_parallel_for(self, isize item_count) noexcept nogil:
        """Call `run_item` on each item, in any order."""
        cdef int64_t cursors[MAX_THREADS * COUNTER_STRIDE]
        cdef int thread_count = min(self.thread_count, item_count, MAX_THREADS)
        cdef isize i
        cdef double start_time, serial_time = 0
        if thread_count <= 1 or is_threading_suspended():
            for i in range(item_count):
                self.run_item(i, 0)
            return
        for i in range(thread_count):
            cursors[i * COUNTER_STRIDE] = item_count * i // thread_count
        start_time = get_time()
        with parallel(num_threads=thread_count):
            self.claim_items(cursors, item_count, thread_count, threadid(), &serial_time)
        if serial_time:
            record_parallel_region(start_time, serial_time)

    cdef void claim_items(
        self, int64_t* cursors, isize item_count, int thread_count, int thread, double* serial_time
    ) noexcept nogil:
        """Run the thread's own range first, which its cache may hold, and then steal from the others.

        Thread 0 extrapolates `serial_time` from its items.
        """
        cdef isize i, owner, item, run_count = 0
        cdef double start_time = get_time()
        for i in range(thread_count):
            owner = (thread + i) % thread_count
            while True:
                item = atomic_increment(cursors + owner * COUNTER_STRIDE)
                if item >= item_count * (owner + 1) // thread_count:
                    break
                self.run_item(item, thread)
                run_count += 1
        if thread == 0 and run_count:
            serial_time[0] = (get_time() - start_time) * item_count / run_count

    cdef void run_on_all_threads(self) noexcept nogil:
        """Call `run_item` once on each thread concurrently, with the team size as its item."""
        cdef double busy_time = 0
        self.stalls = StallMonitor(0, 0, False)
        if self.thread_count <= 1 or is_threading_suspended():
            self.run_item(1, 0)
            return
        self.stalls.start_time = get_time()
        with parallel(num_threads=self.thread_count):
            self.run_team_member(get_team_size(), threadid(), &busy_time)
        busy_time -= self.stalls.stall_time
        record_parallel_region(self.stalls.start_time,
                               busy_time * (1 if self.stalls.is_contended else 0.75 * self.thread_count))

    cdef void run_team_member(self, isize team_size, int thread, double* elapsed_time) noexcept nogil:
        cdef double start_time = get_time()
        self.run_item(team_size, thread)
        if thread == 0:
            elapsed_time[0] = get_time() - start_time


cdef class RowReduction(ParallelTask):
    """One pass over rows, in partitions that depend only on the data's shape.

    Each partition has its own sums, and they are merged in partition order at the end.
    """

    cdef int partition_rows(
        self, isize row_count, isize block_row_count, isize row_work, isize sum_count, int thread_count
    ) except -1:
        block_row_count = max(1, block_row_count)  # a matrix to predict may have no rows
        cdef isize interval_blocks = INTERRUPT_WORK // (row_work * block_row_count)
        cdef isize work = row_count * row_work
        cdef isize limit = min(
            work // (THREAD_WORK + sum_count), ceil_div(row_count, block_row_count), MAX_PARTITIONS,
            max(2, CACHED_SUM_BYTES // (8 * sum_count + 1), work // (MIN_WORK_PER_SUM * sum_count + 1)),
            max(2, interval_blocks))
        self.partition_count = 1
        while 2 * self.partition_count <= limit:
            self.partition_count *= 2
        self.row_count = row_count
        self.block_row_count = block_row_count
        self.interrupt_interval = block_row_count * self.partition_count * max(
            1, interval_blocks // self.partition_count)
        self.thread_count = min(thread_count, self.partition_count)
        self.sum_count = ceil_div(sum_count, 16) * 16
        self.sums = <double*>self.allocate(self.partition_count * self.sum_count * 8, False)
        return 0

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        pass

    cdef void initialize_sums(self, double* sums) noexcept nogil:
        cdef isize j
        for j in range(self.sum_count):
            sums[j] = 0

    cdef void merge_sums(self, double* total, const double* sums) noexcept nogil:
        cdef isize j
        for j in range(self.sum_count):
            total[j] += sums[j]

    cdef isize find_first_block(self, isize partition) noexcept nogil:
        """Return the block at which a partition begins within the current interval."""
        return ceil_div(self.interval_row_count, self.block_row_count) * partition // self.partition_count

    cdef void run_item(self, isize item, int thread) noexcept nogil:
        cdef double* sums = self.sums + item * self.sum_count
        cdef isize block, offset
        if self.interval_start == 0:
            self.initialize_sums(sums)
        for block in range(self.find_first_block(item), self.find_first_block(item + 1)):
            offset = block * self.block_row_count
            self.process_block(self.interval_start + offset,
                               min(self.block_row_count, self.interval_row_count - offset), sums, thread)

    cdef int run(self) except -1:
        """Make the pass, leaving the totals at the start of `sums`."""
        cdef isize partition
        self.interval_start = 0
        while True:
            self.interval_row_count = min(self.interrupt_interval, self.row_count - self.interval_start)
            with nogil:
                self.run_parallel_for(self.partition_count)
            self.interval_start += self.interval_row_count
            if self.interval_start == self.row_count:
                break
            PyErr_CheckSignals()
        for partition in range(1, self.partition_count):
            self.merge_sums(self.sums, self.sums + partition * self.sum_count)
        return 0
