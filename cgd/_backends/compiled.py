"""The Cython kernels behind the backend protocol."""

import functools
from types import ModuleType

import numpy as np

from cgd._backends import machine
from cgd._backends.cross_table import CrossTable
from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import (
    CoordinateKernel,
    MLPEpochKernel,
    MLPOptimizerConfig,
    MLPState,
    SGDConfig,
    SGDEpochKernel,
    SGDState,
    Summary,
)
from cgd._data.basis import Basis
from cgd._data.columnar import ColumnarMatrix
from cgd._data.dataset import Dataset
from cgd._data.matrix import DenseMatrix, Matrix
from cgd._data.transforms import AffineTransform
from cgd._losses import Loss
from cgd._types import Array

MIN_THREADED_WORK = 1 << 14  # no kernel starts a thread for less, so the cores need no counting


def _load_kernels(name: str, item_size: int = 8) -> ModuleType:
    return machine.load_kernels(name, machine.select_instruction_set(), item_size)


def _convert_to_row_major(dataset: Dataset, thread_count: int) -> Dataset:
    X = (dataset := dataset.to_rows()).X
    if X.is_row_major:
        return dataset
    if X.stored_count < MIN_THREADED_WORK:
        array = np.array(X.array, order="C")
    else:
        array = _load_kernels("matrix", X.dtype.itemsize).copy_to_row_major(X.array, thread_count)
    return dataset._replace(X=DenseMatrix(array))


