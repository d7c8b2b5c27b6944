"""The normal equations of the levels alone.

The block of the column with the most levels is diagonal, so it is eliminated. The Schur complement
is factorized if it is small, and otherwise solved by conjugate gradients.
"""

import functools
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.linalg.lapack import dpstrf
lazy from scipy.sparse.csgraph import reverse_cuthill_mckee
lazy from scipy.sparse.linalg import splu
lazy from sklearn.exceptions import ConvergenceWarning

from cgd._backends.cross_table import CrossTable, convert_to_cross_table, convert_to_matrix
from cgd._backends.protocol import Backend
from cgd._data.encoding import LevelGroup
from cgd._exceptions import emit_warning
from cgd._linalg import factorize_cholesky, run_interruptibly, solve_cholesky
from cgd._reductions.levels import CrossTables
from cgd._types import Array

# A direct solution needs the levels outside the largest column, and their product with its levels.
MAX_DIRECT_LEVELS = 2500
MAX_DIRECT_ELEMENTS = 10_000_000
MAX_DENSE_ELEMENTS = 1 << 20
RANK_TOLERANCE, RIDGE_RANK_TOLERANCE = 1e-10, 1e-14  # on pivots, relative to a level's weight
# Of the squared residual, for right-hand sides of norm 1. Slow convergence shows weak connection.
TOLERANCE, STRICT_TOLERANCE = 1e-20, 1e-25
FAST_ITERATIONS = 50  # after which a sparse factorization is tried as the preconditioner
MAX_ITERATIONS = 50_000
MAX_SCHUR_ELEMENTS = 50_000_000
MAX_ENVELOPE_WORK = 2e10
MIN_HUB_DEGREE = 1000  # levels that are connected to more are ordered last


