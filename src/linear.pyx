"""One pass of a linear model over all rows: its predictions, or its loss and gradient."""

cimport numpy as cnp
from libc.stdint cimport int32_t

from block cimport COLUMN_MAJOR, COLUMNAR, INDEXED, ROW_MAJOR, wrap_dense
from loss cimport SOFTMAX_QUADRATIC, LossSums, apply_loss, center_outputs, couple_outputs, read_loss
from matrix cimport (
    allocate_buffers, allocate_reals, choose_block_row_count, find_row_quantile, is_present, read_column,
    read_columns, read_levels, read_targets, view_rows, view_selected_rows, wrap_array, wrap_matrix)
from microkernels cimport MAX_GROUP, MatvecOperands, choose_group_size
from platform cimport CACHE_LINE_BYTES, ceil_div
from products cimport MatmulOperands, add_matvec, add_rmatvec, matmul
from runtime cimport copy_to_array, create_array, get_address
from simd cimport BUILD_FLOAT32, WIDTH, compute_nonfinite_flag, fill, round_up_to_vector

cnp.import_array()

include "linear/plain_arrays.pxi"

cdef enum:
    MAX_BLOCK_PREDICTIONS = 1 << 15
    MIN_MATMUL_OUTPUTS = 6
    MIN_MATMUL_COLUMNS = 64


cdef real store_predictions(const real* run, isize count, real* out, isize stride) noexcept nogil:
    """Return NaN if a prediction is not finite, else zero."""
    cdef isize i
    for i in range(count):
        out[i * stride] = run[i]
    return compute_nonfinite_flag(run, count)


