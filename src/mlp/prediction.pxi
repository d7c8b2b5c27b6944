# A network's predictions or loss over all rows, block by block.

from block cimport INDEXED, Block, BlockBuffer, get_values
from loss cimport apply_inverse_link
from matrix cimport Matrix, allocate_buffers, choose_block_row_count, gather_rows, is_present, wrap_matrix
from platform cimport ceil_div, isize
from runtime cimport INTERRUPT_WORK, RowReduction, create_array, get_address
from simd cimport BUILD_FLOAT32, WIDTH, compute_nonfinite_flag, load, real, round_up_to_vector, store


cdef class ForwardPass(RowReduction):
    """Writes predicted means, or else sums the weighted loss. Non-finite inputs make the sum NaN."""

    cdef Network net
    cdef Matrix X
    cdef BlockBuffer* buffers
    cdef real* out

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef Network* net = &self.net
        cdef const Layer* output_layer = net.layers + net.depth - 1
        cdef Block block = gather_rows(&self.X, NULL, start, count, self.buffers + thread, 0)
        cdef isize i, k, row_start = thread * self.block_row_count
        cdef const real* losses
        cdef real* runs = net.scratch + thread * net.scratch_size
        sums[0] += compute_nonfinite_flag(
            get_values(&block), block.row_offsets[count] if block.layout == INDEXED else count * block.stride)
        multiply_inputs(net, &block, 0, net.layers.values + row_start * net.layers.stride,
                        get_biases(net, net.layers))
        propagate_forward(net, row_start, count)
        if is_present(&net.y):
            losses = apply_output_loss(net, row_start, NULL, start, count, 0, thread)
            for i in range(count):
                sums[0] += losses[i]
            return
        read_outputs(net, row_start, count, runs)
        for k in range(output_layer.output_count):
            sums[0] += compute_nonfinite_flag(runs, count)
            for i in range(ceil_div(count, WIDTH)):
                store(runs + i * WIDTH, apply_inverse_link(net.loss, load(runs + i * WIDTH)))
            for i in range(count):
                self.out[(start + i) * output_layer.output_count + k] = runs[i]
            runs += net.run_stride


def run_forward_pass(dataset, layout, loss, parameters, shift, scale, int thread_count):
    cdef ForwardPass task = ForwardPass()
    cdef Matrix X = wrap_matrix(task, dataset.X, shift, scale)
    cdef isize row_work = layout.size // (2 * WIDTH) + X.mean_row_nnz
    cdef isize row_count = min(choose_block_row_count(&X, 1 << 17, 48, 96),
                               max(6, INTERRUPT_WORK // row_work))
    task.X = X
    task.partition_rows(X.row_count, min(row_count, X.row_count), row_work, 1, thread_count)
    task.net = wrap_network(task, dataset, layout, loss, parameters, task.thread_count * task.block_row_count,
                            task.block_row_count)
    task.buffers = allocate_buffers(task, &X, task.block_row_count, round_up_to_vector(X.column_count),
                                    task.thread_count)
    out = create_array(X.row_count, layout.sizes[task.net.depth],
                       BUILD_FLOAT32) if dataset.y is None else None
    task.out = <real*>get_address(out)
    task.run()
    return out, task.sums[0]
