# The squared error and its gradient in one call, for unvalidated arrays that need no conversion.

cimport numpy as cnp
from libc.math cimport isfinite

from loss cimport SQUARED_ERROR
from matrix cimport allocate_reals, get_element, wrap_array
from runtime cimport create_array, get_address
from simd cimport BUILD_FLOAT32


cdef bint is_plain_array(object value, int dimension_count) noexcept:
    """Return whether a kernel can read `value` in place, with no conversion."""
    if not cnp.PyArray_CheckExact(value):
        return False
    cdef cnp.ndarray array = <cnp.ndarray>value
    return (cnp.PyArray_NDIM(array) == dimension_count and cnp.PyArray_SIZE(array) > 0
            and cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT64, cnp.NPY_FLOAT32)
            and cnp.PyArray_ISBEHAVED_RO(array) and cnp.PyArray_ISONESEGMENT(array))


def evaluate_plain_arrays(X, y, coef, intercept, sample_weight, bint needs_gradient, int thread_count):
    """See Shortcuts.evaluate_plain_arrays."""
    cdef int dimension_count = 1 if is_plain_array(y, 1) else 2
    cdef bint is_scalar = isinstance(intercept, float)
    if not (is_plain_array(X, 2) and is_plain_array(y, dimension_count)
            and is_plain_array(coef, dimension_count) and (is_scalar or is_plain_array(intercept, 1))
            and (sample_weight is None or is_plain_array(sample_weight, 1))):
        return None
    cdef LinearPass task = LinearPass()
    cdef Matrix values = wrap_array(coef), intercepts = wrap_array(None if is_scalar else intercept)
    task.X, task.y, task.sample_weight = wrap_array(X), wrap_array(y), wrap_array(sample_weight)
    cdef isize i, k, n = task.X.row_count, d = task.X.column_count, output_count = task.y.column_count
    if (task.y.row_count != n or (sample_weight is not None and task.sample_weight.row_count != n)
            or values.row_count != (d if dimension_count == 1 else output_count)
            or (dimension_count == 2 and values.column_count != d)
            or not (is_scalar or intercepts.row_count == output_count)):
        return None
    cdef double error = 0, total_weight = n if sample_weight is None else 0
    cdef double min_weight = 0, nonfinite_flag = 0
    for i in range(0 if sample_weight is None else n):
        total_weight += get_element(&task.sample_weight, i, 0, 1)
        min_weight = min(min_weight, get_element(&task.sample_weight, i, 0, 1))
    if not (min_weight == 0 and total_weight > 0 and isfinite(total_weight)):
        return None
    cdef real* coefficients = allocate_reals(task, output_count * (d + 1))
    for k in range(output_count):
        for i in range(d):
            coefficients[k * (d + 1) + i] = (get_element(&values, i, 0, 0) if dimension_count == 1
                                             else get_element(&values, k, i, 0))
        coefficients[k * (d + 1) + d] = get_element(&intercepts, k, 0, intercept if is_scalar else 0)
    task.coefficients, task.coefficient_stride, task.output_count = coefficients, d + 1, output_count
    task.loss = Loss(SQUARED_ERROR, 0, 0)
    task.prepare(needs_gradient, thread_count)
    task.run()
    gradient = create_array(output_count, d + 1, BUILD_FLOAT32) if needs_gradient else None
    cdef real* out = <real*>get_address(gradient)
    for k in range(output_count):
        error += task.sums[k * task.sum_stride + task.gradient_size + 1]
        for i in range(d + 1 if needs_gradient else 0):
            out[k * (d + 1) + i] = -task.sums[k * task.sum_stride + (i if i < d else task.gradient_size)]
            nonfinite_flag += 0 * out[k * (d + 1) + i]
    return (error, total_weight, gradient) if isfinite(error + nonfinite_flag) else None
