# The first phase of a step: the forward pass and the deltas of a range of a micro-batch's rows.

from block cimport INDEXED, Block, BlockBuffer, slice_rows
from matrix cimport (
    Matrix, allocate_buffers, allocate_reals, gather_column_range, gather_rows, load_transposed)
from platform cimport ceil_div, isize
from products cimport MatmulOperands, matmul
from runtime cimport ParallelTask
from simd cimport MAX_WIDTH, WIDTH, compute_nonfinite_flag, load, real, round_up_to_vector, store, vec

cdef struct MicroBatch:
    const isize* row_indices
    isize start, row_count
    isize prefetch_row_count  # of the rows that follow it within the interval
    bint is_first, is_last  # of its batch


cdef class Backpropagation(ParallelTask):
    cdef Network net
    cdef Matrix X
    cdef isize micro_batch_size, column_block_count, transposed_size
    cdef double gradient_scale
    cdef real* partial_sums  # the first layer's, for each column block
    cdef real* transposed_weights  # for each thread
    cdef double* row_losses
    cdef BlockBuffer* buffers
    cdef Block* indexed_inputs

    cdef int allocate_backward_workspace(self) except -1:
        cdef Layer* layers = self.net.layers
        cdef isize i, size = self.micro_batch_size
        for i in range(self.net.depth):
            layers[i].deltas = allocate_reals(self, size * layers[i].stride)
            if i:
                self.transposed_size = max(
                    self.transposed_size, round_up_to_vector(layers[i].output_count) * layers[i - 1].stride)
        self.buffers = allocate_buffers(
            self, &self.X, size, round_up_to_vector(ceil_div(self.X.column_count, self.column_block_count)),
            self.column_block_count)
        self.indexed_inputs = <Block*>self.allocate(sizeof(Block))
        self.partial_sums = allocate_reals(self, self.column_block_count * size * layers.stride)
        self.transposed_weights = allocate_reals(self, self.thread_count * self.transposed_size)
        self.row_losses = <double*>self.allocate(8 * size)
        return 0

    cdef inline isize get_column_start(self, isize column_block) noexcept nogil:
        return self.X.column_count * column_block // self.column_block_count

    cdef void multiply_column_block(self, const MicroBatch* batch, isize index) noexcept nogil:
        cdef isize column_start = self.get_column_start(index)
        cdef Block block = gather_column_range(
            &self.X, batch.row_indices, batch.start, batch.row_count, column_start,
            self.get_column_start(index + 1) - column_start, self.buffers + index, 0)
        multiply_inputs(&self.net, &block, column_start,
                        self.partial_sums + index * self.micro_batch_size * self.net.layers.stride, NULL)

    cdef void compute_first_layer(self, const MicroBatch* part, isize row_start) noexcept nogil:
        cdef const Layer* layer = self.net.layers
        cdef const real* biases = get_biases(&self.net, layer)
        cdef isize i, j, index, offset, block_size = self.micro_batch_size * layer.stride
        cdef BlockBuffer buffer = self.buffers[0]
        cdef Block block
        cdef vec sums
        if self.column_block_count > 1:
            for i in range(row_start, row_start + part.row_count):
                for j in range(ceil_div(layer.output_count, WIDTH)):
                    offset, sums = i * layer.stride + j * WIDTH, load(biases + j * WIDTH)
                    for index in range(self.column_block_count):
                        sums += load(self.partial_sums + index * block_size + offset)
                    store(layer.values + offset, sums)
            return
        if self.X.layout == INDEXED:
            block = slice_rows(self.indexed_inputs, row_start, part.row_count)
        else:
            buffer.values += row_start * buffer.stride
            block = gather_rows(&self.X, part.row_indices, part.start, part.row_count, &buffer, 0)
        multiply_inputs(&self.net, &block, 0, layer.values + row_start * layer.stride, biases)

    cdef void compute_deltas(self, MicroBatch part, isize row_start, isize row_stop,
                             int thread) noexcept nogil:
        """Run the forward and the backward pass on a range of the micro-batch's rows."""
        cdef const Network* net = &self.net
        cdef const Layer* layer = net.layers + net.depth - 1
        cdef const Layer* previous
        cdef real* transposed = self.transposed_weights + thread * self.transposed_size
        cdef isize i, count = row_stop - row_start
        part.row_indices += row_start if part.row_indices != NULL else 0
        part.start, part.row_count = part.start + row_start, count
        self.compute_first_layer(&part, row_start)
        # An activation would hide an infinite input from the loss.
        cdef real nonfinite_flag = compute_nonfinite_flag(
            net.layers.values + row_start * net.layers.stride, count * net.layers.stride)
        propagate_forward(net, row_start, count)
        cdef const real* losses = apply_output_loss(
            net, row_start, part.row_indices, part.start, count, self.gradient_scale, thread)
        for i in range(count):
            self.row_losses[row_start + i] = nonfinite_flag + losses[i]
        while layer != net.layers:
            previous = layer - 1
            transpose_weights(net.parameters + layer.offset, layer, transposed, previous.stride)
            matmul(MatmulOperands(layer.deltas + row_start * layer.stride, layer.stride, 1, transposed,
                                  previous.stride, layer.output_count, NULL, 0, 0,
                                  previous.deltas + row_start * previous.stride, previous.stride),
                   count, previous.output_count)
            apply_derivative(net.activation, previous.values + row_start * previous.stride,
                             previous.deltas + row_start * previous.stride, count, previous.output_count,
                             previous.stride)
            layer = previous


cdef void transpose_weights(const real* weights, const Layer* layer, real* out, isize stride) noexcept nogil:
    """Write the transpose of a layer's weights, padding each new row with zeros."""
    cdef vec v[MAX_WIDTH]
    cdef isize i, j
    cdef int r
    for i in range(ceil_div(layer.input_count, WIDTH)):
        for j in range(ceil_div(layer.output_count, WIDTH)):
            load_transposed(v, <const char*>(weights + (i * layer.stride + j) * WIDTH),
                            layer.stride * sizeof(real),
                            min(<isize>WIDTH, layer.input_count - i * WIDTH), WIDTH, False, 0)
            for r in range(WIDTH):
                store(out + (j * WIDTH + r) * stride + i * WIDTH, v[r])
