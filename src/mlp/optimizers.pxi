# Turning a batch's gradient into an update of the parameters.

from libc.math cimport pow, sqrt

from platform cimport isize
from simd cimport WIDTH, load, real, splat, square_root, store, vec

cdef struct Update:
    # For SGD, the negative gradient and the penalty include the learning rate.
    real penalty_scale  # the penalty's gradient, as a multiple of the weight
    real momentum
    real adam_rate, adam_epsilon  # with this step's bias corrections

cdef const double ADAM_DECAY = 0.999
cdef const double ADAM_EPSILON = 1e-8


cdef inline void apply_bias_correction(Update* update, double learning_rate,
                                       double step_count) noexcept nogil:
    cdef double correction = sqrt(1 - pow(ADAM_DECAY, step_count))
    update.adam_rate = learning_rate * correction / (1 - pow(update.momentum, step_count))
    update.adam_epsilon = ADAM_EPSILON * correction


cdef void apply_update(
    Update update, real* weights, const real* negative_gradient, real* velocity, real* second_moment,
    isize count
) noexcept nogil:
    """Adam if there is a `second_moment`; otherwise SGD, with momentum if there is a `velocity`."""
    cdef isize j = 0
    cdef vec w, step, square, momentum = splat(update.momentum)
    while j < count:
        w = load(weights + j)
        step = load(negative_gradient + j) - splat(update.penalty_scale) * w
        if second_moment != NULL:
            square = splat(ADAM_DECAY) * load(second_moment + j) + splat(1 - ADAM_DECAY) * step * step
            step = momentum * load(velocity + j) + (splat(1) - momentum) * step
            store(second_moment + j, square)
            store(velocity + j, step)
            step = splat(update.adam_rate) * step / (square_root(square) + splat(update.adam_epsilon))
        elif velocity != NULL:
            step += momentum * load(velocity + j)
            store(velocity + j, step)
        store(weights + j, w + step)
        j += WIDTH
