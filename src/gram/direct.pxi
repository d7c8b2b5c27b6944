# Least squares on a small, well-conditioned QRSummary, without a Python call for each step.
#
# solve_summary returns None for a problem that it cannot solve accurately, which the general solver in
# cgd/_solvers/direct then takes. Triangles are upper and row-major here, and column-major in a summary.

cimport numpy as cnp
from libc.float cimport DBL_EPSILON
from libc.math cimport copysign, fabs, isfinite, sin, sqrt

from double_double cimport DoubleDouble, add_dd, multiply_dd, pack_dd, two_sum
from matrix cimport Matrix, get_element, wrap_array
from microkernels cimport add_multiple
from platform cimport isize
from runtime cimport create_array, create_vector, create_zeros, get_address
from simd cimport get_lane, real, splat

cdef enum:
    MAX_NEWTON_STEPS = 3
    PROBE_COUNT = 3

cdef const double MAX_CONDITION = 1e8  # the trace of the inverse correlation matrix

cdef struct TriangularSystem:
    # U^T U is the Hessian of the columns, each divided by its norm.
    const real* U
    const real* norms
    const real* means
    const real* center
    isize p, stride
    double total_weight, penalty  # l2 times the total weight
    bint is_centered


cdef void solve_upper(const TriangularSystem* s, real* x) noexcept nogil:
    cdef isize i, j
    cdef double total
    for j in range(s.p - 1, -1, -1):
        total = x[j]
        for i in range(j + 1, s.p):
            total -= s.U[j * s.stride + i] * x[i]
        x[j] = total / s.U[j * s.stride + j]


cdef void solve_normal_equations(const TriangularSystem* s, real* x) noexcept nogil:
    solve_transposed_upper(s.U, s.p, s.stride, x)
    solve_upper(s, x)


cdef inline DoubleDouble splat_dd(double high, double low) noexcept nogil:
    return pack_dd(splat(high), splat(low))


cdef void add_step(
    const TriangularSystem* s, const real* x, double value_at_means, real* high, real* low
) noexcept nogil:
    """Add a step in the scaled columns to the coefficients high + low of [terms, 1]."""
    cdef isize j
    cdef double step
    cdef DoubleDouble total
    for j in range(s.p + 1):
        step = x[j] / s.norms[j] if j < s.p else value_at_means
        value_at_means -= step * s.means[j]
        total = two_sum(splat(high[j]), splat(low[j] + step))
        high[j], low[j] = get_lane(total.high, 0), get_lane(total.low, 0)


cdef void unscale_coefficients(
    const TriangularSystem* s, isize k, const real* high, const real* low, real* out
) noexcept nogil:
    cdef DoubleDouble intercept = add_dd(splat_dd(high[s.p], low[s.p]), splat_dd(s.center[s.p + k], 0))
    cdef isize j
    for j in range(s.p):
        out[j] = high[j] + low[j]
        intercept = add_dd(intercept, multiply_dd(splat_dd(high[j], low[j]), splat_dd(-s.center[j], 0)))
    out[s.p] = get_lane(intercept.high + intercept.low, 0)


cdef void estimate_sensitivity(const TriangularSystem* s, real* x, real* out) noexcept nogil:
    """Add to `out` the mean change in each unscaled coefficient for sign patterns in the gradient."""
    cdef isize j, probe
    cdef double intercept
    for probe in range(1, PROBE_COUNT + 1):
        for j in range(s.p):
            x[j] = copysign(1, sin(<double>(j + 1) * (j + 1) * probe))
        solve_normal_equations(s, x)
        intercept = (1 if probe % 2 else -1) / sqrt(s.total_weight)
        for j in range(s.p):
            out[j] += fabs(x[j]) / (s.norms[j] * PROBE_COUNT)
            intercept -= x[j] / s.norms[j] * (s.means[j] + s.center[j])
        out[s.p] += fabs(intercept) / PROBE_COUNT


