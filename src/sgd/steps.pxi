# Steps on a chunk of gathered rows: by batch, by row, or by four rows at once.

from libc.stdint cimport int32_t

from block cimport INDEXED, Block, get_values, slice_rows
from loss cimport MULTINOMIAL_LOG_LOSS, SQUARED_ERROR, LossTerms, apply_loss, couple_outputs, evaluate_loss
from microkernels cimport (
    MatvecOperands, Variant, accumulate_rows, choose_group_size, compute_row_dots, dot, indexed_dot)
from platform cimport ceil_div, clamp, isize, prefetch
from products cimport add_matvec, add_rmatvec
from simd cimport (
    WIDTH, fill, get_lane, horizontal_sum, horizontal_sums, load, load_bounded, real, splat, store, vec)

cdef enum:
    L1_BLOCK_BYTES = 1 << 14  # of the rows whose gradient is accumulated together

cdef struct Chunk:
    Block block
    const real* targets  # one run for each output
    const real* weights
    isize run_stride
    real* scratch


cdef inline void add_dense_gradients(
    SGDKernelState* s, const Chunk* chunk, Block block, isize start, isize k, int group_size
) noexcept nogil:
    cdef real* runs = chunk.scratch
    cdef isize stride = chunk.run_stride
    cdef int g
    block.column_count, block.prefetch_distance = s.stride, 0  # includes the intercept's input
    for g in range(group_size):
        fill(runs + g * stride, 0, block.row_count)
    compute_row_dots(block, MatvecOperands(s.coefficients + k * s.stride, s.stride, runs, stride, group_size),
                     Variant(group_size, False, False))
    for g in range(group_size):
        apply_loss(s.loss, runs + g * stride, chunk.targets + (k + g) * stride + start, chunk.weights + start,
                   block.row_count, s.batch_sums + k + g, NULL, NULL)
    accumulate_rows(block,
                    MatvecOperands(runs, stride, s.negative_gradient + k * s.stride, s.stride, group_size),
                    Variant(group_size, False, False))


cdef void add_gradients(SGDKernelState* s, const Chunk* chunk, Block block, isize start) noexcept nogil:
    """For indexed rows, and for a loss that couples the outputs."""
    cdef const real* weights = chunk.weights + start
    cdef real* run
    cdef real* coefficients
    cdef real* gradient
    cdef isize i, j, k, offset, count = block.row_count, stride = chunk.run_stride
    for k in range(s.output_count):
        fill(chunk.scratch + k * stride, 0, count)
    add_matvec(&block, MatvecOperands(s.coefficients, s.stride, chunk.scratch, stride, s.output_count))
    for k in range(s.output_count):
        run = chunk.scratch + k * stride
        for i in range(count):
            run[i] = run[i] * s.coefficient_scale + s.coefficients[k * s.stride + s.column_count]
    couple_outputs(s.loss, chunk.scratch, s.output_count, stride, count)
    for k in range(s.output_count):
        s.batch_sums[k].negative_gradient = 0
        apply_loss(s.loss, chunk.scratch + k * stride, chunk.targets + k * stride + start, weights, count,
                   s.batch_sums + k, NULL, NULL)
    add_rmatvec(&block, MatvecOperands(chunk.scratch, stride, s.negative_gradient, s.stride, s.output_count))
    for k in range(s.output_count):
        coefficients, gradient = s.coefficients + k * s.stride, s.negative_gradient + k * s.stride
        gradient[s.column_count] += s.intercept_input * s.batch_sums[k].negative_gradient
        for i in range(count if s.density_scaled_penalty != NULL else 0):
            for offset in range(block.row_offsets[i], block.row_offsets[i + 1]):
                j = block.indices[offset]
                gradient[j] -= weights[i] * s.density_scaled_penalty[j] * coefficients[j]


cdef void add_to_batch(SGDKernelState* s, const Chunk* chunk, isize start, isize count) noexcept nogil:
    cdef Block block = slice_rows(&chunk.block, start, count)
    cdef vec weight = splat(0)
    cdef isize i, offset, k = 0
    cdef int group_size
    if block.layout == INDEXED or s.loss.kind == MULTINOMIAL_LOG_LOSS:
        add_gradients(s, chunk, block, start)
        k = s.output_count
    while k < s.output_count:
        group_size = choose_group_size(s.output_count - k)
        if group_size == 1:
            add_dense_gradients(s, chunk, block, start, k, 1)
        elif group_size == 2:
            add_dense_gradients(s, chunk, block, start, k, 2)
        else:
            add_dense_gradients(s, chunk, block, start, k, 3)
        k += group_size
    if s.is_lazy:
        for offset in range(block.row_offsets[0], block.row_offsets[count]):
            s.touched_columns[s.touched_count] = block.indices[offset]
            s.touched_count += not s.is_touched[block.indices[offset]]
            s.is_touched[block.indices[offset]] = True
    for i in range(ceil_div(count, WIDTH)):
        weight += load_bounded(chunk.weights + start, i * WIDTH, count)
    s.batch_weight += horizontal_sum(weight)
    s.batch_row_count += count


