# Coordinate descent on a quadratic plus an L1 penalty. See CoordinateKernel in cgd/_backends/protocol.py.
#
# Sweeps find the signs. Once they have cost as much as updating the Cholesky factor of the non-zero
# coordinates would, Newton steps solve for those exactly.

from cpython.exc cimport PyErr_CheckSignals
from libc.float cimport DBL_EPSILON
from libc.math cimport fabs, hypot, sqrt
from libc.string cimport memcpy, memmove

from microkernels cimport add_multiple, dot
from platform cimport isize
from runtime cimport create_vector, get_address
from simd cimport WIDTH, real, round_up_to_vector

cdef enum:
    APPEND_BATCH = 8
    MAX_SWEEPS = 200000
    MAX_REFINEMENTS = 12
    SIGNAL_CHECK_WORK = 200000000

cdef const double DAMPING = 1e-13  # of the diagonal, so that a step follows a null direction to a zero


cdef class CoordinateDescent:
    cdef object arrays
    cdef const real* H
    cdef real* g
    cdef real* w
    cdef const real* positive_cost
    cdef const real* negative_cost
    cdef real* ridge
    cdef real* sqrt_diagonal  # of the diagonal of H + ridge
    cdef real* U  # U^T U = H + ridge on `active_indices`
    cdef real* x
    cdef real* residual
    cdef real* initial_w
    cdef real* is_active
    cdef isize* active_indices
    cdef isize size, stride, active_count
    cdef double work  # an estimate of the multiply-adds so far

    def __init__(self, hessian):
        self.size, self.stride = len(hessian), round_up_to_vector(len(hessian)) + WIDTH
        cdef isize n = self.stride
        self.arrays = hessian, create_vector((6 + APPEND_BATCH) * n), create_vector(self.size * n + WIDTH)
        self.H, self.U = <real*>get_address(hessian), <real*>get_address(self.arrays[2])
        self.ridge = <real*>get_address(self.arrays[1])
        self.sqrt_diagonal, self.residual = self.ridge + n, self.ridge + 2 * n
        self.initial_w, self.is_active, self.x = self.ridge + 3 * n, self.ridge + 4 * n, self.ridge + 6 * n
        self.active_indices = <isize*>(self.ridge + 5 * n)

    def minimize(self, gradient, coefficients, costs, double tolerance):
        cdef const real* ridge = <real*>get_address(costs)
        cdef isize j, n = self.size
        cdef bint has_converged
        self.g, self.w = <real*>get_address(gradient), <real*>get_address(coefficients)
        self.positive_cost, self.negative_cost = ridge + n, ridge + 2 * n
        for j in range(n):
            while ridge[j] != self.ridge[j] and self.active_count:
                self.remove_active_column(self.active_count - 1)
            self.ridge[j], self.sqrt_diagonal[j] = ridge[j], sqrt(self.H[j * n + j] + ridge[j])
        with nogil:
            has_converged = self.run_iterations(tolerance)
        return has_converged

    cdef int run_iterations(self, double tolerance) except -1 nogil:
        cdef double rounding_error = 8 * DBL_EPSILON  # relative
        cdef double sweep_work = 0  # since the last update of the factor
        cdef double work_at_last_check = self.work, previous_work
        cdef isize _, change_count, refinement_count = 0
        for _ in range(MAX_SWEEPS):
            previous_work = self.work
            if not self.run_sweep(rounding_error, tolerance):
                return True
            sweep_work += self.work - previous_work
            if sweep_work >= self.estimate_update_work():
                sweep_work = 0
                change_count = self.update_factor()
                change_count += self.take_newton_steps()
                if change_count == 0:  # only rounding error is left
                    rounding_error, refinement_count = 2 * rounding_error, refinement_count + 1
                    if refinement_count > MAX_REFINEMENTS:
                        return True
            if self.work > work_at_last_check + SIGNAL_CHECK_WORK:
                work_at_last_check = self.work
                with gil:
                    PyErr_CheckSignals()
        return False

    cdef inline real compute_negative_derivative(self, isize j, bint is_positive) noexcept nogil:
        """Return the negative derivative of the objective, on one side of 0."""
        cdef real smooth_part = self.g[j] - self.ridge[j] * self.w[j]
        return smooth_part - self.positive_cost[j] if is_positive else smooth_part + self.negative_cost[j]

    cdef inline void update_gradient(self, isize j, real change) noexcept nogil:
        add_multiple(self.g, self.H + j * self.size, -change, self.size)
        self.work += self.size

    cdef bint run_sweep(self, double rounding_error, double tolerance) noexcept nogil:
        """Minimize along each coordinate that violates its optimality condition. Return whether any did."""
        cdef isize j
        cdef real magnitude = 0, penalty = 0, positive, negative, value, violation
        cdef bint has_changed = False
        for j in range(self.size):
            magnitude += self.sqrt_diagonal[j] * fabs(self.w[j])
            penalty += self.positive_cost[j] * fabs(self.w[j])
        # Violations of this fraction of their costs bound the suboptimality by `tolerance`.
        cdef real cost_fraction = max(rounding_error,
                                      min(tolerance / (2 * penalty), 1e-3) if penalty else 0.0)
        self.work += 16 * self.size
        for j in range(self.size):
            value = self.w[j]
            positive = self.compute_negative_derivative(j, True)
            negative = self.compute_negative_derivative(j, False)
            violation = (fabs(positive) if value > 0 else fabs(negative) if value < 0
                         else max(positive, -negative))
            if violation <= (
                rounding_error * magnitude * self.sqrt_diagonal[j] + cost_fraction * self.positive_cost[j]
            ):
                continue
            if self.sqrt_diagonal[j] > 0:
                positive = value + positive / self.sqrt_diagonal[j] ** 2
                negative = value + negative / self.sqrt_diagonal[j] ** 2
                self.w[j] = positive if positive > 0 else negative if negative < 0 else 0
            else:
                self.w[j] = 0
            if self.w[j] != value:
                has_changed = True
                self.update_gradient(j, self.w[j] - value)
        return has_changed

    cdef double estimate_update_work(self) noexcept nogil:
        cdef isize j, count = 0, change_count = 0
        for j in range(self.size):
            count += self.w[j] != 0
            change_count += (self.w[j] != 0) != (self.is_active[j] != 0)
        return (0.25 * change_count * (count + self.active_count) / 2 + count) * count

    cdef isize update_factor(self) noexcept nogil:
        """Make the active set the non-zero coordinates, and return the number of changes."""
        cdef isize j, pending_count = 0, change_count = 0
        for j in range(self.active_count - 1, -1, -1):
            if self.w[self.active_indices[j]] == 0:
                self.remove_active_column(j)
                change_count += 1
        for j in range(self.size):
            if self.w[j] != 0 and self.sqrt_diagonal[j] > 0 and not self.is_active[j]:
                self.active_indices[self.active_count + pending_count], self.is_active[j] = j, 1
                pending_count, change_count = pending_count + 1, change_count + 1
            if pending_count == APPEND_BATCH or (pending_count and j == self.size - 1):
                self.append_active_columns(pending_count)
                pending_count = 0
        return change_count

    cdef void append_active_columns(self, isize count) noexcept nogil:
        """Add columns to U by forward substitution, for all of them in one pass over it."""
        cdef isize i, j, k, start = self.active_count, stride = self.stride, stop = start + count
        cdef real* row
        cdef real* x
        cdef real diagonal
        for k in range(count):
            j, x = self.active_indices[start + k], self.x + k * stride
            for i in range(start + k):
                x[i] = self.H[j * self.size + self.active_indices[i]]
            x[start + k] = (1 + DAMPING) * self.sqrt_diagonal[j] ** 2
        for i in range(stop):
            row = self.U + i * stride
            if i >= start:
                diagonal = self.x[(i - start) * stride + i]
                row[i] = sqrt(max(diagonal, DAMPING * self.sqrt_diagonal[self.active_indices[i]] ** 2))
            for k in range(max(0, i + 1 - start), count):
                x = self.x + k * stride
                row[start + k] = x[i] / row[i]
                add_multiple(x + i + 1, row + i + 1, -row[start + k], start + k - i)
        self.active_count = stop
        self.work += count * stop * stop / 2

    cdef void remove_active_column(self, isize index) noexcept nogil:
        """Delete a column of U, and restore the triangle by Givens rotations."""
        cdef isize i, j, count = self.active_count - 1
        cdef real* upper
        cdef real* lower
        cdef real radius, cosine, sine, value
        self.is_active[self.active_indices[index]], self.active_count = 0, count
        if index == count:
            return
        memmove(self.active_indices + index, self.active_indices + index + 1, (count - index) * sizeof(isize))
        for i in range(count + 1):
            j = max(index, i - 1)
            upper = self.U + i * self.stride + j
            memmove(upper, upper + 1, (count - j) * sizeof(real))
            if i > index:
                upper, lower = upper - self.stride, upper
                radius = hypot(upper[0], lower[0])
                cosine, sine = upper[0] / radius, lower[0] / radius
                for j in range(count - i + 1):
                    value = upper[j]
                    upper[j], lower[j] = cosine * value + sine * lower[j], cosine * lower[j] - sine * value
        self.work += count * (count - index)

    cdef void solve_active_system(self) noexcept nogil:
        """Set x to (U^T U)^-1 residual."""
        cdef isize i, count = self.active_count
        cdef real* x = self.x
        cdef real* row
        memcpy(x, self.residual, count * sizeof(real))
        for i in range(count, count + WIDTH):
            x[i] = 0
        solve_transposed_upper(self.U, count, self.stride, x)
        for i in range(count - 1, -1, -1):
            row = self.U + i * self.stride + i
            x[i] = (x[i] - dot(row + 1, x + i + 1, round_up_to_vector(count - i - 1))) / row[0]
        self.work += count * count

    cdef isize take_newton_steps(self) noexcept nogil:
        """Step until an active coordinate reaches 0, remove it, and repeat. Return the number removed."""
        cdef isize i, j, blocking_index, initial_count = self.active_count
        cdef real step_length
        memcpy(self.initial_w, self.w, self.size * sizeof(real))
        for i in range(self.active_count):
            j = self.active_indices[i]
            self.residual[i] = self.compute_negative_derivative(j, self.w[j] > 0)
        while True:
            self.solve_active_system()
            step_length, blocking_index = 1, -1
            for i in range(self.active_count):
                j = self.active_indices[i]
                if self.w[j] * self.x[i] < 0 and fabs(self.w[j]) < step_length * fabs(self.x[i]):
                    if self.negative_cost[j] > 0:
                        step_length, blocking_index = -self.w[j] / self.x[i], i
            for i in range(self.active_count):
                j = self.active_indices[i]
                self.w[j] += step_length * self.x[i]
                self.residual[i] *= 1 - step_length
                if i == blocking_index or (self.w[j] * self.initial_w[j] < 0 and self.negative_cost[j] > 0):
                    self.w[j] = 0
            if blocking_index < 0:
                break
            for i in range(self.active_count - 1, -1, -1):
                if self.w[self.active_indices[i]] == 0:
                    memmove(self.residual + i, self.residual + i + 1, (self.active_count - i) * sizeof(real))
                    self.remove_active_column(i)
        for j in range(self.size):
            if self.w[j] != self.initial_w[j]:
                self.update_gradient(j, self.w[j] - self.initial_w[j])
        return initial_count - self.active_count
