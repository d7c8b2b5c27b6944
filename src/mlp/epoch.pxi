# An epoch of mini-batch backpropagation.
#
# A step has two phases with a barrier after each. Threads first share the batch's rows, for the
# forward pass and the deltas, and then the rows of each weight matrix, for the update. A wide first
# layer is split into column blocks of inputs: one thread gathers, multiplies and updates each, so the
# largest matrix stays in that core's cache. No sum depends on the thread count.

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint64_t

from block cimport INDEXED
from matrix cimport get_element, set_prefetch_target, wrap_matrix
from platform cimport (
    FLUSH_DENORMALS, atomic_increment, ceil_div, clamp, get_float_mode, isize, set_float_mode, wait_for_count)
from runtime cimport (
    INTERRUPT_WORK, SampleOrder, begin_epoch, create_sample_order, get_address, record_wait, sample_rows)
from simd cimport real

cdef enum:
    MAX_MICRO_BATCH_ROWS = 512  # a larger batch accumulates its gradient over micro-batches
    COLUMN_BLOCK_INPUTS = 160
    MAX_INTERVAL_ROWS = 8192
    MAX_THREADS = 16
    THREAD_STEP_WORK = 100_000  # multiply-adds in a step that justify one more thread


cdef class MLPEpochKernel(WeightUpdater):
    cdef SampleOrder order
    cdef object dataset, state
    cdef isize batch_size, interval_start, interval_row_count, row_work
    cdef double learning_rate, momentum, step_count
    cdef double batch_weight  # of a batch that spans intervals
    cdef double* totals  # the epoch's loss and weight
    cdef isize* row_indices
    cdef int64_t* arrival_count
    cdef isize team_stop  # the sample from which thread 0 works alone

    def __init__(self, dataset, layout, config, state, int thread_count):
        self.dataset, self.state = dataset, state
        self.X = wrap_matrix(self, dataset.X, config.transform.shift, config.transform.scale)
        self.batch_size, self.row_work = min(config.batch_size, self.X.row_count), layout.size
        if config.is_lazy:
            self.row_work += (8 * self.X.mean_row_nnz - self.X.column_count) * <isize>layout.strides[0]
            self.last_update_steps = <double*>self.allocate(8 * self.X.column_count)
            self.lazy_updates = <LazyUpdate*>self.allocate(self.X.column_count * sizeof(LazyUpdate), False)
            self.initial_step_count = state.step_count
        cdef isize size = clamp(16 * INTERRUPT_WORK // self.row_work, 32, MAX_MICRO_BATCH_ROWS)
        size = self.micro_batch_size = ceil_div(self.batch_size, ceil_div(self.batch_size, size))
        self.order = create_sample_order(self, config.sampling, self.X.row_count, self.batch_size)
        self.column_block_count = 1
        while (self.X.layout != INDEXED and self.column_block_count < MAX_THREADS
               and 2 * self.column_block_count * COLUMN_BLOCK_INPUTS <= self.X.column_count):
            self.column_block_count *= 2
        # Without column blocks, every activation moves between cores, which more work must justify.
        cdef isize thread_work = THREAD_STEP_WORK * (1 if self.column_block_count > 1 else 3)
        self.thread_count = clamp(self.row_work * size * (sizeof(real) // 4) // thread_work, 1,
                                  min(thread_count, MAX_THREADS))
        self.net = wrap_network(self, dataset, layout, config.loss, state.parameters, size, size)
        set_prefetch_target(&self.X, &self.net.y)
        self.velocity, self.momentum = <real*>get_address(state.velocity), config.momentum
        self.second_moment = <real*>get_address(state.second_moment)
        self.allocate_backward_workspace()
        self.allocate_update_workspace(layout.size, self.batch_size)
        self.arrival_count = <int64_t*>self.allocate(8)
        self.totals = <double*>self.allocate(16)
        self.row_indices = <isize*>self.allocate(
            8 * min(self.order.sample_count, MAX_INTERVAL_ROWS + MAX_MICRO_BATCH_ROWS), False)

    cdef inline void wait_at_barrier(self, int64_t* expected_count, isize team_size,
                                     int thread) noexcept nogil:
        if team_size > 1:
            expected_count[0] += team_size
            atomic_increment(self.arrival_count)
            record_wait(&self.stalls, thread, wait_for_count(self.arrival_count, expected_count[0]))

    cdef void run_item(self, isize team_size, int thread) noexcept nogil:
        cdef isize i, row, row_start, row_stop, start = self.interval_start
        cdef isize block_count = self.column_block_count
        cdef double step_count = self.step_count, batch_weight = self.batch_weight
        cdef int64_t barrier_count = 0
        cdef uint64_t float_mode = get_float_mode()
        cdef Update update = Update(0, self.momentum, 0, 0)
        cdef MicroBatch batch
        cdef bint is_last_team_step
        # The moments of inactive units decay into denormals, which are a hundred times slower.
        set_float_mode(float_mode | FLUSH_DENORMALS)
        while start < self.interval_start + self.interval_row_count:
            batch = self.get_micro_batch(start)
            if batch.is_first:
                batch_weight = 0
            for i in range(batch.row_count):
                row = batch.row_indices[i] if batch.row_indices != NULL else start + i
                batch_weight += <real>get_element(&self.net.sample_weight, row, 0, 1)
            for i in range(block_count * thread // team_size,
                           block_count * (thread + 1) // team_size if block_count > 1 else 0):
                self.multiply_column_block(&batch, i)
            self.wait_at_barrier(&barrier_count, team_size, thread)
            if self.X.layout == INDEXED:
                if thread == 0:
                    self.gather_indexed_inputs(&batch, step_count)
                self.wait_at_barrier(&barrier_count, team_size, thread)
            row_start = batch.row_count * thread // team_size
            row_stop = batch.row_count * (thread + 1) // team_size
            if row_start < row_stop:
                self.compute_deltas(batch, row_start, row_stop, thread)
            if thread == 0 and team_size > 1 and self.stalls.is_contended:
                self.team_stop = start + batch.row_count
            self.wait_at_barrier(&barrier_count, team_size, thread)
            is_last_team_step = self.team_stop == start + batch.row_count
            if thread == 0:
                for i in range(batch.row_count):
                    self.totals[0] += self.row_losses[i]
                self.totals[1] += batch_weight if batch.is_last else 0
            step_count += batch.is_last
            update.penalty_scale = self.gradient_scale * batch_weight * self.l2
            if self.second_moment != NULL and batch.is_last:
                apply_bias_correction(&update, self.learning_rate, step_count)
            self.update_layers(&batch, update, team_size, thread)
            start += batch.row_count
            if is_last_team_step:
                self.wait_at_barrier(&barrier_count, team_size, thread)
                team_size = 1
                if thread:
                    break
        set_float_mode(float_mode)
        self.wait_at_barrier(&barrier_count, team_size, thread)
        if thread == 0:
            self.step_count, self.batch_weight = step_count, batch_weight

    cdef MicroBatch get_micro_batch(self, isize start) noexcept nogil:
        cdef isize batch_start = start - start % self.batch_size
        cdef isize batch_stop = min(batch_start + self.batch_size, self.order.sample_count)
        cdef isize count = min(self.micro_batch_size, batch_stop - start)
        cdef isize remaining_count = self.interval_start + self.interval_row_count - (start + count)
        cdef const isize* row_indices = self.row_indices + start - self.interval_start
        if self.order.permutation == NULL:
            row_indices = NULL
        return MicroBatch(row_indices, start, count, min(count, remaining_count), start == batch_start,
                          start + count == batch_stop)

    def run_epoch(self, uint64_t key, double learning_rate, double gradient_scale, double l2):
        cdef isize interval = clamp(16 * INTERRUPT_WORK // self.row_work, 1, MAX_INTERVAL_ROWS), stop
        self.learning_rate, self.l2, self.step_count = learning_rate, l2, self.state.step_count
        self.gradient_scale = gradient_scale if self.second_moment != NULL else learning_rate * gradient_scale
        self.totals[0] = self.totals[1] = 0
        begin_epoch(&self.order, key)
        self.interval_start = stop = 0
        while stop < self.order.sample_count:
            PyErr_CheckSignals()
            while stop < min(self.interval_start + interval, self.order.sample_count):
                stop += self.get_micro_batch(stop).row_count
            self.interval_row_count, self.arrival_count[0] = stop - self.interval_start, 0
            self.team_stop = 0
            with nogil:
                sample_rows(&self.order, self.interval_start, self.interval_row_count, self.row_indices)
                self.run_on_all_threads()
            self.state.step_count, self.interval_start = self.step_count, stop
        return self.totals[0] / (self.totals[1] or 1)
