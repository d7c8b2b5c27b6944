# Every loss, for linear models and networks. cgd/_losses.py states the same ones in NumPy.

from platform cimport ceil_div, isize
from simd cimport (
    WIDTH, horizontal_sum, load, load_bounded, real, select_if_greater, splat, square_root, store,
    store_first, vec, vector_max, vector_min)
from vector_math cimport bounded_exp, bounded_log, exp_minus, exp_of_negative_magnitude, log1p_unit, sigmoid

cdef enum LossKind:
    SQUARED_ERROR, SIGMOID_SQUARED_ERROR, BINARY_LOG_LOSS, MULTINOMIAL_LOG_LOSS, SOFTMAX_QUADRATIC
    TWEEDIE, HUBER, PINBALL

cdef struct Loss:
    LossKind kind
    real parameter, smoothing

cdef struct LossTerms:
    vec value, negative_gradient, curvature

cdef struct LossSums:
    double negative_gradient, value


cdef inline Loss read_loss(object loss) except *:
    # In the order of LossKind.
    names = ("squared_error", "sigmoid_squared_error", "binary_log_loss", "multinomial_log_loss",
             "softmax_quadratic", "tweedie", "huber", "pinball")
    return Loss(<LossKind><int>names.index(loss.name), loss.parameter, loss.smoothing)


cdef inline LossTerms evaluate_tweedie(real power, vec raw, vec y) noexcept nogil:
    cdef vec mean_term, target_term, saturated, log_y = bounded_log(y)
    if power == 1:
        mean_term = bounded_exp(raw)
        return LossTerms(mean_term - y - y * (raw - log_y), y - mean_term, mean_term)
    if power == 2:
        target_term = bounded_exp(log_y - raw)
        return LossTerms(target_term - splat(1) + (raw - log_y), target_term - splat(1), target_term)
    mean_term = bounded_exp(splat(2 - power) * raw)
    target_term = y * bounded_exp(splat(1 - power) * raw)
    saturated = select_if_greater(y, splat(0), bounded_exp(splat(2 - power) * log_y), splat(0))
    return LossTerms(
        (mean_term - saturated) * splat(1 / (2 - power)) + (saturated - target_term) * splat(1 / (1 - power))
        + splat(0) * raw,  # so that an infinite input is detected
        target_term - mean_term,
        vector_max(splat(0.01 * (power > 2)) * mean_term,
                   splat(2 - power) * mean_term + splat(power - 1) * target_term))


cdef inline LossTerms evaluate_pinball(Loss loss, vec residual) noexcept nogil:
    cdef vec asymmetry = splat(loss.parameter - 0.5), mu = splat(loss.smoothing)
    cdef vec norm, radius, derivative, scale
    if loss.smoothing == 0:
        derivative = asymmetry + select_if_greater(residual, splat(0), splat(0.5), splat(0))
        derivative -= select_if_greater(splat(0), residual, splat(0.5), splat(0))
        return LossTerms(derivative * residual, derivative, splat(0))
    norm = square_root(mu * mu + residual * residual)
    radius = mu + norm
    scale = splat(0.5) / (radius * norm)
    return LossTerms(
        asymmetry * residual
        + splat(0.5) * (norm - mu - mu * bounded_log(radius * splat(0.5 / loss.smoothing))),
        asymmetry + scale * norm * residual, scale * mu)


cdef inline LossTerms evaluate_loss(Loss loss, vec raw, vec y, vec weight) noexcept nogil:
    """Return the weighted loss, and its negative first and its second derivative by the raw prediction.

    For MULTINOMIAL_LOG_LOSS, `curvature` is the unweighted probability instead. It is zero for
    SIGMOID_SQUARED_ERROR and SOFTMAX_QUADRATIC.
    """
    cdef LossTerms out
    cdef vec mean, exponential, inverse, min_probability, threshold, magnitude, clipped, outer_curvature
    if loss.kind == SQUARED_ERROR:
        out.negative_gradient = (y - raw) * weight
        return LossTerms(out.negative_gradient * (splat(0.5) * (y - raw)), out.negative_gradient, weight)
    if loss.kind == BINARY_LOG_LOSS:
        exponential = exp_of_negative_magnitude(raw)
        inverse = splat(1) / (splat(1) + exponential)
        min_probability = exponential * inverse
        out = LossTerms(vector_max(splat(0), raw) - y * raw + log1p_unit(exponential),
                        select_if_greater(raw, splat(0), (y - splat(1)) + min_probability,
                                          y - min_probability),
                        min_probability * inverse)
    elif loss.kind == MULTINOMIAL_LOG_LOSS:  # `couple_outputs` has turned raw into log probabilities
        mean = exp_minus(raw, 0)
        return LossTerms(-weight * y * raw, weight * (y - mean), mean)
    elif loss.kind == SIGMOID_SQUARED_ERROR:
        mean = sigmoid(raw)
        out = LossTerms(splat(0.5) * (y - mean) * (y - mean), (y - mean) * mean * (splat(1) - mean), splat(0))
    elif loss.kind == SOFTMAX_QUADRATIC:  # after `center_outputs`
        out = LossTerms(splat(0.5) * y * raw * raw, -y * raw, splat(0))
    elif loss.kind == TWEEDIE:
        out = evaluate_tweedie(loss.parameter, raw, y)
    elif loss.kind == HUBER:
        threshold, magnitude = splat(loss.parameter), vector_max(raw - y, y - raw)
        clipped = vector_min(threshold, vector_max(-threshold, y - raw))
        outer_curvature = splat(loss.smoothing * loss.parameter) / vector_max(threshold, magnitude)
        out = LossTerms(clipped * (y - raw - splat(0.5) * clipped), clipped,
                        select_if_greater(magnitude, threshold, outer_curvature, splat(1)))
    else:
        out = evaluate_pinball(loss, y - raw)
    return LossTerms(weight * out.value, weight * out.negative_gradient, weight * out.curvature)


