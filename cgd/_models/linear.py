"""Linear and polynomial models."""

import copy
import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from cgd._backends import get_backend
from cgd._backends.protocol import Backend, SGDState
from cgd._data.coefficients import order_for_model, order_for_users
from cgd._data.dataset import Dataset
from cgd._data.schema import FeatureSchema
from cgd._data.transforms import IDENTITY, AffineTransform
from cgd._exceptions import NotAvailableError
from cgd._linalg import run_interruptibly
from cgd._models.inference import Inference, RobustCovariance
from cgd._models.level_inference import LevelInference
from cgd._models.task import LEAST_SQUARES, Task
from cgd._penalties import PenaltyOptions
from cgd._reductions.forgetting import decay_summary, recenter_summary
from cgd._reductions.levels import LevelSummary, reindex_levels
from cgd._reductions.moments import Moments
from cgd._reductions.prediction import predict_linear
from cgd._reductions.qr.packed_gram import PackedGram
from cgd._reductions.qr.summary import QRSummary
from cgd._solvers.direct.levels import LevelFit, solve_with_levels
from cgd._solvers.direct.penalized import solve_penalized
from cgd._solvers.direct.solver import LeastSquaresSolution, solve_least_squares
from cgd._solvers.direct.system import ScaledSystem
from cgd._solvers.history import TrainingHistory
from cgd._solvers.reservoir import EMPTY_RESERVOIR, Reservoir
from cgd._types import Array

MAX_SPARSE_GRAM_COLUMNS = 4096
PENALIZED_INFERENCE = (
    "Inference does not hold for a penalized fit or a constrained one, which is biased. Fit with "
    "l2=0, l1=0 and positive=False for standard errors."
)


@dataclass(frozen=True, eq=False)
class LinearModel(ABC):
    """Only `writable_coefficients`, the array behind `coef_`, can change."""

    schema: FeatureSchema
    task = LEAST_SQUARES  # a field of the models that have other losses

    @abstractmethod
    def get_fitted_coefficients(self) -> Array:
        """Return shape (output_count, term_count + 1), in raw units."""

    @functools.cached_property
    def writable_coefficients(self) -> Array:
        return order_for_users(self.get_fitted_coefficients(), self.schema.encoding)

    def get_current_coefficients(self) -> Array:
        written = self.__dict__.get("writable_coefficients")
        if written is None:
            return self.get_fitted_coefficients()
        return order_for_model(written, self.schema.encoding)

    def get_modified_coefficients(self) -> Array | None:
        if "writable_coefficients" not in self.__dict__:
            return None
        current = self.get_current_coefficients()
        return None if np.array_equal(current, self.get_fitted_coefficients()) else current

    def with_attributes(self, **attributes: object) -> Self:
        """Unlike `dataclasses.replace`, keep the cached properties."""
        model = copy.copy(self)
        model.__dict__.update(attributes)
        return model

    def check_unmodified(self) -> None:
        if self.get_modified_coefficients() is not None:
            raise NotAvailableError(
                "Inference is not available: coef_ or intercept_ was modified, and differs from "
                "the fitted solution. Call fit or partial_fit to restore the solution."
            )

    def predict_raw(self, backend: Backend, dataset: Dataset) -> Array:
        return predict_linear(backend, dataset, self.get_current_coefficients())

    def predict(self, backend: Backend, dataset: Dataset) -> Array:
        return self.task.loss.apply_inverse_link(self.predict_raw(backend, dataset))


