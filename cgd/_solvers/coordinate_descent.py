"""Minimizes a quadratic plus a penalty, from warm starts."""

import math

import numpy as np

from cgd._backends.protocol import Backend
from cgd._penalties import Penalty
from cgd._types import Array

MAX_COORDINATES = 16_384
# The largest reduction of the L1 penalty in one solve. Beyond it, the first sweep would make many
# more coordinates non-zero than the solution has.
CONTINUATION_FACTOR = 4
MAX_CONTINUATION_STEPS = 30


def check_coordinate_count(count: int) -> None:
    if count > MAX_COORDINATES:
        raise ValueError(
            f"This penalty needs a square matrix of {count:,} coefficients, and the limit is "
            f"{MAX_COORDINATES:,}. Raise l1 and call fit, or use l2 alone without standardize."
        )


class CoordinateSolver:
    """The coordinates are those of coefficients of shape (output_count, column_count + 1)."""

    has_converged = True

    def __init__(self, backend: Backend, hessian: Array) -> None:
        self.kernel = backend.create_coordinate_kernel(np.ascontiguousarray(hessian))

    def minimize(
        self, gradient: Array, coefficients: Array, penalties: list[Penalty], tolerance: float = 0.0
    ) -> Array:
        """Return the solution for each penalty; they share their scales, and descend.

        `coefficients`, and the quadratic's negative `gradient` there, are updated in place.
        """
        first = penalties[0]
        strengths = np.array([(p.l2, p.l1) for p in penalties])[..., None, None]
        costs = np.zeros((len(penalties), 3, *coefficients.shape))
        costs[:, 0, :, :-1] = strengths[:, 0] * first.squared_scales
        costs[:, 1, :, :-1] = strengths[:, 1] * first.squared_scales**0.5
        costs[:, 2, :, :-1] = np.inf if first.is_positive else costs[:, 1, :, :-1]
        max_l1 = first.l1 and first.compute_max_l1(gradient[:, :-1] * (coefficients[:, :-1] == 0))
        solutions, self.has_converged = np.empty((len(costs), coefficients.size)), True
        arrays = gradient.reshape(-1), coefficients.reshape(-1)
        for i, (penalty, cost) in enumerate(zip(penalties, costs, strict=True)):
            if max_l1 > CONTINUATION_FACTOR * penalty.l1 > 0:
                step_count = math.log(max_l1, CONTINUATION_FACTOR) - math.log(
                    penalty.l1, CONTINUATION_FACTOR
                )
                for step in range(int(min(step_count, MAX_CONTINUATION_STEPS)), 0, -1):
                    stage = np.vstack([cost[:1], cost[1:] * float(CONTINUATION_FACTOR**step)])
                    self.kernel.minimize(*arrays, stage, tolerance)
            self.has_converged &= self.kernel.minimize(*arrays, cost, tolerance)
            solutions[i], max_l1 = arrays[1], min(max_l1, penalty.l1)
        return solutions.reshape(len(costs), *coefficients.shape)