cdef void step_by_batch(SGDKernelState* s, const Chunk* chunk) noexcept nogil:
    cdef isize start = 0, count
    cdef isize max_count = clamp(L1_BLOCK_BYTES // (s.stride * sizeof(real)) // WIDTH * WIDTH, WIDTH, 256)
    while start < chunk.block.row_count:
        count = min(chunk.block.row_count - start, s.batch_size - s.batch_row_count, max_count)
        add_to_batch(s, chunk, start, count)
        if s.batch_row_count == s.batch_size:
            apply_batch_gradient(s)
        start += count


cdef inline double compute_row_step(
    SGDKernelState* s, const Chunk* chunk, isize i, isize k, real raw_prediction, double squared_norm,
    double* weighted_rate,
) noexcept nogil:
    """Set row i's weighted `weighted_rate`, count its loss, and return the factor on x of its step."""
    cdef LossTerms terms = evaluate_loss(
        s.loss, splat(raw_prediction), splat(chunk.targets[k * chunk.run_stride + i]), splat(1))
    cdef double weight = chunk.weights[i], loss = get_lane(terms.value, 0)
    cdef double gradient = get_lane(terms.negative_gradient, 0), curvature = weight * squared_norm
    if s.loss.kind != SQUARED_ERROR and s.clamps_step_size:
        curvature = estimate_curvature(s, curvature * gradient * gradient, loss)
    s.loss_sum += weight * loss
    weighted_rate[0] = clamp_learning_rate(s, curvature, weight) * weight
    return weighted_rate[0] * gradient


cdef void step_by_dense_row(SGDKernelState* s, const Chunk* chunk, isize start) noexcept nogil:
    cdef const real* x
    cdef double averaging_weight, weighted_rate, weight, squared_norm, step_scale
    cdef isize i, k
    for i in range(start, chunk.block.row_count):
        x, weight = get_values(&chunk.block) + i * s.stride, chunk.weights[i]
        squared_norm, averaging_weight = dot(x, x, s.stride), count_step(s)
        for k in range(s.output_count):
            step_scale = compute_row_step(s, chunk, i, k, dot(x, s.coefficients + k * s.stride, s.stride),
                                          squared_norm, &weighted_rate)
            apply_update(s, k, x, step_scale, weighted_rate, averaging_weight)
        s.total_weight += weight
        finish_step(s, averaging_weight)


cdef void step_by_indexed_row(SGDKernelState* s, const Chunk* chunk) noexcept nogil:
    cdef const real* values
    cdef const int32_t* indices
    cdef const isize* offsets = chunk.block.row_offsets
    cdef const real* coefficients
    cdef double weighted_rate, weight, step_scale
    cdef vec squared_norm, x
    cdef isize i, j, k, nnz, row_count = chunk.block.row_count
    for i in range(row_count):
        for j in range(offsets[min(i + 2, row_count)], offsets[min(i + 3, row_count)]):
            prefetch(s.coefficients + chunk.block.indices[j])
        values, indices = get_values(&chunk.block) + offsets[i], chunk.block.indices + offsets[i]
        nnz, weight, squared_norm = offsets[i + 1] - offsets[i], chunk.weights[i], splat(0)
        for j in range(ceil_div(nnz, WIDTH)):
            x = load_bounded(values, j * WIDTH, nnz)
            squared_norm += x * x
        for k in range(s.output_count):
            coefficients = s.coefficients + k * s.stride
            chunk.scratch[k] = compute_row_step(
                s, chunk, i, k, coefficients[s.column_count] + s.coefficient_scale
                * indexed_dot(indices, values, nnz, coefficients),
                horizontal_sum(squared_norm) + s.intercept_input, &weighted_rate)
        apply_lazy_penalty(s, weight)
        for k in range(s.output_count):
            step_scale = chunk.scratch[k]
            apply_lazy_update(s, k, indices, values, nnz, step_scale, s.intercept_input * step_scale)
        s.total_weight += weight
        finish_step(s, count_step(s))


cdef inline void step_by_four_rows(
    SGDKernelState* s, const Chunk* chunk, isize k, isize stride, bint is_penalized
) noexcept nogil:
    """Plain SGD on a quadratic loss, four rows at a time.

    Each step depends on the previous one. But x2 . (w + g x1) = x2 . w + g (x1 . x2), so the dot
    products of four steps are independent, and leave only a short scalar dependency chain.
    """
    cdef real* coefficients = s.coefficients + k * stride
    cdef const real* x = get_values(&chunk.block)
    cdef const real* targets = chunk.targets + k * chunk.run_stride
    cdef const real* weights = chunk.weights
    cdef real learning_rate = s.learning_rate, l2 = s.max_penalty, intercept_input = s.intercept_input
    # A fixed intercept has been subtracted from the targets, so it is not part of x . w.
    cdef real intercept = coefficients[s.column_count] if intercept_input else 0
    cdef real fixed_intercept = coefficients[s.column_count] - intercept
    cdef real squared_error = 0, max_curvature = 0, decay, total_decay, row_rate
    cdef vec products[16]  # 4 + a (a + 1) / 2 + b holds xa . xb, and the first four are x . w
    cdef real sums[16]
    cdef real residuals[4]
    cdef real step_scales[4]
    cdef vec rows[4]
    cdef vec w
    cdef isize _, j
    cdef int a, b
    for _ in range(chunk.block.row_count // 4):
        for a in range(16):
            products[a] = splat(0)
        for j in range(stride // WIDTH):
            w = load(coefficients + j * WIDTH)
            for a in range(4):
                rows[a] = load(x + a * stride + j * WIDTH)
                products[a] += rows[a] * w
                for b in range(4):
                    if b <= a:
                        products[4 + a * (a + 1) // 2 + b] += rows[a] * rows[b]
        for a in range(16 // WIDTH):
            store(sums + a * WIDTH, horizontal_sums(products + a * WIDTH))
        for a in range(4):
            residuals[a] = targets[a] - sums[a]
        total_decay = 1
        for a in range(4):
            row_rate = learning_rate * weights[a]
            step_scales[a] = row_rate * residuals[a]
            squared_error += weights[a] * residuals[a] * residuals[a]
            max_curvature = max(max_curvature, row_rate * (sums[4 + a * (a + 3) // 2] + l2))
            decay = 1 - row_rate * l2
            for b in range(4):
                if b > a:
                    if is_penalized:
                        residuals[b] += row_rate * l2 * (targets[b] - residuals[b] - intercept)
                    residuals[b] -= (row_rate * sums[4 + b * (b + 1) // 2 + a]) * residuals[a]
                elif b < a and is_penalized:
                    step_scales[b] *= decay
            if is_penalized:
                total_decay *= decay
                intercept += intercept_input * step_scales[a]
        for j in range(stride // WIDTH):
            w = load(coefficients + j * WIDTH)
            if is_penalized:
                w *= splat(total_decay)
            for a in range(4):
                w += splat(step_scales[a]) * load(x + a * stride + j * WIDTH)
            store(coefficients + j * WIDTH, w)
        if is_penalized:
            coefficients[s.column_count] = intercept + fixed_intercept
        x += 4 * stride
        targets += 4
        weights += 4
    s.loss_sum += 0.5 * squared_error
    s.exceeded_stable_rate |= max_curvature > 2


cdef void step_on_chunk(SGDKernelState* s, const Chunk* chunk) noexcept nogil:
    cdef isize i, k, stepped_count = 0
    cdef double weight = 0
    if (s.batch_size > 1 or s.density_scaled_penalty != NULL or s.loss.kind == MULTINOMIAL_LOG_LOSS
            or (chunk.block.layout == INDEXED and not s.is_lazy)):
        step_by_batch(s, chunk)
    elif s.is_lazy:
        step_by_indexed_row(s, chunk)
    else:
        if s.loss.kind == SQUARED_ERROR and not s.has_uneven_penalty and not (
                s.clamps_step_size or s.velocity != NULL or s.iterate_sum != NULL or s.path != NULL):
            for k in range(s.output_count):
                if s.penalty != NULL:
                    step_by_four_rows(s, chunk, k, s.stride, True)
                elif s.stride == WIDTH:
                    step_by_four_rows(s, chunk, k, WIDTH, False)
                elif s.stride == 2 * WIDTH:
                    step_by_four_rows(s, chunk, k, 2 * WIDTH, False)
                else:
                    step_by_four_rows(s, chunk, k, s.stride, False)
            stepped_count = chunk.block.row_count // 4 * 4
            for i in range(stepped_count):
                weight += chunk.weights[i]
            s.total_weight += weight
            s.step_count += stepped_count
        step_by_dense_row(s, chunk, stepped_count)