class LevelSystem:
    """K = ZᵀSZ + ridge I for the level columns Z. Vectors end with the intercept's entry."""

    def __init__(
        self,
        backend: Backend,
        groups: list[LevelGroup],
        weights: Array,
        tables: CrossTables,
        intercept_weight: float,
        ridge: float,
    ) -> None:
        """`weights` has each level's Σ s. `intercept_weight` is 0 without an intercept."""
        self.backend, self.tables, self.ridge, size = backend, dict(tables), ridge, len(weights)
        complete = [] if ridge else [group for group in groups if group.is_complete]
        self.largest = max(complete or groups, key=lambda group: group.size)
        self.others = [group for group in groups if group is not self.largest]
        if intercept_weight and not complete:
            self.others.append(LevelGroup(-1, size, 1, False))
            self.tables |= {(g.column_index, -1): weights[_get_slice(g), None] for g in groups}
        self.diagonal = np.append(weights + ridge, intercept_weight)
        self.inverse = 1 / self.diagonal[_get_slice(self.largest), None]
        self.indices = np.concatenate(
            [np.arange(g.start, g.start + g.size) for g in self.others] or [np.zeros(0, int)]
        )
        bounds = np.cumsum([0, *(group.size for group in self.others)])
        self.blocks = [
            (g, slice(a, b)) for g, a, b in zip(self.others, bounds, bounds[1:], strict=False)
        ]
        m = len(self.indices)
        self.is_direct = m <= MAX_DIRECT_LEVELS and m * self.largest.size <= MAX_DIRECT_ELEMENTS
        if self.is_direct:
            run_interruptibly((m, m), self._factorize)

    def _get_matrix(self, a: LevelGroup, b: LevelGroup) -> Any:
        if a is b:
            return sparse.diags_array(self.diagonal[_get_slice(a)])
        if (table := self.tables.get((a.column_index, b.column_index))) is not None:
            return convert_to_matrix(table)
        if (table := self.tables.get((b.column_index, a.column_index))) is not None:
            return convert_to_matrix(table).T
        return sparse.csr_array((a.size, b.size))

    def _multiply(self, a: LevelGroup, b: LevelGroup, x: Array) -> Array:
        """Return the block (a, b) of K times x."""
        if a is b:
            return self.diagonal[_get_slice(a), None] * x
        is_transposed = (a.column_index, b.column_index) not in self.tables
        table = self.tables.get(
            (b.column_index, a.column_index) if is_transposed else (a.column_index, b.column_index)
        )
        if isinstance(table, CrossTable):
            return self.backend.multiply_cross_table(table, x, is_transposed)
        if table is None:
            return np.zeros((a.size, x.shape[1]))
        # With contiguous rows of x, einsum is fast, and unlike BLAS it starts no threads.
        table, rows = table.T if is_transposed else table, np.ascontiguousarray(x.T)
        return np.einsum("ij,kj->ki", table, rows).T

    def _multiply_to_largest(self, x: Array) -> Array:
        products = (self._multiply(self.largest, group, x[rows]) for group, rows in self.blocks)
        return functools.reduce(np.add, products) if self.blocks else np.zeros((1, 1))

    def _multiply_from_largest(self, x: Array) -> Array:
        return np.concatenate(
            [x[:0], *(self._multiply(group, self.largest, x) for group in self.others)]
        )

    def _multiply_by_schur(self, x: Array) -> Array:
        result = -self._multiply_from_largest(self.inverse * self._multiply_to_largest(x))
        for a, rows in self.blocks:
            for b, columns in self.blocks:
                result[rows] += self._multiply(a, b, x[columns])
        return result

    def _assemble_cross_block(self, is_dense: bool) -> Any:
        parts = [self._get_matrix(self.largest, group) for group in self.others]
        if is_dense:
            return np.hstack([np.zeros((self.largest.size, 0)), *map(_densify, parts)])
        return sparse.hstack(list(map(sparse.csr_array, parts)), format="csr")

    def _factorize(self) -> None:
        m = len(self.indices)
        self.cross = cross = self._assemble_cross_block(m * self.largest.size <= MAX_DENSE_ELEMENTS)
        if sparse.issparse(cross) and 30 * cross.nnz > m * self.largest.size:
            self.cross = cross = cross.toarray()
        cross = cross * np.sqrt(self.inverse)
        schur = -_densify(cross.T @ cross)
        is_free = np.ones(m, bool)
        for a, rows in self.blocks:
            for b, columns in self.blocks:
                schur[rows, columns] += (
                    np.diag(self.diagonal[_get_slice(a)])
                    if a is b
                    else _densify(self._get_matrix(a, b))
                )
            if (
                a.is_complete and not self.ridge
            ):  # the heaviest level is the most accurate reference
                is_free[rows.start + self.diagonal[_get_slice(a)].argmax()] = False
        free = np.flatnonzero(is_free)
        scale = self.diagonal[self.indices[free]] ** -0.5
        matrix, rank = schur[np.ix_(free, free)] * scale * scale[:, None], len(free)
        tolerance = RIDGE_RANK_TOLERANCE if self.ridge else RANK_TOLERANCE
        factor, reciprocal_condition = factorize_cholesky(matrix) if rank else (matrix, 1.0)
        if not reciprocal_condition > 100 * tolerance:
            factor, order, rank, _ = dpstrf(matrix, tol=tolerance)
            rank *= bool(matrix.diagonal().max() > tolerance)  # LAPACK accepts any first pivot
            factor, free, scale = np.triu(factor[:rank]), free[order - 1], scale[order - 1]
        self.factor, self.pivots, self.scale, self.factor_rank = factor, free, scale, rank

    def solve(self, rhs: Array) -> tuple[Array, Array]:
        """Return a solution x of K x = rhs, and rhsᵀ x with an error of second order."""
        rows, x = _get_slice(self.largest), np.zeros(rhs.shape)
        reduced = rhs[self.indices] - self._multiply_from_largest(self.inverse * rhs[rows])
        solution, residual = np.zeros(reduced.shape), np.zeros(reduced.shape)
        if not self.is_direct:
            self._iterate(solution, residual := reduced)
        elif rank := self.factor_rank:
            pivots, scale = self.pivots[:rank], self.scale[:rank, None]
            solution[pivots] = scale * solve_cholesky(
                self.factor[:, :rank], scale * reduced[pivots]
            )
        x[self.indices] = solution
        x[rows] = self.inverse * (rhs[rows] - self._multiply_to_largest(solution))
        products = np.einsum("li,lj->ij", rhs, x) + np.einsum("li,lj->ij", solution, residual)
        return x, (products + products.T) / 2

    def _iterate(self, x: Array, residual: Array) -> None:
        """Preconditioned conjugate gradients on all columns at once, in place."""
        inverse_diagonal = 1 / self.diagonal[self.indices, None]
        precondition = functools.partial(np.multiply, inverse_diagonal)
        direction, previous_dot = np.zeros(x.shape), np.full(x.shape[1], np.inf)
        for iteration in range(MAX_ITERATIONS):
            tolerance = TOLERANCE if iteration < FAST_ITERATIONS / 2 else STRICT_TOLERANCE
            is_active = np.einsum("lk,lk->k", residual, residual * inverse_diagonal) > tolerance
            if not is_active.any():
                return
            if iteration == FAST_ITERATIONS and (factorization := self._factorize_sparse()):
                precondition, previous_dot = factorization, np.full(x.shape[1], np.inf)
            step = precondition(residual)
            dot = np.einsum("lk,lk->k", residual, step)
            direction = step + direction * np.where(is_active, dot / previous_dot, 0)
            product = self._multiply_by_schur(direction)
            curvature = np.einsum("lk,lk->k", direction, product)
            length = np.divide(
                dot, curvature, out=np.zeros(len(dot)), where=is_active & (curvature > 0)
            )
            x += length * direction
            residual -= length * product
            previous_dot = np.where(dot > 0, dot, np.inf)
        emit_warning(
            f"The effects of the levels had not converged after {MAX_ITERATIONS:,} iterations, "
            "because the categorical columns are very weakly connected. Add an l2 penalty.",
            ConvergenceWarning,
        )

    def _factorize_sparse(self) -> Any:
        """Weakly connected levels have a narrow envelope. Return None for others."""
        cross = self._assemble_cross_block(is_dense=False)
        if np.square(np.diff(cross.indptr), dtype=float).sum() > MAX_SCHUR_ELEMENTS:
            return None
        blocks = [
            [sparse.csr_array(self._get_matrix(a, b)) for b in self.others] for a in self.others
        ]
        schur = sparse.block_array(blocks) - cross.T @ (cross * self.inverse)
        schur = sparse.csr_array(schur + sparse.diags_array(1e-12 * self.diagonal[self.indices]))
        is_hub = np.diff(schur.indptr) > MIN_HUB_DEGREE
        order = np.flatnonzero(~is_hub)
        order = np.append(
            order[reverse_cuthill_mckee(schur[order][:, order], True)], np.flatnonzero(is_hub)
        )
        schur = schur[order][:, order]
        widths = np.arange(len(order)) - np.minimum.reduceat(schur.indices, schur.indptr[:-1])
        hub_count = np.count_nonzero(is_hub)
        if (
            np.square(widths[: len(order) - hub_count] + float(hub_count)).sum()
            + float(hub_count) ** 3
            > MAX_ENVELOPE_WORK
        ):
            return None
        options = {"SymmetricMode": True}
        lu = run_interruptibly(schur.shape, splu, schur.tocsc(), "NATURAL", 0.0, options=options)
        inverse_order = np.argsort(order)
        return lambda residual: lu.solve(residual[order])[inverse_order]

    def compute_rank(self) -> int:
        """Beyond the direct limit, only dependence between two columns is detected."""
        if self.is_direct:
            return self.largest.size + self.factor_rank
        rank, complete = self.largest.size, [self.largest]
        for group in self.others:
            counts = [
                self._count_components(group, other) for other in complete if group.is_complete
            ]
            rank += group.size - max(counts, default=0)
            complete += [group] * group.is_complete
        return rank

    def _count_components(self, a: LevelGroup, b: LevelGroup) -> int:
        key = a.column_index, b.column_index
        table = self.tables[key if key in self.tables else (key[1], key[0])]
        return self.backend.count_components(
            table if isinstance(table, CrossTable) else convert_to_cross_table(table)
        )

    def factorize_inverse(self) -> tuple[Array, Array]:
        """Return F, where FᵀF + diag(inverse) is an inverse of K, and a basis of K's null space."""
        rank, count = self.factor_rank, len(self.pivots)
        rows = np.zeros((count, count))
        if rank:  # with NumPy's LAPACK, since a switch to SciPy's thread pool would stall
            rows[:rank, :rank] = np.linalg.inv(self.factor[:, :rank]).T
        rows[rank:] = np.hstack(
            [-self.factor[:, rank:].T @ rows[:rank, :rank], np.eye(count - rank)]
        )
        reduced, full = np.zeros((count, len(self.indices))), np.zeros((count, len(self.diagonal)))
        reduced[:, self.pivots] = rows * self.scale
        full[:, self.indices] = reduced
        full[:, _get_slice(self.largest)] = -(self.inverse * (self.cross @ reduced.T)).T
        return full[:rank], full[rank:]


def _get_slice(group: LevelGroup) -> slice:
    return slice(group.start, group.start + group.size)


def _densify(matrix: Any) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