@dataclass(frozen=True, eq=False)
class LeastSquaresModel(LinearModel):
    """After `partial_fit`, the solution is computed when it is first used."""

    summary: QRSummary | LevelSummary | PackedGram | None  # None if the data is too wide
    l2: float
    backend_name: str  # for the cached properties
    computed_solution: LeastSquaresSolution | None = None
    covariance: str = "classical"
    robust: RobustCovariance | None = None
    penalty: PenaltyOptions | None = None  # if it is more than `l2` on raw coefficients
    has_forgetting: bool = False

    @property
    def is_penalized(self) -> bool:
        return bool(self.l2 or self.penalty)

    @functools.cached_property
    def solution(self) -> LeastSquaresSolution:
        if self.penalty and self.computed_solution is None:
            summary = self.summary if isinstance(self.summary, LevelSummary) else self.get_summary()
            backend = get_backend(self.backend_name, 1)
            return solve_penalized(backend, summary, self.schema.encoding, self.penalty)
        if self.computed_solution is None and not isinstance(self.summary, LevelSummary):
            return solve_least_squares(
                get_backend(self.backend_name, 1), self.get_summary(), self.l2
            )
        return self.computed_solution or self.level_fit.solution

    @functools.cached_property
    def level_fit(self) -> LevelFit:
        return self._solve_with_levels(self.l2)

    def _solve_with_levels(self, l2: float) -> LevelFit:
        assert isinstance(self.summary, LevelSummary) and self.schema.encoding is not None
        return solve_with_levels(
            get_backend(self.backend_name, 1), self.summary, self.schema.encoding, l2
        )

    def reindex_levels(self, schema: FeatureSchema) -> LeastSquaresModel:
        """Return the unsolved model for a `schema` that may have more levels."""
        source, target, summary = self.schema.encoding, schema.encoding, self.summary
        if isinstance(summary, LevelSummary) and source and target:
            summary = reindex_levels(summary, source, target)
        elif target and target.level_count:
            dense = self.get_summary()
            summary = LevelSummary(
                dense, dense.is_centered, np.zeros((target.level_count, len(dense.means) + 1)), {}
            )
        return LeastSquaresModel(schema, summary, self.l2, self.backend_name)

    def decay(self, backend: Backend, halving_count: float) -> LeastSquaresModel:
        """Return the model with all its rows' weights halved this many times."""
        if self.summary is None:
            return self
        summary = self.summary if isinstance(self.summary, LevelSummary) else self.get_summary()
        summary = decay_summary(recenter_summary(backend, summary), halving_count)
        return self.with_attributes(summary=summary)

    def get_fitted_coefficients(self) -> Array:
        return self.solution.coefficients

    def get_summary(self) -> QRSummary:
        if self.summary is None:
            kind = f"sparse data of over {MAX_SPARSE_GRAM_COLUMNS:,} columns is fitted by conjugate"
            kind = "a wide table under this penalty is fitted by" if self.penalty else kind
            raise NotAvailableError(
                f"Rank and inference are not available: {kind} gradients, which never form the "
                "Gram matrix that they need."
            )
        if isinstance(self.summary, LevelSummary):
            return self.summary.dense
        return self.summary if isinstance(self.summary, QRSummary) else self._factorized_summary

    @functools.cached_property
    def _factorized_summary(self) -> QRSummary:
        assert isinstance(self.summary, PackedGram)
        return self.summary.factorize(get_backend(self.backend_name, 1))

    def compute_rank(self) -> int:
        if isinstance(self.summary, LevelSummary):
            return self._create_inference(
                self._solve_with_levels(0) if self.is_penalized else None
            ).model_rank
        summary, rank = self.get_summary(), self.solution.rank
        return ScaledSystem(summary).solve_min_norm().rank if rank is None else rank

    def format_term_names(self, names: list[str] | None = None) -> list[str]:
        basis = self.solution.basis
        return self.schema.format_term_names(names, basis.monomials.format_names if basis else list)

    def with_backend(self, name: str) -> Self:
        model = self.with_attributes(backend_name=name)
        model.__dict__.pop("_inference", None)
        return model

    def get_inference(self) -> Inference:
        self.check_unmodified()
        inference = self._inference
        if self.covariance != "classical" and self.robust is None:
            raise NotAvailableError(
                f"covariance={self.covariance!r} needs each row's final residual, which "
                "partial_fit does not have. Call fit, on a Dask collection if necessary."
            )
        return inference

    @functools.cached_property
    def _inference(self) -> Inference:
        if self.penalty:
            raise NotAvailableError(PENALIZED_INFERENCE)
        if self.has_forgetting and self.robust is None:
            raise NotAvailableError(
                "Classical errors do not hold under half_life, whose weights reflect the rows' age "
                "and not their variance. Call fit with a robust covariance, such as 'HC3'."
            )
        self.get_summary()
        if self.l2:
            raise NotAvailableError(
                f"Inference does not hold for a penalized fit, and this one has l2={self.l2:g}. "
                "Fit with l2=0 for standard errors and intervals."
            )
        inference = self._create_inference()
        inference.robust = self.robust
        return inference

    def _create_inference(self, fit: LevelFit | None = None) -> Inference:
        summary, backend = self.get_summary(), get_backend(self.backend_name, 1)
        if isinstance(self.summary, LevelSummary) and self.schema.encoding:
            fit = fit or self.level_fit._replace(solution=self.solution)
            return LevelInference(backend, self.summary, self.schema.encoding, fit)
        return run_interruptibly(summary.factor.shape, Inference, backend, summary, self.solution)

    def predict_raw(self, backend: Backend, dataset: Dataset) -> Array:
        basis, coefficients = self.solution.basis, self.solution.basis_coefficients
        if coefficients is None:
            return super().predict_raw(backend, dataset)
        return predict_linear(backend, dataset, coefficients, basis)


@dataclass(frozen=True, eq=False)
class GradientDescentModel(LinearModel):
    coefficients: Array  # in raw units; with `exact`, only a recent solution
    history: TrainingHistory
    moments: Moments | None = None
    state: SGDState | None = None  # of stochastic steps, on the columns after `transform`
    transform: AffineTransform = IDENTITY
    exact: LeastSquaresModel | None = None  # of a stream
    reservoir: Reservoir = EMPTY_RESERVOIR
    task: Task = LEAST_SQUARES

    def get_fitted_coefficients(self) -> Array:
        return self.coefficients if self.exact is None else self.exact.solution.coefficients

    def apply_modifications(self) -> GradientDescentModel:
        """Return a model from which training resumes at the coefficients that the user wrote."""
        written = self.get_modified_coefficients()
        if written is None:
            return self
        return GradientDescentModel(
            self.schema, written.astype(float), self.history, self.moments, task=self.task
        )
