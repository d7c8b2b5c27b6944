"""The result of a solver function."""

import copy
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cgd._backends import get_backend
from cgd._data.frames import is_dask
from cgd._data.reading import validate_features
from cgd._data.schema import FeatureSchema
from cgd._pickling import PicklesByPublicName
from cgd._reductions.prediction import predict_linear
from cgd._solvers.direct.solver import LeastSquaresSolution
from cgd._types import Array, BackendName, Data
lazy from cgd import _serialization
lazy from cgd._reductions.dask.prediction import predict_lazily


@dataclass(frozen=True, eq=False)
class Fit(PicklesByPublicName):
    """A fitted linear model.

    Attributes
    ----------
    coef : (d,) or (k, d)
        For a polynomial, the coefficients of the powers of the raw inputs.
    intercept : float or (k,)
    loss_curve : (epochs,) or None
        For descent, the cost of each batch before its step, averaged over each epoch.
    coef_path, intercept_path : array or None
        With `keep_path`, the coefficients from the initial ones on, along a new first axis.
    """

    coef: Array
    intercept: Array | float
    loss_curve: Array | None = field(default=None, repr=False)
    coef_path: Array | None = field(default=None, repr=False)
    intercept_path: Array | None = field(default=None, repr=False)
    _schema: FeatureSchema | None = field(default=None, repr=False)
    _solution: LeastSquaresSolution | None = field(default=None, repr=False)  # of a polynomial

    def predict(self, X: Data, *, n_jobs: int | None = None, backend: BackendName = "auto") -> Data:
        """Return the predictions for an (n, d) table, or for (n,) values of a single feature."""
        if is_dask(X):
            predict = functools.partial(
                copy.copy(self).predict, n_jobs=n_jobs or 1, backend=backend
            )
            return predict_lazily("predict", predict, X)
        dataset, coef = validate_features(X, accepts_1d=True), np.atleast_2d(self.coef)
        schema = self._schema or FeatureSchema(coef.shape[1])
        schema.check_features(dataset.schema, "Fit", warns=False)
        basis, coefficients = self._solution[1:3] if self._solution else (None, None)
        if coefficients is None:
            dtype = np.promote_types(coef.dtype, np.float32)
            coefficients = np.empty((len(coef), schema.column_count + 1), dtype)
            coefficients[:, :-1], coefficients[:, -1] = coef, self.intercept
        predictions = predict_linear(get_backend(backend, n_jobs), dataset, coefficients, basis)
        return predictions[:, 0] if np.ndim(self.coef) == 1 else predictions

    def __getstate__(self) -> dict[str, Any]:
        return _serialization.encode_state(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_serialization.decode_state(state))
