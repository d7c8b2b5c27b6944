# The second phase of a step: the gradient and the update of a range of each weight matrix's rows.

from libc.stdint cimport int32_t

from block cimport INDEXED, Block, get_values
from matrix cimport allocate_reals, gather_rows, prefetch_columns
from platform cimport ceil_div, isize
from products cimport MatmulOperands, matmul
from simd cimport MAX_WIDTH, WIDTH, fill, load, real, splat, store

cdef enum:
    PANEL_ROWS = 24  # of a gradient, computed and applied while in cache

cdef struct LazyUpdate:
    int32_t row
    float elapsed_steps  # whose penalty is applied at once


cdef class WeightUpdater(Backpropagation):
    cdef double l2
    cdef real* velocity
    cdef real* second_moment
    cdef real* negative_gradient  # of all parameters, for indexed rows and for several micro-batches
    cdef real* panels  # one for each thread
    cdef isize panel_size
    # With lazy updates, a step changes only the first-layer rows whose inputs are nonzero in its batch.
    cdef double* last_update_steps  # for each input, counted from `initial_step_count`
    cdef double initial_step_count
    cdef LazyUpdate* lazy_updates
    cdef isize lazy_update_count

    cdef int allocate_update_workspace(self, isize parameter_count, isize batch_size) except -1:
        cdef isize i
        for i in range(self.net.depth):
            self.panel_size = max(self.panel_size, PANEL_ROWS * self.net.layers[i].stride)
        self.panels = allocate_reals(self, self.thread_count * self.panel_size)
        if self.X.layout == INDEXED or self.micro_batch_size < batch_size:
            self.negative_gradient = allocate_reals(self, parameter_count)
        return 0

    cdef void update_weight_row(self, Update update, isize offset, const real* gradient,
                                isize count) noexcept nogil:
        apply_update(update, self.net.parameters + offset, gradient,
                     self.velocity + offset if self.velocity != NULL else NULL,
                     self.second_moment + offset if self.second_moment != NULL else NULL, count)

    cdef void update_weight_rows(
        self, const MicroBatch* batch, Update update, const Layer* layer, isize row_start, isize row_count,
        const real* inputs, isize input_column_stride, isize input_row_stride, int thread,
    ) noexcept nogil:
        """Update some rows of a layer's weights, given the inputs that they multiply."""
        cdef isize stride = layer.stride, offset = layer.offset + row_start * stride
        cdef isize updated_count = 0, count, i
        cdef real* weights = self.net.parameters + offset
        cdef MatmulOperands p = MatmulOperands(
            inputs, input_column_stride, input_row_stride, layer.deltas, stride, batch.row_count, weights,
            stride, 1 - update.penalty_scale, weights, stride)
        if self.velocity == NULL and batch.is_first and batch.is_last:
            matmul(p, row_count, layer.output_count)
            return
        while updated_count < row_count:
            count = min(<isize>PANEL_ROWS, row_count - updated_count)
            p.a, p.beta = inputs + updated_count * input_column_stride, 1
            p.c = NULL if batch.is_first else self.negative_gradient + offset
            p.out = (self.panels + thread * self.panel_size if batch.is_last
                     else self.negative_gradient + offset)
            matmul(p, count, layer.output_count)
            for i in range(count if batch.is_last else 0):
                self.update_weight_row(update, offset + i * stride, p.out + i * stride, layer.output_count)
            updated_count += count
            offset += count * stride

    cdef void update_from_indexed_inputs(
        self, const MicroBatch* batch, Update update, isize row_start, isize row_stop
    ) noexcept nogil:
        cdef const Layer* layer = self.net.layers
        cdef const Block* block = self.indexed_inputs
        cdef bint is_in_place = self.velocity == NULL and self.l2 == 0 and batch.is_first and batch.is_last
        cdef real* gradient = self.net.parameters if is_in_place else self.negative_gradient
        cdef real* row
        cdef isize i, j, offset
        for i in range(batch.row_count):
            for offset in range(block.row_offsets[i], block.row_offsets[i + 1]):
                j = block.indices[min(offset + PREFETCH_ROWS, block.row_offsets[batch.row_count] - 1)]
                if row_start <= j < row_stop:
                    prefetch_row(gradient, layer, j)
                if row_start <= block.indices[offset] < row_stop:
                    row = gradient + block.indices[offset] * layer.stride
                    for j in range(ceil_div(layer.output_count, WIDTH)):
                        store(row + j * WIDTH, load(row + j * WIDTH) + splat(get_values(block)[offset])
                              * load(layer.deltas + i * layer.stride + j * WIDTH))
        if is_in_place or not batch.is_last:
            return
        cdef real penalty_scale = update.penalty_scale
        for j in range(self.lazy_update_count if self.lazy_updates != NULL else row_stop - row_start):
            i = self.lazy_updates[j].row if self.lazy_updates != NULL else row_start + j
            if self.lazy_updates != NULL:
                update.penalty_scale = penalty_scale * self.lazy_updates[j].elapsed_steps
                offset = self.lazy_updates[min(j + PREFETCH_ROWS, self.lazy_update_count - 1)].row
                if row_start <= offset < row_stop:
                    prefetch_row(self.net.parameters, layer, offset)
                    prefetch_row(gradient, layer, offset)
                    prefetch_row(self.velocity, layer, offset)
                    prefetch_row(self.second_moment, layer, offset)
            if row_start <= i < row_stop:
                row = gradient + i * layer.stride
                self.update_weight_row(update, i * layer.stride, row, layer.output_count)
                fill(row, 0, layer.output_count)

    cdef void gather_indexed_inputs(self, const MicroBatch* batch, double step_count) noexcept nogil:
        cdef Block* block = self.indexed_inputs
        cdef double step = step_count + 1 - self.initial_step_count
        cdef isize offset, row
        block[0] = gather_rows(&self.X, batch.row_indices, batch.start, batch.row_count, self.buffers, 0)
        if batch.is_first:
            self.lazy_update_count = 0
        for offset in range(block.row_offsets[batch.row_count] if self.lazy_updates != NULL else 0):
            row = block.indices[offset]
            if self.last_update_steps[row] < step and get_values(block)[offset] != 0:
                self.lazy_updates[self.lazy_update_count] = LazyUpdate(
                    row, step - self.last_update_steps[row])
                self.last_update_steps[row] = step
                self.lazy_update_count += 1

    cdef void update_column_block(self, const MicroBatch* batch, Update update, isize index,
                                  int thread) noexcept nogil:
        """Between panels, prefetch the same columns of the next micro-batch."""
        cdef isize column_start = self.get_column_start(index), updated_count = 0, count
        cdef isize column_count = self.get_column_start(index + 1) - column_start
        while updated_count < column_count:
            count = min(<isize>2 * PANEL_ROWS, column_count - updated_count)
            prefetch_columns(&self.X,
                             batch.row_indices + batch.row_count if batch.row_indices != NULL else NULL,
                             batch.start + batch.row_count, batch.prefetch_row_count,
                             column_start + updated_count,
                             count + MAX_WIDTH * (updated_count + count == column_count))
            self.update_weight_rows(batch, update, self.net.layers, column_start + updated_count, count,
                                    self.buffers[index].values + updated_count, 1, self.buffers.stride,
                                    thread)
            updated_count += count

    cdef void update_layers(self, const MicroBatch* batch, Update update, isize team_size,
                            int thread) noexcept nogil:
        cdef const Layer* layer
        cdef Update bias_update = update
        cdef isize i, index, start, stop, block_count = self.column_block_count
        cdef real bias_input = 1
        bias_update.penalty_scale = 0
        for i in range(self.net.depth):
            layer = self.net.layers + i
            start = layer.input_count * thread // team_size
            stop = layer.input_count * (thread + 1) // team_size
            if i:
                self.update_weight_rows(batch, update, layer, start, stop - start, (layer - 1).values + start,
                                        1, (layer - 1).stride, thread)
            elif self.X.layout == INDEXED:
                self.update_from_indexed_inputs(batch, update, start, stop)
            elif block_count == 1:
                self.update_weight_rows(batch, update, layer, start, stop - start,
                                        self.buffers.values + start, 1, self.buffers.stride, thread)
            else:
                for index in range(block_count * thread // team_size,
                                   block_count * (thread + 1) // team_size):
                    self.update_column_block(batch, update, index, thread)
            if i % team_size == thread:
                self.update_weight_rows(batch, bias_update, layer, layer.input_count, 1, &bias_input, 0, 0,
                                        thread)
