"""What the linear estimators share."""

import numpy as np

from cgd._data.arrays import read_parameter
from cgd._data.coefficients import order_for_users, unpack_coefficients
from cgd._data.reading import validate_offset
from cgd._estimators.base import Estimator, Regressor, synchronized
from cgd._models.linear import LinearModel
from cgd._types import Array, Data


class LinearEstimator[M: LinearModel](Estimator[M]):
    """`coef_` and `intercept_` are views of one array, which predictions follow."""

    def _unpack_coefficients(self) -> tuple[Array, Array | float]:
        model = self._get_model()
        return unpack_coefficients(model.writable_coefficients, model.schema.target_shape)

    @property
    def coef_(self) -> Array:
        return self._unpack_coefficients()[0]

    @coef_.setter
    def coef_(self, value: Data) -> None:
        self._assign_coefficients(slice(-1), read_parameter(value, "coef_", self.coef_.shape))

    @property
    def intercept_(self) -> Array | float:
        return self._unpack_coefficients()[1]

    @intercept_.setter
    def intercept_(self, value: Data) -> None:
        shapes = np.shape(self.intercept_), (), (np.size(self.intercept_),)
        self._assign_coefficients(-1, read_parameter(value, "intercept_", *shapes))

    @synchronized
    def _assign_coefficients(self, columns: slice | int, values: Array) -> None:
        model = self._get_model()
        coefficients = model.writable_coefficients.astype(np.float64, order="C")
        coefficients[:, columns] = values
        self._commit_model(model.with_attributes(writable_coefficients=coefficients))

    def _predict_raw(self, model: M, X: Data, offset: Data) -> Array:
        raw = model.predict_raw(*self._prepare_prediction(model, X))
        return raw if offset is None else raw + validate_offset(X, offset, *raw.shape)


class LinearRegressor[M: LinearModel](Regressor[M], LinearEstimator[M]):
    pass


class InferenceEstimator[M: LinearModel](LinearEstimator[M]):
    def _compute_standard_errors(self, model: M) -> Array:
        """Return them in the layout of the model's coefficients."""
        raise NotImplementedError

    def _unpack_standard_errors(self) -> tuple[Array, Array | float]:
        schema = (model := self._get_model()).schema
        errors = order_for_users(self._compute_standard_errors(model), schema.encoding)
        return unpack_coefficients(errors, schema.target_shape)

    @property
    def coef_stderr_(self) -> Array:
        return self._unpack_standard_errors()[0]

    @property
    def intercept_stderr_(self) -> Array | float:
        return self._unpack_standard_errors()[1]
