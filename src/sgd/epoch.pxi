# An epoch of linear steps.
#
# Steps are sequential, but most of their time is cache misses on sampled rows. So threads take chunks
# in turn: each samples and gathers its chunk while the others step, and then steps on it from its own
# cache. Coefficients that cost more to move between caches than a chunk stay with one thread, and the
# others only gather. A very large batch is instead one threaded pass, as a full batch is. The sequence
# of steps does not depend on the thread count.

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from block cimport INDEXED, Block, BlockBuffer
from linear cimport LinearPass
from loss cimport LossSums, read_loss
from matrix cimport (
    Matrix, allocate_buffers, allocate_reals, choose_block_row_count, copy_padded, gather_rows, get_element,
    is_present, read_column, read_targets, set_prefetch_target, wrap_array, wrap_matrix)
from microkernels cimport MAX_GROUP
from platform cimport CACHE_LINE_BYTES, atomic_add, atomic_increment, ceil_div, clamp, isize, wait_for_count
from runtime cimport (
    COUNTER_STRIDE, INTERRUPT_WORK, THREAD_WORK, ParallelTask, SampleOrder, begin_epoch, create_sample_order,
    get_address, record_wait, sample_rows)
from simd cimport BUILD_FLOAT32, WIDTH, real, round_up_to_vector

cdef enum:
    CHUNK_BYTES = 1 << 16
    MAX_GATHER_THREADS = 8
    # A batch of long rows that is this large is read in place, by all threads at once.
    LONG_ROW_BYTES = 1 << 9
    LARGE_BATCH_BYTES = 1 << 19
    # Offsets of the counters of chunks.
    CLAIMED = 0
    SAMPLED = COUNTER_STRIDE
    STEPPED = 2 * COUNTER_STRIDE
    GATHERED = 3 * COUNTER_STRIDE  # one for each slot


