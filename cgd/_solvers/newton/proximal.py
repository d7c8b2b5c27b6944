"""Newton steps under an L1 penalty or a sign constraint."""

import functools
import operator

import numpy as np

from cgd._penalties import Penalty
from cgd._reductions.curvature import Gram, compute_hessian_blocks
from cgd._reductions.executor import Executor, FunctionReduction
from cgd._solvers.coordinate_descent import CoordinateSolver
from cgd._solvers.newton.objective import Point, SmoothObjective
from cgd._types import EPS, Array


class QuadraticModel:
    """The loss's Hessian, on columns that are centered so that the intercept is decoupled."""

    def __init__(self, objective: SmoothObjective, rows: Executor, gram: Gram | None) -> None:
        """`gram` is that of `rows`, if a pass has computed it."""
        d = objective.column_count
        center = np.append(objective.center, np.zeros(d - len(objective.center)))
        if gram:
            hessian = gram.numeric[None, :, None].copy()
        else:
            compute = functools.partial(compute_hessian_blocks, center)
            hessian = rows.reduce(FunctionReduction[Array](compute, operator.add))
        hessian *= 1 / objective.total_weight
        sums = np.einsum("kjk->j", hessian[..., -1])
        matrix = hessian.reshape(-1, hessian[0, 0].size)
        if not np.isfinite(squares := matrix.diagonal().copy()).all():
            objective.executor.dataset.raise_nonfinite_error()
        means = sums[:-1] / (sums[-1] or 1) * objective.fit_intercept
        hessian[..., :-1] -= hessian[..., -1:] * means
        hessian[:, :-1] -= hessian[:, -1:] * means[:, None, None]
        is_constant = matrix.diagonal() <= 16 * EPS * squares
        is_constant[d :: d + 1] |= not objective.fit_intercept
        matrix[is_constant], matrix[:, is_constant] = 0, 0
        self.means = center + means - (0 if objective.shift is None else objective.shift)
        self.solver = CoordinateSolver(objective.executor.backend, matrix)

    def compute_step(self, point: Point, penalty: Penalty, tolerance: float) -> Array:
        """Return the step to the minimum of this model at `point` plus `penalty`."""
        gradient, start = point.negative_gradient.copy(), point.coefficients.copy()
        gradient[:, :-1] += penalty.column_strengths * start[:, :-1] - gradient[:, -1:] * self.means
        start[:, -1] = 0
        step = start.copy()
        self.solver.minimize(gradient, step, [penalty], tolerance)
        step -= start
        step[:, -1] -= np.einsum("kj,j", step[:, :-1], self.means)
        return step
