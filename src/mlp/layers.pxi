# A network's layers: the forward pass, and the loss of its outputs.

from block cimport INDEXED, Block, get_values
from loss cimport Loss, LossSums, apply_loss, couple_outputs, read_loss
from matrix cimport Matrix, allocate_reals, read_column, read_targets, wrap_array
from platform cimport CACHE_LINE_BYTES, ceil_div, isize, prefetch
from products cimport MatmulOperands, matmul
from runtime cimport ParallelTask, get_address
from simd cimport WIDTH, fill, load, real, round_up_to_vector, splat, store, vec

cdef enum:
    PREFETCH_ROWS = 12  # of the first layer, for indexed inputs
    CACHED_WEIGHT_BYTES = 1 << 19

cdef struct Layer:
    isize input_count, output_count, stride
    isize offset  # in the flat parameters: a row of weights for each input, then a row of biases
    real* values  # the layer's outputs, one padded row for each row of the batch
    real* deltas

cdef struct Network:
    Layer* layers
    isize depth
    real* parameters
    Activation activation
    Loss loss
    Matrix y, sample_weight
    # Each thread's runs of `run_stride`: weights, losses, and each output's target and raw prediction.
    real* scratch
    isize run_stride, scratch_size


cdef Network wrap_network(
    ParallelTask owner, dataset, layout, loss, parameters, isize row_count, isize max_run_length
) except *:
    """View flat parameters as layers, with space for the activations of `row_count` rows."""
    cdef Network net
    cdef Layer* layer
    cdef isize i
    net.depth = len(layout.strides)
    net.layers = <Layer*>owner.allocate(net.depth * sizeof(Layer))
    net.parameters, net.activation = <real*>get_address(parameters), ACTIVATIONS[layout.activation]
    net.loss = read_loss(loss)
    net.y, net.sample_weight = wrap_array(dataset.y), wrap_array(dataset.sample_weight)
    for i in range(net.depth):
        layer = net.layers + i
        layer.input_count, layer.output_count = layout.sizes[i], layout.sizes[i + 1]
        layer.stride, layer.offset = layout.strides[i], layout.offsets[i]
        layer.values = allocate_reals(owner, row_count * layer.stride)
    net.run_stride = round_up_to_vector(max_run_length) + WIDTH
    net.scratch_size = 2 * (1 + net.layers[net.depth - 1].output_count) * net.run_stride + CACHE_LINE_BYTES
    net.scratch = allocate_reals(owner, owner.thread_count * net.scratch_size)
    return net


cdef inline const real* get_biases(const Network* net, const Layer* layer) noexcept nogil:
    return net.parameters + layer.offset + layer.input_count * layer.stride


cdef inline void prefetch_row(const real* matrix, const Layer* layer, isize row) noexcept nogil:
    cdef isize line
    for line in range(ceil_div(layer.output_count * sizeof(real), CACHE_LINE_BYTES) if matrix != NULL else 0):
        prefetch(<const char*>(matrix + row * layer.stride) + line * CACHE_LINE_BYTES)


cdef void multiply_inputs(
    const Network* net, const Block* block, isize column_start, real* out, const real* biases
) noexcept nogil:
    """Write the first layer's sums over a block whose first column is input `column_start`."""
    cdef isize i, j, offset, stride = net.layers.stride
    cdef const real* weights = net.parameters + column_start * stride
    if block.layout != INDEXED:
        matmul(MatmulOperands(get_values(block), block.stride, 1, weights, stride, block.column_count, biases,
                              0, 1, out, stride), block.row_count, net.layers.output_count)
        return
    cdef isize last_offset = block.row_offsets[block.row_count] - 1, width = net.layers.output_count
    cdef bint is_cached = net.layers.input_count * stride * sizeof(real) < CACHED_WEIGHT_BYTES
    for i in range(block.row_count):
        for offset in range(block.row_offsets[i], block.row_offsets[i + 1] * (not is_cached)):
            prefetch_row(weights, net.layers, block.indices[min(offset + PREFETCH_ROWS, last_offset)])
        j = 0
        while j + 3 * WIDTH < width:
            sum_weight_rows(block, i, weights + j, stride, biases + j, out + i * stride + j, 4)
            j += 4 * WIDTH
        while j < width:
            sum_weight_rows(block, i, weights + j, stride, biases + j, out + i * stride + j, 1)
            j += WIDTH


cdef inline void sum_weight_rows(
    const Block* block, isize i, const real* weights, isize stride, const real* biases, real* out,
    int vector_count,
) noexcept nogil:
    """Write `vector_count` vectors of the first layer's sums for row i of an indexed block."""
    cdef vec sums[4]
    cdef isize offset
    cdef int v
    for v in range(vector_count):
        sums[v] = load(biases + v * WIDTH)
    for offset in range(block.row_offsets[i], block.row_offsets[i + 1]):
        for v in range(vector_count):
            sums[v] += splat(get_values(block)[offset]) * load(
                weights + block.indices[offset] * stride + v * WIDTH)
    for v in range(vector_count):
        store(out + v * WIDTH, sums[v])


cdef void propagate_forward(const Network* net, isize row_start, isize row_count) noexcept nogil:
    """Compute the last layer's sums from the first layer's, for some rows of the batch."""
    cdef const Layer* previous
    cdef const Layer* layer
    cdef isize i
    for i in range(1, net.depth):
        previous, layer = net.layers + i - 1, net.layers + i
        apply_activation(net.activation, previous.values + row_start * previous.stride, row_count,
                         previous.output_count, previous.stride)
        matmul(MatmulOperands(previous.values + row_start * previous.stride, previous.stride, 1,
                              net.parameters + layer.offset, layer.stride, layer.input_count,
                              get_biases(net, layer), 0, 1, layer.values + row_start * layer.stride,
                              layer.stride),
               row_count, layer.output_count)


cdef inline void read_outputs(const Network* net, isize row_start, isize count, real* runs) noexcept nogil:
    """Transpose the last layer's sums into one run for each output, and couple them."""
    cdef const Layer* layer = net.layers + net.depth - 1
    cdef isize i, k
    for k in range(layer.output_count):
        for i in range(count):
            runs[k * net.run_stride + i] = layer.values[(row_start + i) * layer.stride + k]
    couple_outputs(net.loss, runs, layer.output_count, net.run_stride, count)


cdef const real* apply_output_loss(
    const Network* net, isize row_start, const isize* row_indices, isize start, isize count,
    real gradient_scale, int thread,
) noexcept nogil:
    """Return the weighted loss of each of `count` rows of the batch from `row_start`.

    If the last layer has deltas, write `gradient_scale` times the negative gradient to them.
    """
    cdef const Layer* layer = net.layers + net.depth - 1
    cdef isize i, k, stride = net.run_stride, output_count = layer.output_count
    cdef real* weights = net.scratch + thread * net.scratch_size
    cdef real* losses = weights + stride
    cdef real* targets = losses + stride
    cdef real* runs = targets + output_count * stride
    cdef LossSums sums = LossSums(0, 0)
    read_column(&net.sample_weight, 0, row_indices, start, count, weights, 1)
    read_targets(&net.y, row_indices, start, count, targets, stride)
    fill(losses, 0, count)
    read_outputs(net, row_start, count, runs)
    for k in range(output_count):
        apply_loss(net.loss, runs + k * stride, targets + k * stride, weights, count, &sums, losses, NULL)
        for i in range(count if layer.deltas != NULL else 0):
            layer.deltas[(row_start + i) * layer.stride + k] = gradient_scale * runs[k * stride + i]
    return losses