cdef class SGDEpochKernel(ParallelTask):
    cdef Matrix X, y, sample_weight
    cdef SampleOrder order
    cdef SGDKernelState* s
    cdef LinearPass batch_pass
    cdef object dataset, state
    cdef isize chunk_row_count, slot_count, run_stride, scratch_size, interval_start, interval_row_count
    cdef bint has_dedicated_update_thread
    # Gather threads read these instead of `s`, to avoid false sharing with the update thread.
    cdef real intercept_input
    cdef const real* initial_coefficients
    cdef Chunk* chunks
    cdef int64_t* counters
    cdef BlockBuffer* buffers
    cdef isize* row_indices
    cdef real* scratch

    def __init__(self, dataset, config, state, int thread_count):
        self.dataset, self.state = dataset, state
        self.X = wrap_matrix(self, dataset.X, config.transform.shift, config.transform.scale)
        self.y, self.sample_weight = wrap_array(dataset.y), wrap_array(dataset.sample_weight)
        set_prefetch_target(&self.X, &self.y)
        cdef isize batch_size = config.batch_size, row_bytes = self.X.column_count * sizeof(real)
        cdef bint is_full_batch = batch_size >= self.X.row_count and config.column_density is None
        self.prepare_state(config, is_full_batch)
        if not is_full_batch:
            self.order = create_sample_order(self, config.sampling, self.X.row_count, batch_size)
        if is_full_batch or (
            self.X.layout != INDEXED and self.X.shift == NULL and self.X.is_float32 == BUILD_FLOAT32
            and self.order.permutation != NULL and row_bytes >= LONG_ROW_BYTES
            and batch_size >= max(128, LARGE_BATCH_BYTES // row_bytes)
        ):
            self.prepare_pass(is_full_batch, thread_count)
        else:
            self.prepare_chunks(thread_count)

    cdef int prepare_state(self, config, bint is_full_batch) except -1:
        cdef SGDKernelState* s = <SGDKernelState*>self.allocate(sizeof(SGDKernelState))
        cdef isize j, d = self.X.column_count, size = self.y.column_count * round_up_to_vector(d + 1)
        self.s = s
        s.output_count, s.column_count, s.stride = self.y.column_count, d, round_up_to_vector(d + 1)
        s.batch_size, s.momentum = config.batch_size, config.momentum
        s.loss = read_loss(config.loss)
        self.intercept_input = s.intercept_input = config.fit_intercept
        s.clamps_step_size, s.coefficient_scale = config.clamps_step_size, 1
        s.coefficients, s.negative_gradient = allocate_reals(self, size), allocate_reals(self, size)
        s.batch_sums = <LossSums*>self.allocate(s.output_count * sizeof(LossSums))
        if self.state.velocity is not None:
            s.velocity = allocate_reals(self, size)
        if self.state.iterate_sum is not None:
            s.iterate_sum = allocate_reals(self, size)
        if config.penalty is not None:
            s.penalty = copy_padded(self, config.penalty, d, 0)
            if config.column_density is not None:
                s.density_scaled_penalty = copy_padded(self, config.penalty / config.column_density, d, 0)
            for j in range(d):
                s.max_penalty = max(s.max_penalty, (
                    s.penalty if s.density_scaled_penalty == NULL else s.density_scaled_penalty)[j])
                s.has_uneven_penalty |= s.penalty[j] != s.penalty[0] and s.density_scaled_penalty == NULL
        # A batch that stores most columns is faster to apply to all of them.
        cdef bint covers_columns = (
            s.batch_size > 1 and 2 * s.batch_size * self.X.mean_row_nnz > d and config.column_density is None)
        s.is_lazy = self.X.layout == INDEXED and s.velocity == NULL and not (
            is_full_batch or covers_columns or s.has_uneven_penalty)
        if s.is_lazy:
            s.touched_columns = <int32_t*>self.allocate(4 * (d + 1), False)
            s.is_touched = <char*>self.allocate(d)
            s.touched_gradient = <real*>self.allocate(d * sizeof(real), False)
        return 0

    cdef int prepare_pass(self, bint is_full_batch, int thread_count) except -1:
        cdef LinearPass task = LinearPass()
        self.batch_pass = task
        task.X, task.y, task.sample_weight, task.loss = self.X, self.y, self.sample_weight, self.s.loss
        task.coefficients, task.coefficient_stride = self.s.coefficients, self.s.stride
        task.output_count = self.s.output_count
        if not is_full_batch:
            # view_selected_rows also reads the indices of one more block, of at most 256 rows.
            self.row_indices = <isize*>self.allocate((self.s.batch_size + 256) * sizeof(isize))
            task.row_indices = self.row_indices
            task.X.row_count = self.s.batch_size
            task.X.mean_row_nnz = max(self.X.column_count, 256)  # sampled rows take longer to read
        return task.prepare(True, thread_count)

    cdef int prepare_chunks(self, int thread_count) except -1:
        cdef SGDKernelState* s = self.s
        cdef isize array_count = s.output_count * (1 + (s.velocity != NULL) + (s.iterate_sum != NULL))
        self.chunk_row_count = min(choose_block_row_count(&self.X, CHUNK_BYTES, 16, 512),
                                   self.order.sample_count)
        self.thread_count = clamp(self.X.row_count * (self.X.mean_row_nnz + 8) // (4 * THREAD_WORK), 1,
                                  min(thread_count, MAX_GATHER_THREADS))
        if self.X.layout != INDEXED:
            self.has_dedicated_update_thread = 4 * array_count > self.chunk_row_count
        elif s.batch_size > 1 or not s.is_lazy:  # single indexed rows prefetch their coefficients
            self.has_dedicated_update_thread = (
                4 * array_count * s.stride > self.chunk_row_count * self.X.mean_row_nnz)
        self.slot_count = self.thread_count + 2 * (self.has_dedicated_update_thread and self.thread_count > 1)
        self.run_stride = round_up_to_vector(self.chunk_row_count) + WIDTH
        self.scratch_size = ((s.output_count + 1 + max(s.output_count, MAX_GROUP)) * self.run_stride
                             + round_up_to_vector(s.output_count) + CACHE_LINE_BYTES)
        self.counters = <int64_t*>self.allocate(8 * (GATHERED + self.slot_count * COUNTER_STRIDE))
        self.buffers = allocate_buffers(self, &self.X, self.chunk_row_count, s.stride, self.slot_count)
        self.chunks = <Chunk*>self.allocate(self.slot_count * sizeof(Chunk))
        self.row_indices = <isize*>self.allocate(self.thread_count * (self.run_stride + 16) * sizeof(isize))
        self.scratch = allocate_reals(self, self.slot_count * self.scratch_size)
        return 0

    cdef inline void wait_for_chunks(self, isize counter, isize count, int thread) noexcept nogil:
        record_wait(&self.stalls, thread, wait_for_count(self.counters + counter, count))

    cdef Chunk gather_chunk(self, isize chunk_index, isize slot, int thread) noexcept nogil:
        cdef isize i, k, start = self.interval_start + chunk_index * self.chunk_row_count
        cdef isize count = min(self.chunk_row_count, self.interval_start + self.interval_row_count - start)
        cdef real* targets = self.scratch + slot * self.scratch_size
        cdef real* weights = targets + self.y.column_count * self.run_stride
        cdef real intercept
        self.wait_for_chunks(SAMPLED, chunk_index, thread)
        cdef const isize* row_indices = sample_rows(
            &self.order, start, count, self.row_indices + thread * (self.run_stride + 16))
        atomic_increment(self.counters + SAMPLED)
        cdef Block block = gather_rows(&self.X, row_indices, start, count, self.buffers + slot,
                                       self.intercept_input)
        read_targets(&self.y, row_indices, start, count, targets, self.run_stride)
        # Dense steps multiply the intercept by its input, so a fixed one is subtracted from the targets.
        for k in range(self.y.column_count if self.intercept_input == 0 and block.layout != INDEXED else 0):
            intercept = self.initial_coefficients[k * (block.column_count + 1) + block.column_count]
            for i in range(count if intercept != 0 else 0):
                targets[k * self.run_stride + i] -= intercept
        read_column(&self.sample_weight, 0, row_indices, start, count, weights, 1)
        return Chunk(block, targets, weights, self.run_stride, weights + self.run_stride)

    cdef void run_item(self, isize team_size, int thread) noexcept nogil:
        cdef isize index, slot, chunk_count = ceil_div(self.interval_row_count, self.chunk_row_count)
        cdef bint is_dedicated = self.has_dedicated_update_thread and team_size > 1
        cdef Chunk chunk
        cdef isize claimed_count = chunk_count  # by the team, before thread 0 took the rest
        if is_dedicated and thread == 0:
            index = 0
            while index < claimed_count:
                slot = index % self.slot_count
                self.wait_for_chunks(GATHERED + slot * COUNTER_STRIDE, index // self.slot_count + 1, 0)
                chunk = self.chunks[slot]
                step_on_chunk(self.s, &chunk)
                atomic_increment(self.counters + STEPPED)
                index += 1
                if self.stalls.is_contended and claimed_count == chunk_count:
                    claimed_count = min(chunk_count, atomic_add(self.counters + CLAIMED, chunk_count))
        while not (is_dedicated and thread == 0):
            if thread == 0 and self.stalls.is_contended:
                claimed_count = atomic_add(self.counters + CLAIMED, chunk_count)
                break
            index = atomic_increment(self.counters + CLAIMED)
            if index >= chunk_count:
                return
            if is_dedicated:
                slot = index % self.slot_count
                self.wait_for_chunks(STEPPED, index + 1 - self.slot_count, thread)
                self.chunks[slot] = self.gather_chunk(index, slot, thread)
                atomic_increment(self.counters + GATHERED + slot * COUNTER_STRIDE)
            else:
                self.gather_and_step(index, thread)
        for index in range(claimed_count, chunk_count):
            self.gather_and_step(index, 0)

    cdef inline void gather_and_step(self, isize chunk_index, int thread) noexcept nogil:
        cdef Chunk chunk = self.gather_chunk(chunk_index, thread, thread)
        self.wait_for_chunks(STEPPED, chunk_index, thread)
        step_on_chunk(self.s, &chunk)
        atomic_increment(self.counters + STEPPED)

    cdef int step_on_chunks(self) except -1:
        cdef SGDKernelState* s = self.s
        cdef isize row_work = s.output_count * (
            16 + (8 * self.X.mean_row_nnz if self.X.layout == INDEXED else s.stride))
        if not s.is_lazy:
            row_work += s.output_count * s.stride // s.batch_size
        cdef isize interval = self.chunk_row_count * max(
            1, INTERRUPT_WORK // (row_work * self.chunk_row_count))
        self.interval_start = 0
        while self.interval_start < self.order.sample_count:
            PyErr_CheckSignals()
            self.interval_row_count = min(interval, self.order.sample_count - self.interval_start)
            memset(self.counters, 0, 8 * (GATHERED + self.slot_count * COUNTER_STRIDE))
            with nogil:
                self.run_on_all_threads()
            self.interval_start += self.interval_row_count
        if s.batch_row_count:
            apply_batch_gradient(s)
        return 0

    cdef int step_on_large_batches(self) except -1:
        cdef isize i, count, start = 0
        cdef double weight
        while start < self.order.sample_count:
            PyErr_CheckSignals()
            count = self.batch_pass.row_count = min(self.s.batch_size, self.order.sample_count - start)
            sample_rows(&self.order, start, count, self.row_indices)
            weight = 0 if is_present(&self.sample_weight) else count
            for i in range(count if is_present(&self.sample_weight) else 0):
                weight += get_element(&self.sample_weight, self.row_indices[i], 0, 1)
            self.step_on_pass(weight)
            start += count
        return 0

    cdef int step_on_pass(self, double weight) except -1:
        cdef SGDKernelState* s = self.s
        cdef isize j, k
        cdef const double* sums
        self.batch_pass.run()
        for k in range(s.output_count):
            sums = self.batch_pass.sums + k * self.batch_pass.sum_stride
            for j in range(s.column_count):
                s.negative_gradient[k * s.stride + j] = sums[j]
            s.batch_sums[k] = (<const LossSums*>(sums + self.batch_pass.gradient_size))[0]
            s.negative_gradient[k * s.stride + s.column_count] = (
                s.intercept_input * s.batch_sums[k].negative_gradient)
        s.batch_weight = weight
        apply_batch_gradient(s)
        return 0

    cdef int copy_state(self, bint is_export) except -1:
        """Copy between the arrays of the Python state and the padded ones."""
        cdef SGDKernelState* s = self.s
        state = self.state
        copy_coefficients(s, s.coefficients, <real*>get_address(state.coefficients), is_export)
        copy_coefficients(s, s.velocity, <real*>get_address(state.velocity), is_export)
        copy_coefficients(s, s.iterate_sum, <real*>get_address(state.iterate_sum), is_export)
        if is_export:
            state.step_count, state.iterate_weight_sum = s.step_count, s.iterate_weight_sum
        else:
            s.step_count, s.iterate_weight_sum = state.step_count, state.iterate_weight_sum
        return 0

    def run_epoch(self, uint64_t key, double learning_rate, path=None):
        cdef SGDKernelState* s = self.s
        s.learning_rate, s.path = learning_rate, <real*>get_address(path)
        s.loss_sum, s.total_weight, s.exceeded_stable_rate = 0, 0, False
        self.initial_coefficients = <real*>get_address(self.state.coefficients)
        self.copy_state(False)
        with nogil:
            begin_epoch(&self.order, key)
        try:
            if self.batch_pass is None:
                self.step_on_chunks()
            elif self.batch_pass.row_indices != NULL:
                self.step_on_large_batches()
            else:
                self.step_on_pass(self.dataset.total_weight)
        finally:
            flush_lazy_updates(s)
            self.copy_state(True)
        return s.loss_sum / (s.total_weight or 1), s.exceeded_stable_rate


cdef void copy_coefficients(const SGDKernelState* s, real* padded, real* packed, bint is_export) noexcept:
    cdef isize k, width = s.column_count + 1
    for k in range(s.output_count if padded != NULL else 0):
        if is_export:
            memcpy(packed + k * width, padded + k * s.stride, width * sizeof(real))
        else:
            memcpy(padded + k * s.stride, packed + k * width, width * sizeof(real))