class CompiledBackend:
    """Work is done in the precision of the coefficients, which is float32 only if X is."""

    __slots__ = ("n_jobs",)

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs = n_jobs

    def get_shortcuts(self) -> CompiledBackend:
        return self

    def count_threads(self, X: Matrix, row_work: int) -> int:
        return 1 if X.row_count * row_work < MIN_THREADED_WORK else self.get_thread_limit()

    def get_thread_limit(self) -> int:
        count = self.n_jobs or -1
        if count < 0:
            count += machine.count_usable_threads() + 1
        return max(1, min(count, machine.MAX_THREADS))

    def predict(self, X: Matrix, coefficients: Array) -> tuple[Array, bool]:
        kernels = _load_kernels("linear", coefficients.itemsize)
        return kernels.predict(X, coefficients, self.count_threads(X, coefficients.size))

    def compute_loss(self, dataset: Dataset, loss: Loss, coefficients: Array) -> Array:
        return _load_kernels("linear", coefficients.itemsize).compute_loss_gradient(
            dataset,
            loss,
            coefficients,
            None,
            None,
            False,
            self.count_threads(dataset.X, coefficients.size),
        )[0]

    def compute_loss_gradient(
        self,
        dataset: Dataset,
        loss: Loss,
        coefficients: Array,
        shift: Array | None,
        curvatures: Array | None = None,
    ) -> tuple[Array, Array]:
        if shift is not None:
            dataset = dataset.to_rows() if shift[dataset.numeric_count :].any() else dataset
            dataset.X.canonicalize()
        return _load_kernels("linear", coefficients.itemsize).compute_loss_gradient(
            dataset,
            loss,
            coefficients,
            shift,
            curvatures,
            True,
            self.count_threads(dataset.X, coefficients.size),
        )

    def create_sgd_kernel(
        self, dataset: Dataset, config: SGDConfig, state: SGDState
    ) -> SGDEpochKernel:
        dataset = dataset.to_rows()
        thread_count = self.count_threads(dataset.X, state.coefficients.size)
        if config.clamps_step_size:
            dataset.X.canonicalize()
        if config.sampling != "in_order" and config.batch_size < dataset.row_count:
            dataset = _convert_to_row_major(dataset, thread_count)
        kernels = _load_kernels("sgd", state.coefficients.itemsize)
        return kernels.SGDEpochKernel(dataset, config, state, thread_count)

    def compute_moments(self, X: Matrix, sample_weight: Array | None, origin: Array) -> Array:
        if isinstance(X, ColumnarMatrix) and X.coded:
            return self._compute_level_moments(X, sample_weight, origin)
        X.canonicalize()
        thread_count = self.count_threads(X, X.column_count)
        return _load_kernels("moments").compute_moments(X, sample_weight, origin, thread_count)

    def _compute_level_moments(
        self, X: ColumnarMatrix, weights: Array | None, origin: Array
    ) -> Array:
        """As for a sparse matrix that stores all of the numeric columns."""
        p, totals = len(X.numeric), X.sum_level_weights(weights)
        numeric = self.compute_moments(X.split_levels()[0], weights, origin[:p])
        numeric[2] = X.row_count if weights is None else weights.sum(dtype=float)
        numeric[3] = X.row_count if weights is None else np.count_nonzero(weights)
        counts = totals if weights is None else X.sum_level_weights(weights > 0)
        deviation = 1 - origin[p:]
        return np.hstack(
            [numeric, [totals * deviation, totals * deviation**2, totals, counts, totals]]
        )

    def compute_gram(
        self,
        dataset: Dataset,
        basis: Basis,
        offsets: Array | None = None,
        cholesky_factor: Array | None = None,
    ) -> Array:
        if dataset.X.level_count:
            blocks = (dataset.take_rows(rows).to_rows() for rows in dataset.X.iterate_blocks())
            return functools.reduce(
                np.add, (self.compute_gram(b, basis, offsets, cholesky_factor) for b in blocks)
            )
        dataset.X.canonicalize()
        return _load_kernels("gram").compute_gram(
            dataset,
            basis,
            offsets,
            cholesky_factor,
            self.count_threads(dataset.X, basis.width * (basis.width + 32) // 32),
        )

    def create_coordinate_kernel(self, hessian: Array) -> CoordinateKernel:
        return _load_kernels("gram").CoordinateDescent(hessian)

    def compute_packed_gram(self, dataset: Dataset, basis: Basis) -> Array | None:
        dataset.X.canonicalize()
        return _load_kernels("gram").compute_packed_gram(dataset, basis, self.get_thread_limit())

    def compute_design(self, dataset: Dataset, basis: Basis) -> Array:
        dataset = dataset.to_rows() if dataset.X.level_count else dataset
        dataset.X.canonicalize()
        # One thread: callers go on to LAPACK, whose threads would contend with OpenMP's.
        return _load_kernels("gram").compute_design(dataset, basis, 1)

    def predict_terms(
        self, dataset: Dataset, basis: Basis, coefficients: Array
    ) -> tuple[Array, bool]:
        dataset.X.canonicalize()
        thread_count = self.count_threads(dataset.X, coefficients.size)
        return _load_kernels("gram").predict_terms(dataset, basis, coefficients, thread_count)

    def compute_compensated_gradient(
        self, dataset: Dataset, basis: Basis, high: Array, low: Array
    ) -> tuple[Array, Array]:
        dataset.X.canonicalize()
        return _load_kernels("gram").compute_compensated_gradient(
            dataset, basis, high, low, self.count_threads(dataset.X, high.size)
        )

    def apply_row_operations(
        self, high: Array, low: Array, row_operations: Array, multipliers: Array
    ) -> None:
        _load_kernels("gram").apply_row_operations(high, low, row_operations, multipliers)

    def sum_by_level(self, numeric: Dataset, levels: ColumnarMatrix, basis: Basis) -> Array:
        thread_count = self.count_threads(levels, basis.width)
        return _load_kernels("gram").sum_by_level(numeric, levels, basis, thread_count)

    def count_level_pairs(
        self, levels: ColumnarMatrix, weights: Array | None, first: int, second: int, is_dense: bool
    ) -> Array | CrossTable:
        kernels = _load_kernels("gram")
        if is_dense:
            return kernels.count_level_pairs(
                levels, weights, first, second, self.count_threads(levels, 1)
            )
        indptr, indices, data = kernels.list_level_pairs(levels, weights, first, second)
        return CrossTable(indptr, indices, data, levels.coded[second].size)

    def multiply_cross_table(self, table: CrossTable, x: Array, is_transposed: bool) -> Array:
        return _load_kernels("gram").multiply_cross_table(
            table, np.ascontiguousarray(x), is_transposed, self.get_thread_limit()
        )

    def count_components(self, table: CrossTable) -> int:
        return _load_kernels("gram").count_components(table)

    def add_rows_by_code(self, out: Array, codes: Array, values: Array, multipliers: Array) -> None:
        _load_kernels("gram").add_rows_by_code(
            out, codes, values, np.ascontiguousarray(multipliers, float)
        )

    def run_forward_pass(
        self,
        dataset: Dataset,
        layout: MLPLayout,
        loss: Loss,
        parameters: Array,
        transform: AffineTransform,
    ) -> tuple[Array | None, float]:
        dataset = dataset.to_rows()
        if transform.shift is not None:
            dataset.X.canonicalize()
        return _load_kernels("mlp", parameters.itemsize).run_forward_pass(
            dataset,
            layout,
            loss,
            parameters,
            *transform,
            self.count_threads(dataset.X, layout.size),
        )

    def create_mlp_kernel(
        self, dataset: Dataset, layout: MLPLayout, config: MLPOptimizerConfig, state: MLPState
    ) -> MLPEpochKernel:
        dataset = dataset.to_rows()
        thread_count = self.count_threads(dataset.X, layout.size)
        if config.transform.shift is not None:
            dataset.X.canonicalize()
        if config.sampling != "in_order":
            dataset = _convert_to_row_major(dataset, thread_count)
        kernels = _load_kernels("mlp", state.parameters.itemsize)
        return kernels.MLPEpochKernel(dataset, layout, config, state, thread_count)

    def evaluate_plain_arrays(
        self,
        X: object,
        y: object,
        coef: object,
        intercept: object,
        weights: object,
        needs_gradient: bool,
    ) -> tuple[float, float, Array] | None:
        if type(X) is not np.ndarray or type(coef) is not np.ndarray:
            return None
        kernels = _load_kernels("linear", 4 if X.itemsize == coef.itemsize == 4 else 8)
        is_small = len(X.shape) != 2 or len(X) * coef.size < MIN_THREADED_WORK
        thread_count = 1 if is_small else self.get_thread_limit()
        return kernels.evaluate_plain_arrays(
            X, y, coef, intercept, weights, needs_gradient, thread_count
        )

    def estimate_center(self, dataset: Dataset) -> Array:
        return _load_kernels("gram").estimate_center(dataset)

    def measure_float32_rounding(
        self, dataset: Dataset, sample_size: int
    ) -> tuple[Array, int] | None:
        return _load_kernels("gram").measure_float32_rounding(dataset, sample_size)

    def factorize_gram(
        self, gram: Array, term_count: int, is_centered: bool, max_condition: float
    ) -> tuple[Array, Array] | None:
        return _load_kernels("gram").factorize_gram(gram, term_count, is_centered, max_condition)

    def add_rows_to_factor(self, summary: Summary, dataset: Dataset) -> tuple[Array, Array] | None:
        dataset.X.canonicalize()
        return _load_kernels("gram").add_rows_to_factor(summary, dataset)

    def solve_summary(
        self,
        summary: Summary,
        l2: float,
        input_epsilon: float,
        refinement: tuple[float, float] | None,
        dataset: Dataset | None,
    ) -> tuple[Array, Array] | None:
        thread_count = self.count_threads(dataset.X, len(summary.means)) if dataset else 1
        return _load_kernels("gram").solve_summary(
            summary, l2, input_epsilon, refinement, dataset, thread_count
        )
