"""What a backend computes.

Coefficients have shape (output_count, column_count + 1), with the intercept last. Below, s is a
row's weight and r its residual, with y = 0 for a dataset without targets.
"""

from dataclasses import dataclass
from typing import Protocol

from cgd._backends.cross_table import CrossTable
from cgd._backends.mlp_layout import MLPLayout
from cgd._data.basis import Basis
from cgd._data.columnar import ColumnarMatrix
from cgd._data.dataset import Dataset
from cgd._data.matrix import Matrix
from cgd._data.transforms import IDENTITY, AffineTransform
from cgd._losses import SQUARED_ERROR, Loss
from cgd._types import Array, Sampling


@dataclass(slots=True)
class SGDConfig:
    batch_size: int
    sampling: Sampling
    fit_intercept: bool
    penalty: Array | None = None  # l2 for each column
    momentum: float = 0.0
    transform: AffineTransform = IDENTITY
    # Shorten a step that would overshoot, and weight the average by the cube of the step count.
    clamps_step_size: bool = False
    # The fraction of rows that store each sparse column. If given, a row penalizes only the columns
    # that it stores, by penalty / column_density, which has the same expectation.
    column_density: Array | None = None
    loss: Loss = SQUARED_ERROR


@dataclass(slots=True)
class SGDState:
    coefficients: Array
    velocity: Array | None = None
    iterate_sum: Array | None = None  # the weighted sum of the coefficients after each step
    step_count: float = 0.0
    iterate_weight_sum: float = 0.0


@dataclass(slots=True)
class MLPOptimizerConfig:
    batch_size: int
    sampling: Sampling
    momentum: float  # for Adam, the decay of the first moment
    transform: AffineTransform
    loss: Loss
    # For sparse inputs: a step changes a first-layer row and its moments only if its input is
    # nonzero in the batch, and then applies the penalty of all steps since its last change.
    is_lazy: bool = False


@dataclass(slots=True)
class MLPState:
    parameters: Array  # flat, as an MLPLayout describes
    velocity: Array | None = None
    second_moment: Array | None = None  # only for Adam
    step_count: float = 0.0


class SGDEpochKernel(Protocol):
    def run_epoch(self, key: int, rate: float, path: Array | None, /) -> tuple[float, bool]:
        """Update the state. Return the mean loss, and whether a step may have been unstable."""


class MLPEpochKernel(Protocol):
    def run_epoch(self, key: int, rate: float, gradient_scale: float, l2: float, /) -> float:
        """Step by each batch's summed gradient times `gradient_scale`; return the mean loss."""


class CoordinateKernel(Protocol):
    def minimize(self, gradient: Array, w: Array, costs: Array, tolerance: float, /) -> bool:
        """Minimize a quadratic plus a penalty, to `tolerance`; return whether that succeeded.

        `w` and the quadratic's negative `gradient` there are updated in place. The 3 rows of
        `costs` multiply w² / 2, max(w, 0) and max(-w, 0); the last may be infinite.
        """


class Summary(Protocol):
    """The fields of a QRSummary that kernels read."""

    @property
    def basis(self) -> Basis: ...
    @property
    def means(self) -> Array: ...
    @property
    def factor(self) -> Array: ...


class Shortcuts(Protocol):
    """One compiled call for each common small problem.

    A result of None leaves the problem to the general code, which the NumPy backend always uses.
    """

    def evaluate_plain_arrays(
        self,
        X: object,
        y: object,
        coef: object,
        intercept: object,
        weights: object,
        needs_gradient: bool,
    ) -> tuple[float, float, Array] | None:
        """Return E, Σ s and the gradient of E, for unvalidated input that needs no conversion."""

    def estimate_center(self, dataset: Dataset) -> Array:
        """Return a typical value of each column of a dense [X y], exact for a constant column."""

    def measure_float32_rounding(
        self, dataset: Dataset, sample_size: int
    ) -> tuple[Array, int] | None:
        """See `_count_rounded_values`, for a dense float32 matrix."""

    def factorize_gram(
        self, gram: Array, term_count: int, is_centered: bool, max_condition: float
    ) -> tuple[Array, Array] | None:
        """Return the means and the factor of a QRSummary."""

    def add_rows_to_factor(self, summary: Summary, dataset: Dataset) -> tuple[Array, Array] | None:
        """Return the new means and factor of a centered, triangular summary of linear terms."""

    def solve_summary(
        self,
        summary: Summary,
        l2: float,
        input_epsilon: float,
        refinement: tuple[float, float] | None,
        dataset: Dataset | None,
    ) -> tuple[Array, Array] | None:
        """Return the coefficients and residual sums of squares of a triangular, linear summary.

        `refinement` is the relative error of a coefficient above which, and the relative residual
        below which, the solution is refined against `dataset`.
        """


