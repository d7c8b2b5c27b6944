# Activation functions and their derivatives.

from platform cimport ceil_div, isize
from simd cimport WIDTH, load, real, select_if_greater, splat, store, vec, vector_max
from vector_math cimport sigmoid, tanh

cdef enum Activation:
    IDENTITY, RELU, SIGMOID, TANH

ACTIVATIONS = {"identity": IDENTITY, "relu": RELU, "sigmoid": SIGMOID, "tanh": TANH}


cdef inline vec evaluate_activation(Activation kind, vec z) noexcept nogil:
    if kind == RELU:
        return vector_max(splat(0), z)
    return sigmoid(z) if kind == SIGMOID else tanh(z)


cdef inline vec multiply_by_derivative(Activation kind, vec a, vec delta) noexcept nogil:
    """Return `delta` times the derivative of the activation whose value is `a`."""
    if kind == RELU:
        return select_if_greater(a, splat(0), delta, splat(0))
    return delta * a * (splat(1) - a) if kind == SIGMOID else delta * (splat(1) - a * a)


cdef inline void apply_activation_loop(
    Activation kind, real* z, isize row_count, isize column_count, isize stride
) noexcept nogil:
    cdef isize i, j
    for i in range(row_count):
        for j in range(ceil_div(column_count, WIDTH)):
            store(z + i * stride + j * WIDTH, evaluate_activation(kind, load(z + i * stride + j * WIDTH)))


cdef void apply_activation(Activation kind, real* z, isize row_count, isize column_count,
                           isize stride) noexcept nogil:
    if kind == RELU:  # specialized, to keep the branch on `kind` out of the loop
        apply_activation_loop(RELU, z, row_count, column_count, stride)
    elif kind != IDENTITY:
        apply_activation_loop(kind, z, row_count, column_count, stride)


cdef void apply_derivative(
    Activation kind, const real* a, real* delta, isize row_count, isize column_count, isize stride
) noexcept nogil:
    if kind == RELU:
        apply_derivative_loop(RELU, a, delta, row_count, column_count, stride)
    elif kind != IDENTITY:
        apply_derivative_loop(kind, a, delta, row_count, column_count, stride)


cdef inline void apply_derivative_loop(
    Activation kind, const real* a, real* delta, isize row_count, isize column_count, isize stride
) noexcept nogil:
    cdef isize i, j, offset
    for i in range(row_count):
        for j in range(ceil_div(column_count, WIDTH)):
            offset = i * stride + j * WIDTH
            store(delta + offset, multiply_by_derivative(kind, load(a + offset), load(delta + offset)))
