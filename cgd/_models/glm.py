"""A linear model at the minimum of a loss other than squared error."""

import copy
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cgd._exceptions import NotAvailableError
from cgd._models.inference import Inference
from cgd._models.linear import LeastSquaresModel, LinearModel
from cgd._models.task import LEAST_SQUARES, Task
from cgd._types import Array


class Likelihood(NamedTuple):
    deviance: float
    null_deviance: float
    log_likelihood: float  # NaN if it has no closed form


class SoftmaxErrors(NamedTuple):
    contrast_errors: Array  # of each class's coefficients minus those of the first class
    standard_errors: Array  # of the coefficients, which sum to 0 over the classes
    is_undetermined: Array  # for each column
    rank: int
    row_count: int
    covariance: str


class Statistics(NamedTuple):
    """What inference needs of the rows."""

    fit_intercept: bool
    # Least squares on the working response, whose covariance is the model's up to the dispersion.
    errors: LeastSquaresModel | SoftmaxErrors
    has_unit_dispersion: bool
    likelihood: Likelihood | None


@dataclass(frozen=True, eq=False)
class GLMModel(LinearModel):
    coefficients: Array
    iteration_count: int
    has_converged: bool
    statistics: Statistics | str  # or why there are none
    task: Task = LEAST_SQUARES

    def get_fitted_coefficients(self) -> Array:
        return self.coefficients

    def get_statistics(self) -> Statistics:
        if isinstance(self.statistics, str):
            raise NotAvailableError(self.statistics)
        self.check_unmodified()
        return self.statistics

    @functools.cached_property
    def working_inference(self) -> Inference:
        _, working, has_unit_dispersion, _ = self.get_statistics()
        assert isinstance(working, LeastSquaresModel)
        inference = copy.copy(working.get_inference())
        if has_unit_dispersion:
            inference.variance = np.ones(1)
        return inference