cdef inline vec apply_inverse_link(Loss loss, vec raw) noexcept nogil:
    """Return the predicted mean, for raw predictions that `couple_outputs` has prepared."""
    if loss.kind in (SQUARED_ERROR, HUBER, PINBALL):
        return raw
    return bounded_exp(raw) if loss.kind in (MULTINOMIAL_LOG_LOSS, TWEEDIE) else sigmoid(raw)


cdef inline void center_outputs(
    real* raw, const real* probabilities, isize output_count, isize stride, isize row_count
) noexcept nogil:
    """Subtract each row's expected raw prediction from all its outputs."""
    cdef isize i, k
    cdef vec mean
    for i in range(ceil_div(row_count, WIDTH)):
        mean = splat(0)
        for k in range(output_count):
            mean += load(probabilities + k * stride + i * WIDTH) * load(raw + k * stride + i * WIDTH)
        for k in range(output_count):
            store(raw + k * stride + i * WIDTH, load(raw + k * stride + i * WIDTH) - mean)


cdef inline void couple_outputs(
    Loss loss, real* raw, isize output_count, isize stride, isize row_count
) noexcept nogil:
    """Prepare runs of raw predictions, `stride` apart, so that each output's loss is separate."""
    cdef isize _, k
    cdef vec maximum, total
    for _ in range(ceil_div(row_count, WIDTH) if loss.kind == MULTINOMIAL_LOG_LOSS else 0):
        maximum, total = load(raw), splat(0)
        for k in range(1, output_count):
            maximum = vector_max(maximum, load(raw + k * stride))
        for k in range(output_count):
            total += exp_minus(load(raw + k * stride) - maximum, 0)
        total = bounded_log(total)
        for k in range(output_count):
            store(raw + k * stride, (load(raw + k * stride) - maximum) - total)
        raw += WIDTH


cdef inline void apply_loss(
    Loss loss, real* raw, const real* y, const real* weights, isize row_count, LossSums* sums,
    real* row_losses, real* curvatures,
) noexcept nogil:
    """Replace one output's raw predictions by the weighted negative gradients, and add to `sums`.

    `row_losses`, unless it is NULL, has each row's weighted loss added to it. `curvatures`, unless it
    is NULL, receives the second derivatives.
    """
    if loss.kind == SQUARED_ERROR:  # specialized, to keep the branch on `kind` out of the loop
        apply_loss_loop(Loss(SQUARED_ERROR, 0, 0), raw, y, weights, row_count, sums, row_losses, curvatures)
    elif loss.kind == BINARY_LOG_LOSS:
        apply_loss_loop(Loss(BINARY_LOG_LOSS, 0, 0), raw, y, weights, row_count, sums, row_losses, curvatures)
    else:
        apply_loss_loop(loss, raw, y, weights, row_count, sums, row_losses, curvatures)


cdef inline void apply_loss_loop(
    Loss loss, real* raw, const real* y, const real* weights, isize row_count, LossSums* sums,
    real* row_losses, real* curvatures,
) noexcept nogil:
    cdef vec value = splat(0), negative_gradient = splat(0)
    cdef LossTerms terms
    cdef isize i = 0
    while i < row_count:
        terms = evaluate_loss(loss, load(raw + i), load(y + i), load_bounded(weights, i, row_count))
        store(raw + i, terms.negative_gradient)
        if row_losses != NULL:
            store(row_losses + i, load(row_losses + i) + terms.value)
        if curvatures != NULL:
            store_first(curvatures + i, terms.curvature, min(<isize>WIDTH, row_count - i))
        value += terms.value
        negative_gradient += terms.negative_gradient
        i += WIDTH
    sums.value += horizontal_sum(value)
    sums.negative_gradient += horizontal_sum(negative_gradient)
