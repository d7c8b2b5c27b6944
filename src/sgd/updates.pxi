# Applying a gradient to the coefficients, with the penalty, momentum and averaging.

from libc.math cimport fabs
from libc.stdint cimport int32_t

from loss cimport MULTINOMIAL_LOG_LOSS, SQUARED_ERROR, Loss, LossSums
from microkernels cimport dot, indexed_axpy
from platform cimport isize
from simd cimport WIDTH, fill, load, real, splat, store, vec

cdef struct SGDKernelState:
    # Arrays hold one padded row for each output, with the intercept after the last column.
    real* coefficients
    real* velocity  # NULL without momentum
    real* iterate_sum  # weighted; NULL without averaging
    real* negative_gradient  # of the batch so far
    real* path  # where to write the next step's coefficients, or NULL
    isize output_count, column_count, stride, batch_size
    Loss loss
    double learning_rate, momentum
    real intercept_input  # 1, or 0 if the intercept is not fitted
    const real* penalty  # for each column; NULL without one
    double max_penalty
    bint has_uneven_penalty  # so that one factor cannot apply it
    bint clamps_step_size  # which also weights the average toward late iterates
    # The batch in progress.
    isize batch_row_count
    double batch_weight
    LossSums* batch_sums  # for each output
    # Totals.
    double loss_sum, total_weight, step_count, iterate_weight_sum
    bint exceeded_stable_rate
    # Indexed rows without momentum are updated lazily, so that a step touches only its batch's columns.
    # The true coefficients are then coefficient_scale * coefficients, and the true sum of iterates is
    # iterate_sum + pending_sum_scale * coefficients.
    bint is_lazy
    double coefficient_scale, pending_sum_scale
    const real* density_scaled_penalty  # if set, a column is penalized only in rows that store it
    int32_t* touched_columns
    char* is_touched
    real* touched_gradient
    isize touched_count


cdef inline double estimate_curvature(const SGDKernelState* s, double squared_norm,
                                      double loss) noexcept nogil:
    """Return the inverse of Polyak's step size for this gradient, or of twice it for squared error."""
    return squared_norm / (loss * (2 if s.loss.kind == SQUARED_ERROR else 1)) if loss > 0 else 0


cdef inline double clamp_learning_rate(SGDKernelState* s, double curvature, double weight) noexcept nogil:
    """A rate of at most 1 / curvature cannot increase the distance to any point of zero loss."""
    curvature += weight * s.max_penalty
    if s.clamps_step_size and s.learning_rate * curvature > 1 - s.momentum:
        return (1 - s.momentum) / curvature
    if s.learning_rate * curvature > 2:
        s.exceeded_stable_rate = True
    return s.learning_rate


cdef inline double count_step(SGDKernelState* s) noexcept nogil:
    """Return the new step's weight in the average."""
    s.step_count += 1
    cdef double averaging_weight = s.step_count * s.step_count * s.step_count if s.clamps_step_size else 1
    s.iterate_weight_sum += averaging_weight
    return averaging_weight


cdef inline void apply_update(
    const SGDKernelState* s, isize k, const real* direction, real step_scale, real penalty_scale,
    real averaging_weight,
) noexcept nogil:
    cdef isize j = 0, stride = s.stride
    cdef real* coefficients = s.coefficients + k * stride
    cdef real* velocity = s.velocity + k * stride if s.velocity != NULL else NULL
    cdef real* iterate_sum = s.iterate_sum + k * stride if s.iterate_sum != NULL else NULL
    cdef const real* penalty = s.penalty
    cdef vec w, step, momentum = splat(s.momentum)
    while j < stride:
        w = load(coefficients + j)
        step = splat(step_scale) * load(direction + j)
        if penalty != NULL:
            step -= splat(penalty_scale) * load(penalty + j) * w
        if velocity != NULL:
            step += momentum * load(velocity + j)
            store(velocity + j, step)
        w += step
        store(coefficients + j, w)
        if iterate_sum != NULL:
            store(iterate_sum + j, load(iterate_sum + j) + splat(averaging_weight) * w)
        j += WIDTH