cdef class LinearPass(RowReduction):
    """For each output, `sums` holds the negative gradient of the coefficients, and then LossSums."""

    cdef int prepare(self, bint needs_gradient, int thread_count) except -1:
        """Size the blocks and the scratch, once the matrices and the coefficients are set."""
        cdef Matrix* X = &self.X
        cdef isize row_count = choose_block_row_count(X, 1 << 13, WIDTH, 256)
        cdef isize output_count = self.output_count
        if X.layout in (COLUMN_MAJOR, COLUMNAR):
            self.is_transposed = X.shift != NULL or X.layout == COLUMNAR
        elif X.layout != INDEXED and self.row_indices == NULL:
            # Short rows would need a horizontal sum for each output.
            self.is_transposed = X.column_count <= min(output_count - 1, 4) * WIDTH
        self.dense_count = X.numeric_count if X.layout == COLUMNAR else X.column_count
        if X.layout == COLUMNAR:
            row_count = 256
        elif self.is_transposed:
            row_count = choose_block_row_count(X, 1 << 14, 8 * WIDTH, 256)
        elif X.layout == COLUMN_MAJOR:
            row_count = choose_block_row_count(X, 1 << 18, 256, 1024)
        elif X.layout == INDEXED:
            row_count = choose_block_row_count(X, 1 << 15, 1, 256)
        elif output_count > 1 or (BUILD_FLOAT32 and needs_gradient):
            # Each block also passes over the coefficients and the sums, which more rows amortize.
            row_count = max(row_count, choose_block_row_count(X, 1 << 17, WIDTH, 32))
        row_count = min(row_count, round_up_to_vector(X.row_count),
                        round_up_to_vector(1 + MAX_BLOCK_PREDICTIONS // output_count))
        self.run_stride = round_up_to_vector(row_count) + WIDTH
        self.gradient_size = round_up_to_vector(X.column_count) if needs_gradient else 0
        self.sum_stride = self.gradient_size + 2
        self.partition_rows(
            X.row_count, row_count, (X.mean_row_nnz * (4 if X.layout == INDEXED else 1) + 4) * output_count,
            output_count * self.sum_stride, thread_count)
        self.scratch_size = (1 + max(1, self.y.column_count)
                             + output_count) * self.run_stride + CACHE_LINE_BYTES
        if BUILD_FLOAT32:
            self.scratch_size += min(output_count, MAX_GROUP) * self.gradient_size
        self.scratch = allocate_reals(self, self.thread_count * self.scratch_size)
        if self.is_transposed:
            self.buffers = allocate_buffers(self, X, self.dense_count + X.coded_count, self.run_stride,
                                            self.thread_count)
        else:
            self.buffers = allocate_buffers(self, X,
                                            row_count if X.shift != NULL or X.layout == INDEXED else 0,
                                            round_up_to_vector(X.column_count), self.thread_count)
        cdef isize j, k, width = round_up_to_vector(output_count)
        if (X.layout == ROW_MAJOR and not (BUILD_FLOAT32 or X.is_float32 or self.is_transposed)
                and self.has_fixed_coefficients
                and output_count >= MIN_MATMUL_OUTPUTS and X.column_count >= MIN_MATMUL_COLUMNS
                and X.row_count >= 256):
            self.transposed_coefficients = allocate_reals(self, X.column_count * width)
            self.products = allocate_reals(self, self.thread_count * row_count * width)
            for k in range(output_count):
                for j in range(X.column_count):
                    self.transposed_coefficients[j * width + k] = self.coefficients[
                        k * self.coefficient_stride + j]
        return 0

    cdef isize find_first_block(self, isize partition) noexcept nogil:
        """Indexed rows differ in length, so their partitions hold equal numbers of elements."""
        if self.X.layout != INDEXED or partition == self.partition_count:
            return RowReduction.find_first_block(self, partition)
        return ceil_div(find_row_quantile(&self.X, self.interval_start, self.interval_row_count,
                                          <double>partition / self.partition_count), self.block_row_count)

    cdef void process_block(self, isize start, isize count, double* sums, int thread) noexcept nogil:
        cdef const isize* row_indices = self.row_indices + start if self.row_indices != NULL else NULL
        cdef isize i, k, stride = self.run_stride, output_count = self.output_count
        cdef real* weights = self.scratch + thread * self.scratch_size
        cdef real* targets = weights + stride
        cdef real* runs = targets + max(1, self.y.column_count) * stride
        cdef Block block
        cdef real intercept
        if row_indices != NULL:
            block = view_selected_rows(&self.X, row_indices, count)
        elif self.is_transposed:
            read_columns(&self.X, start, count, self.buffers[thread].values, stride, self.X.shift,
                         self.X.scale)
            block = wrap_dense(COLUMN_MAJOR, self.buffers[thread].values, count, self.dense_count, stride)
        else:
            block = view_rows(&self.X, start, count, self.buffers + thread)
        if is_present(&self.y):
            read_targets(&self.y, row_indices, start, count, targets, stride)
        if is_present(&self.sample_weight) or weights[0] == 0:  # unit weights are written once
            read_column(&self.sample_weight, 0, row_indices, start,
                        count if is_present(&self.sample_weight) else self.block_row_count, weights, 1)
        if is_present(&self.offsets):
            read_targets(&self.offsets, row_indices, start, count, runs, stride)
        for k in range(output_count):
            intercept = self.coefficients[k * self.coefficient_stride + self.X.column_count]
            if is_present(&self.offsets):
                for i in range(count):
                    runs[k * stride + i] += intercept
            else:
                fill(runs + k * stride, intercept, count)
        self.add_products(&block, runs, thread)
        for k in range(self.X.coded_count):
            read_levels(&self.X, k, start, count, self.get_levels(k, thread))
            self.add_effects(self.get_levels(k, thread), count, runs)
        if self.predictions != NULL:
            for k in range(output_count):
                sums[0] += store_predictions(runs + k * stride, count,
                                             self.predictions + start * output_count + k, output_count)
            return
        if self.loss.kind == SOFTMAX_QUADRATIC:
            center_outputs(runs, targets, output_count, stride, count)
        couple_outputs(self.loss, runs, output_count, stride, count)
        for k in range(output_count):
            apply_loss(self.loss, runs + k * stride, targets + k * stride * is_present(&self.y), weights,
                       count, <LossSums*>(sums + k * self.sum_stride + self.gradient_size), NULL,
                       self.curvatures + k * self.row_count + start if self.curvatures != NULL else NULL)
        if self.gradient_size:
            self.add_gradients(&block, runs, sums)
            for k in range(self.X.coded_count):
                self.add_level_gradients(self.get_levels(k, thread), count, runs, sums)

    cdef void add_products(self, const Block* block, real* runs, int thread) noexcept nogil:
        cdef isize i, k, width = round_up_to_vector(self.output_count)
        if self.transposed_coefficients == NULL:
            add_matvec(block, MatvecOperands(self.coefficients, self.coefficient_stride, runs,
                                             self.run_stride, self.output_count))
            return
        cdef real* products = self.products + thread * self.block_row_count * width
        matmul(MatmulOperands(<const real*>block.data, block.stride, 1, self.transposed_coefficients, width,
                              block.column_count, NULL, 0, 0, products, width), block.row_count, width)
        for k in range(self.output_count):
            for i in range(block.row_count):
                runs[k * self.run_stride + i] += products[i * width + k]

    cdef int32_t* get_levels(self, isize index, int thread) noexcept nogil:
        return <int32_t*>(self.buffers[thread].values + (self.dense_count + index) * self.run_stride)

    cdef void add_effects(self, const int32_t* levels, isize count, real* runs) noexcept nogil:
        cdef const real* effects = self.coefficients + self.dense_count
        cdef isize _, i
        for _ in range(self.output_count):
            for i in range(count):
                if levels[i] >= 0:
                    runs[i] += effects[levels[i]]
            runs += self.run_stride
            effects += self.coefficient_stride

    cdef void add_level_gradients(
        self, const int32_t* levels, isize count, const real* runs, double* sums
    ) noexcept nogil:
        cdef isize _, i
        sums += self.dense_count
        for _ in range(self.output_count):
            for i in range(count):
                if levels[i] >= 0:
                    sums[levels[i]] += runs[i]
            runs += self.run_stride
            sums += self.sum_stride

    cdef void add_gradients(self, const Block* block, real* runs, double* sums) noexcept nogil:
        """Long sums are kept in float64, so the float32 build adds each block's by way of the scratch."""
        cdef isize g, j, group_size, k = 0, size = self.gradient_size
        cdef real* block_sums = runs + self.output_count * self.run_stride
        cdef Block remainder = block[0]
        if self.transposed_coefficients != NULL:  # matmul reads whole vectors, so it stops at the last one
            j = block.column_count // WIDTH * WIDTH
            matmul(MatmulOperands(runs, self.run_stride, 1, <const real*>block.data, block.stride,
                                  block.row_count, <real*>sums, self.sum_stride, 1, <real*>sums,
                                  self.sum_stride), self.output_count, j)
            remainder.data += j * sizeof(real)
            remainder.column_count -= j
            sums += j
        if not BUILD_FLOAT32:
            add_rmatvec(&remainder, MatvecOperands(runs, self.run_stride, <real*>sums, self.sum_stride,
                                                   self.output_count))
        while BUILD_FLOAT32 and k < self.output_count:
            group_size = choose_group_size(self.output_count - k)
            add_rmatvec(block, MatvecOperands(runs + k * self.run_stride, self.run_stride, block_sums, size,
                                              group_size))
            for g in range(group_size):
                for j in range(size):
                    sums[(k + g) * self.sum_stride + j] += block_sums[g * size + j]
                fill(block_sums + g * size, 0, size)
            k += group_size


cdef LinearPass create_pass(matrix, cnp.ndarray coefficients, shift):
    cdef LinearPass task = LinearPass()
    task.X = wrap_matrix(task, matrix, shift, None)
    task.coefficients = <const real*>get_address(coefficients)
    task.output_count = cnp.PyArray_DIM(coefficients, 0)
    task.coefficient_stride, task.has_fixed_coefficients = cnp.PyArray_DIM(coefficients, 1), True
    return task


def predict(matrix, coefficients, int thread_count):
    cdef LinearPass task = create_pass(matrix, coefficients, None)
    task.prepare(False, thread_count)
    out = create_array(task.row_count, task.output_count, BUILD_FLOAT32)
    task.predictions = <real*>get_address(out)
    task.run()
    return out, task.sums[0] == 0


def compute_loss_gradient(
    dataset, loss, coefficients, shift, curvatures, bint needs_gradient, int thread_count
):
    cdef LinearPass task = create_pass(dataset.X, coefficients, shift)
    cdef isize k, column_count = task.X.column_count
    task.y, task.sample_weight = wrap_array(dataset.y), wrap_array(dataset.sample_weight)
    task.loss, task.offsets = read_loss(loss), wrap_array(dataset.offset)
    task.curvatures = <real*>get_address(curvatures)
    task.prepare(needs_gradient, thread_count)
    task.run()
    losses = copy_to_array(task.sums + task.gradient_size + 1, task.output_count, 1, task.sum_stride)[:, 0]
    if not needs_gradient:
        return losses, None
    for k in range(task.output_count):
        task.sums[k * task.sum_stride + column_count] = task.sums[k * task.sum_stride + task.gradient_size]
    return losses, copy_to_array(task.sums, task.output_count, column_count + 1, task.sum_stride)