def solve_summary(summary, double l2, double input_epsilon, refinement, dataset, int thread_count):
    """Return a linear model's coefficients and residual sums of squares. See Shortcuts.solve_summary."""
    cdef cnp.ndarray factor_array = summary.factor
    cdef isize i, j, k, p = cnp.PyArray_DIM(factor_array, 0) - 1, width = cnp.PyArray_DIM(factor_array, 1)
    cdef isize output_count = width - p
    cdef Matrix factor = wrap_array(factor_array)
    cdef cnp.ndarray workspace = create_vector(p * (2 * width + p) + 2 * width + 2 * p + 2)
    cdef real* norms = <real*>cnp.PyArray_DATA(workspace)
    cdef real* x = norms + width
    cdef real* gradient = x + width
    cdef real* sensitivity = gradient + p
    cdef real* U = sensitivity + p + 2
    cdef real* normal_matrix = U + p * width
    basis = summary.basis
    cdef TriangularSystem s = TriangularSystem(
        U, norms, <real*>get_address(summary.means), <real*>get_address(basis.center), p, width,
        summary.total_weight, 0, summary.is_centered)
    cdef double relative_error = 0, value, scale
    s.penalty = l2 * s.total_weight
    for j in range(width):
        for i in range(min(j, p) + 1):
            norms[j] += get_element(&factor, i, j, 0) ** 2
        norms[j] = sqrt(norms[j])
        scale = 1 / norms[j] if j < p else 1
        for i in range(min(j + 1, p)):
            U[i * width + j] = get_element(&factor, i, j, 0) * scale
        if j < p:  # the column's rounding error, relative to its norm
            value = sqrt(s.total_weight) * (fabs(s.means[j]) + fabs(s.center[j])) * scale
            relative_error = max(relative_error, input_epsilon * (1 + value))
    for i in range(p if l2 else 0):
        normal_matrix[i * width + i] += s.penalty / (norms[i] * norms[i])
        for j in range(i, p):
            add_multiple(normal_matrix + j * width + j, U + i * width + j, U[i * width + j], width - j)
    if l2:
        s.U = normal_matrix
        if not factorize_cholesky(normal_matrix, p, width):
            return None
    cdef double condition = compute_inverse_trace(s.U, p, width, normal_matrix + p * width)
    relative_error += <double>summary.relative_error
    if not (condition < (1e5 if l2 else MAX_CONDITION)
            and 8 * relative_error * sqrt(p * max(condition, 1)) < 1):
        return None

    cdef cnp.ndarray high_array = create_zeros(output_count, p + 1, False)
    cdef cnp.ndarray low_array = create_zeros(output_count, p + 1, False)
    cdef cnp.ndarray unscaled_array = create_array(output_count, p + 1, False)
    cdef cnp.ndarray residual_squares_array = create_vector(output_count)
    cdef real* high = <real*>cnp.PyArray_DATA(high_array)
    cdef real* low = <real*>cnp.PyArray_DATA(low_array)
    cdef real* unscaled = <real*>cnp.PyArray_DATA(unscaled_array)
    cdef real* residual_squares = <real*>cnp.PyArray_DATA(residual_squares_array)
    cdef double max_error = 0, min_relative_residual = 0
    if refinement is not None:
        max_error, min_relative_residual = refinement
    cdef bint needs_step = refinement is not None and max_error == 0
    if max_error:
        estimate_sensitivity(&s, x, sensitivity)
    for k in range(output_count):
        for j in range(p):
            x[j] = s.U[j * width + p + k]
        solve_upper(&s, x)
        add_step(&s, x, s.means[p + k], high + k * (p + 1), low + k * (p + 1))
        unscale_coefficients(&s, k, high + k * (p + 1), low + k * (p + 1), unscaled + k * (p + 1))
        residual_squares[k], value = get_element(&factor, p, p + k, 0) ** 2, 0
        needs_step |= residual_squares[k] < min_relative_residual * norms[p + k] ** 2
        for j in range(p):
            value += x[j] * x[j]
        value = DBL_EPSILON * (sqrt(value) + norms[p + k])
        for j in range(p + 1 if max_error else 0):
            needs_step |= value * sensitivity[j] > max_error * fabs(unscaled[k * (p + 1) + j])
    if needs_step and dataset is None:
        return None

    cdef double tolerance = max(DBL_EPSILON / 4, max_error / 100)
    cdef double contraction = 16 * DBL_EPSILON * condition - tolerance
    cdef const real* sums
    cdef real* out
    cdef real* refined = sensitivity  # reuses its memory
    for _ in range(MAX_NEWTON_STEPS if needs_step else 0):
        residual_squares_array, sums_array = compute_compensated_gradient(
            dataset, basis, high_array, low_array, thread_count)
        needs_step, residual_squares = False, <real*>cnp.PyArray_DATA(residual_squares_array)
        for k in range(output_count):
            sums, out = <real*>get_address(sums_array) + k * (p + 1), unscaled + k * (p + 1)
            for j in range(p):
                x[j] = gradient[j] = (sums[j] - sums[p] * s.means[j] - s.penalty * out[j]) / norms[j]
            solve_normal_equations(&s, x)
            value = sums[p] * s.is_centered / s.total_weight
            residual_squares[k] -= value * sums[p]
            for j in range(p):
                residual_squares[k] -= x[j] * gradient[j]
            residual_squares[k] = max(residual_squares[k], 0)
            add_step(&s, x, value, high + k * (p + 1), low + k * (p + 1))
            unscale_coefficients(&s, k, high + k * (p + 1), low + k * (p + 1), refined)
            for j in range(p + 1):
                needs_step |= contraction * fabs(refined[j] - out[j]) > tolerance * fabs(refined[j])
                out[j] = refined[j]
        if not needs_step:
            break
    for j in range(output_count * (p + 1)):
        if not isfinite(unscaled[j]):
            return None
    return unscaled_array, residual_squares_array