cdef void flush_lazy_updates(SGDKernelState* s) noexcept nogil:
    cdef isize j, k
    cdef real* coefficients
    for k in range(s.output_count if s.coefficient_scale != 1 or s.pending_sum_scale != 0 else 0):
        coefficients = s.coefficients + k * s.stride
        if s.iterate_sum != NULL:
            for j in range(s.column_count):
                s.iterate_sum[k * s.stride + j] += s.pending_sum_scale * coefficients[j]
        for j in range(s.column_count):
            coefficients[j] *= s.coefficient_scale
    s.coefficient_scale, s.pending_sum_scale = 1, 0


cdef inline void apply_lazy_penalty(SGDKernelState* s, double weight) noexcept nogil:
    if s.penalty != NULL and s.density_scaled_penalty == NULL:
        s.coefficient_scale *= 1 - s.learning_rate * weight * s.max_penalty
        # The sum of iterates loses as many digits as coefficient_scale has leading zeros.
        if not (1e-5 if s.iterate_sum != NULL else 1e-50) < fabs(s.coefficient_scale) < 1e5:
            flush_lazy_updates(s)


cdef inline void apply_lazy_update(
    SGDKernelState* s, isize k, const int32_t* indices, const real* values, isize count, double step_scale,
    double intercept_step,
) noexcept nogil:
    step_scale /= s.coefficient_scale
    indexed_axpy(indices, values, count, step_scale, s.coefficients + k * s.stride)
    if s.iterate_sum != NULL:
        indexed_axpy(indices, values, count, -s.pending_sum_scale * step_scale, s.iterate_sum + k * s.stride)
    s.coefficients[k * s.stride + s.column_count] += intercept_step


cdef inline void finish_step(SGDKernelState* s, double averaging_weight) noexcept nogil:
    cdef isize j, k, d = s.column_count
    if s.is_lazy and s.iterate_sum != NULL:
        s.pending_sum_scale += averaging_weight * s.coefficient_scale
        for k in range(s.output_count):
            s.iterate_sum[k * s.stride + d] += averaging_weight * s.coefficients[k * s.stride + d]
    if s.path != NULL:
        for k in range(s.output_count):
            for j in range(d + 1):
                s.path[j] = s.coefficients[k * s.stride + j] * (s.coefficient_scale if j < d else 1)
            s.path += d + 1


cdef void apply_batch_gradient(SGDKernelState* s) noexcept nogil:
    """Take one step along the accumulated negative gradient, and clear it."""
    cdef double averaging_weight = count_step(s), squared_norm, learning_rate, loss, joint_loss = 0
    cdef isize i, k, d = s.column_count
    cdef real* gradient
    if s.is_lazy:
        apply_lazy_penalty(s, s.batch_weight)
    for k in range(s.output_count if s.loss.kind == MULTINOMIAL_LOG_LOSS else 0):
        joint_loss += s.batch_sums[k].value
    for k in range(s.output_count):
        gradient, loss = s.negative_gradient + k * s.stride, s.batch_sums[k].value
        squared_norm = gradient[d] * gradient[d] if s.is_lazy else dot(gradient, gradient, s.stride)
        for i in range(s.touched_count):
            s.touched_gradient[i] = gradient[s.touched_columns[i]]
            gradient[s.touched_columns[i]] = 0
            squared_norm += s.touched_gradient[i] * s.touched_gradient[i]
        learning_rate = clamp_learning_rate(
            s, estimate_curvature(s, squared_norm, joint_loss or loss), s.batch_weight)
        if s.is_lazy:
            apply_lazy_update(s, k, s.touched_columns, s.touched_gradient, s.touched_count, learning_rate,
                              learning_rate * gradient[d])
            gradient[d] = 0
        else:
            apply_update(s, k, gradient, learning_rate, learning_rate * s.batch_weight, averaging_weight)
            fill(gradient, 0, s.stride)
        s.loss_sum += loss
        s.batch_sums[k].value = 0
    for i in range(s.touched_count):
        s.is_touched[s.touched_columns[i]] = False
    s.total_weight += s.batch_weight
    s.touched_count = s.batch_row_count = 0
    s.batch_weight = 0
    finish_step(s, averaging_weight)
