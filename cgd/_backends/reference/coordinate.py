"""Coordinate descent, with Newton steps on the non-zero coordinates after each sweep."""

from typing import NamedTuple

import numpy as np

from cgd._types import EPS, Array

MAX_ROUNDS = 20_000
MAX_REFINEMENTS = 12
DAMPING = 1e-13  # of the diagonal, so that a step follows a null direction to a zero


class CoordinateDescent(NamedTuple):
    hessian: Array

    @np.errstate(all="ignore")
    def minimize(self, gradient: Array, w: Array, costs: Array, tolerance: float) -> bool:
        costs = costs.reshape(3, -1)
        (ridge, positive_cost, negative_cost), H, refinement_count = costs, self.hessian, 0
        diagonal = H.diagonal() + ridge
        for _ in range(MAX_ROUNDS):
            previous, roots = w.copy(), np.sqrt(diagonal)
            rounding_errors = (
                8 * EPS * 2**refinement_count * (roots * (roots @ np.abs(w)) + positive_cost)
            )
            for j, value in enumerate(previous):
                pivot = gradient[j] + H[j, j] * value
                shrunk = max(pivot - positive_cost[j], 0) + min(pivot + negative_cost[j], 0)
                if abs(shrunk - diagonal[j] * value) > rounding_errors[j] or not (
                    shrunk and diagonal[j]
                ):
                    w[j] = shrunk / diagonal[j] if diagonal[j] else 0
                    gradient -= H[j] * (w[j] - value)
            if np.array_equal(w, previous) or refinement_count > MAX_REFINEMENTS:
                return True
            while self._take_newton_step(gradient, w, costs):
                pass
            refinement_count += np.array_equal(w != 0, previous != 0)
        return False

    def _take_newton_step(self, gradient: Array, w: Array, costs: Array) -> bool:
        """Return whether the step ended early, where a coordinate reached 0."""
        active = np.flatnonzero(w)
        (ridge, positive_cost, negative_cost), values = costs[:, active], w[active]
        slopes = gradient[active] - ridge * values
        slopes += np.where(values > 0, -positive_cost, negative_cost)
        matrix = self.hessian[np.ix_(active, active)] + np.diag(ridge)
        scale = matrix.diagonal() ** -0.5
        matrix = matrix * scale * scale[:, None] + DAMPING * np.eye(len(active))
        step = scale * np.linalg.solve(matrix, scale * slopes)
        lengths = np.where((values * step < 0) & (negative_cost > 0), -values / step, np.inf)
        length = lengths.min(initial=1)
        w[active] = np.where(lengths <= length * (1 + 4 * EPS), 0, values + length * step)
        gradient -= (w[active] - values) @ self.hessian[active]
        return bool(length < 1)


def create_coordinate_kernel(hessian: Array) -> CoordinateDescent:
    return CoordinateDescent(hessian)