class Backend(Protocol):
    def get_shortcuts(self) -> Shortcuts | None: ...

    def get_thread_limit(self) -> int: ...

    def predict(self, X: Matrix, coefficients: Array) -> tuple[Array, bool]:
        """Return the predictions, and whether all are finite."""

    def compute_loss(self, dataset: Dataset, loss: Loss, coefficients: Array) -> Array:
        """Return the weighted sum of the loss, shape (output_count,)."""

    def compute_loss_gradient(
        self,
        dataset: Dataset,
        loss: Loss,
        coefficients: Array,
        shift: Array | None,
        curvatures: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return that sum and its negative gradient, for coefficients defined on X - shift.

        `curvatures`, shape (output_count, row_count), receives `Loss.compute_curvatures`.
        """

    def create_sgd_kernel(
        self, dataset: Dataset, config: SGDConfig, state: SGDState
    ) -> SGDEpochKernel: ...

    def compute_moments(self, X: Matrix, sample_weight: Array | None, origin: Array) -> Array:
        """Return Σ s u, Σ s u², the minimum and maximum of u = x - origin, and Σ s [x ≠ 0].

        A sparse matrix counts only stored elements. In place of the extremes, it has their Σ s and
        their count of s > 0.
        """

    def compute_gram(
        self,
        dataset: Dataset,
        basis: Basis,
        offsets: Array | None = None,
        cholesky_factor: Array | None = None,
    ) -> Array:
        """Return DᵀD for the design D, whose terms are (terms - offsets) cholesky_factor⁻¹.

        `cholesky_factor` is upper triangular and column-major, and requires `offsets`.
        """

    def create_coordinate_kernel(self, hessian: Array) -> CoordinateKernel:
        """`hessian` is symmetric, positive semidefinite and row-major."""

    def compute_packed_gram(self, dataset: Dataset, basis: Basis) -> Array | None:
        """Return the lower triangle of DᵀD packed by rows, or None if `compute_gram` is as fast."""

    def compute_design(self, dataset: Dataset, basis: Basis) -> Array:
        """Return √s [terms, y - center, 1], column-major."""

    def predict_terms(
        self, dataset: Dataset, basis: Basis, coefficients: Array
    ) -> tuple[Array, bool]: ...

    def compute_compensated_gradient(
        self, dataset: Dataset, basis: Basis, high: Array, low: Array
    ) -> tuple[Array, Array]:
        """Return Σ s r² and Σ s r [terms, 1] for coefficients high + low, in double-double."""

    def apply_row_operations(
        self, high: Array, low: Array, row_operations: Array, multipliers: Array
    ) -> None:
        """For each operation (i, j, k), add multipliers[k] times row j of high + low to row i."""

    def sum_by_level(self, numeric: Dataset, levels: ColumnarMatrix, basis: Basis) -> Array:
        """Return Σ s [terms, y - center, 1] for each level."""

    def count_level_pairs(
        self, levels: ColumnarMatrix, weights: Array | None, first: int, second: int, is_dense: bool
    ) -> Array | CrossTable:
        """Return Σ s for each pair of levels of two coded columns."""

    def multiply_cross_table(self, table: CrossTable, x: Array, is_transposed: bool) -> Array:
        """Return the product of the table, or of its transpose, with a matrix."""

    def count_components(self, table: CrossTable) -> int:
        """Return the number of connected components of the graph of the pairs."""

    def add_rows_by_code(self, out: Array, codes: Array, values: Array, multipliers: Array) -> None:
        """Add multipliers[i] * values[i] to out[codes[i]], for each row i."""

    def run_forward_pass(
        self,
        dataset: Dataset,
        layout: MLPLayout,
        loss: Loss,
        parameters: Array,
        transform: AffineTransform,
    ) -> tuple[Array | None, float]:
        """Return the predicted means and 0, or given targets, None and the weighted sum of losses.

        A non-finite input or prediction makes the second value NaN.
        """

    def create_mlp_kernel(
        self, dataset: Dataset, layout: MLPLayout, config: MLPOptimizerConfig, state: MLPState
    ) -> MLPEpochKernel: ...
