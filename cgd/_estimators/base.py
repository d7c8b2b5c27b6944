"""What all estimators share: the fitted model, its schema, pickling and scikit-learn's tags."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from cgd import _serialization
from cgd._backends import get_backend
from cgd._backends.protocol import Backend
from cgd._data.dataset import Dataset
from cgd._data.frames import is_dask
from cgd._data.groups import attach_columns
from cgd._data.integer_ranges import check_integer_ranges
from cgd._data.schema import FeatureSchema
from cgd._data.table_reader import TableReader
from cgd._models.linear import LinearModel
from cgd._models.mlp import MLPModel
from cgd._pickling import PicklesByPublicName
from cgd._reductions.executor import Encode, Executor, LocalExecutor
from cgd._reductions.scores import Scorer
from cgd._types import Array, BackendName, Data
from cgd._validation import raise_invalid_parameter, validate_choice
lazy from cgd._reductions.dask.executor import DaskExecutor
lazy from cgd._reductions.dask.prediction import predict_lazily
lazy from cgd._reductions.dask.tasks import PairedPartitions

# Outside the estimators, so that copies and pickles do not share a lock.
_LOCKS: weakref.WeakKeyDictionary[object, threading.RLock] = weakref.WeakKeyDictionary()

type Model = LinearModel | MLPModel


def synchronized[T, **P, R](
    method: Callable[Concatenate[T, P], R],
) -> Callable[Concatenate[T, P], R]:
    """Serialize calls that read the fitted model and then replace it."""

    @functools.wraps(method)
    def call_with_lock(self: T, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with _LOCKS.get(self) or _LOCKS.setdefault(self, threading.RLock()):
            return method(self, *args, **kwargs)

    return call_with_lock


class AssignableProperty[T]:
    """A value from the model. scikit-learn's `validate_data` overrides it until the next fit."""

    def __init__(self, get_value: Callable[[Any], T]) -> None:
        self.get_value, self.name = get_value, get_value.__name__

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:
            raise AttributeError(self.name)
        return (
            vars(instance)[self.name] if self.name in vars(instance) else self.get_value(instance)
        )

    def __set__(self, instance: object, value: T) -> None:
        vars(instance)[self.name] = value

    def __delete__(self, instance: object) -> None:
        vars(instance).pop(self.name, None)


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator[M: Model](PicklesByPublicName, BaseEstimator):
    """All fitted state is in `_model`, which is replaced in one assignment."""

    categorical_features: Iterable[Hashable] | None = None
    handle_missing: Literal["error", "impute"] = "error"
    handle_unknown: Literal["warn", "ignore", "error"] = "warn"
    n_jobs: int | None = None
    backend: BackendName = "auto"

    if TYPE_CHECKING:  # an annotation would make it a parameter
        _model: M | None = field(init=False, default=None)
    else:
        _model = None

    def __sklearn_is_fitted__(self) -> bool:
        return self._model is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self.handle_missing == "impute"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        model = {} if self._model is None else {"_model": self._get_model()}
        return _serialization.encode_state(self.__dict__ | model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_serialization.decode_state(state))

    @AssignableProperty
    def n_features_in_(self) -> int:
        return self._get_model().schema.column_count

    @AssignableProperty
    def feature_names_in_(self) -> Array:
        if (names := self._get_model().schema.feature_names) is None:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns.")
        return np.array(names, dtype=object)

    @property
    def categories_(self) -> dict[Hashable, list[Hashable]]:
        schema = self._get_model().schema
        labels = schema.column_labels or range(schema.column_count)
        levels = schema.encoding.levels if schema.encoding else {}
        return {labels[j]: list(column.labels) for j, column in levels.items()}

    def get_feature_names_out(self, input_features: Iterable[str] | None = None) -> Array:
        """Return the name of each coefficient, such as ``"town=Bath"`` or ``"x0^2 x1"``."""
        schema = self._get_model().schema
        names = None if input_features is None else [str(name) for name in input_features]
        if names is not None and (
            len(names) != schema.column_count or names != (schema.feature_names or names)
        ):
            raise_invalid_parameter(
                "input_features", "the names of the fitted columns", input_features
            )
        return np.array(self._format_term_names(names), dtype=object)

    def _format_term_names(self, input_names: list[str] | None) -> list[str]:
        return self._get_model().schema.format_term_names(input_names)

    def _create_reader(self) -> TableReader:
        features = self.categorical_features
        missing = self.handle_missing
        unknown = self.handle_unknown
        if missing != "error" or unknown != "warn":
            validate_choice("handle_missing", missing, ("error", "impute"))
            validate_choice("handle_unknown", unknown, ("warn", "ignore", "error"))
        return TableReader(features, missing == "impute", unknown, type(self).__name__)

    def _read_dataset(
        self, X: Data, y: Data, sample_weight: Data, previous: M | None, is_partial: bool
    ) -> Dataset:
        schema = None if previous is None else previous.schema
        return self._create_reader().read_training_data(X, y, sample_weight, schema, is_partial)

    def _get_model(self) -> M:
        if (model := self._model) is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return model

    def _commit_model(self, model: M) -> None:
        self._model = model
        self.__dict__.pop("n_features_in_", None)
        self.__dict__.pop("feature_names_in_", None)

    def _extend_schema(self, previous: M | None, dataset: Dataset) -> FeatureSchema:
        if previous is not None:
            return previous.schema.merge(dataset.schema, type(self).__name__)
        if dataset.schema.integer_ranges:
            check_integer_ranges(dataset.schema.integer_ranges)
        return dataset.schema

    def _create_executor(
        self,
        X: Data,
        y: Data,
        sample_weight: Data,
        previous: M | None,
        columns: dict[str, Data] | None = None,
        encode: Encode | None = None,
    ) -> Executor:
        """`columns` are groups and offsets. `encode` converts y and sample_weight."""
        if is_dask(X):
            inputs = PairedPartitions(X, y, sample_weight, **columns or {})
            schema = None if previous is None else previous.schema
            return DaskExecutor(
                inputs, self._create_reader(), encode, schema, self.backend, self.n_jobs
            )
        backend = get_backend(self.backend, self.n_jobs)
        if encode:
            y, sample_weight = encode(y, sample_weight)
        dataset = self._read_dataset(X, y, sample_weight, previous, False)
        return LocalExecutor(backend, attach_columns(dataset, X, columns) if columns else dataset)

    def _prepare_prediction(self, model: M, X: Data) -> tuple[Backend, Dataset]:
        dataset = self._create_reader().read_prediction_data(X, model.schema)
        return get_backend(self.backend, self.n_jobs), dataset

    def _copy_for_workers(self) -> Self:
        """Return a copy that a later fit cannot change, by default with one thread."""
        self._get_model()
        estimator = copy.copy(self)
        estimator.__dict__.update(n_jobs=self.n_jobs or 1, callback=None)
        return estimator

    def _predict_lazily(self, method_name: str, X: Data, offset: Data = None) -> Data:
        return predict_lazily(
            method_name, getattr(self._copy_for_workers(), method_name), X, offset
        )

    def _create_scorer(self, X: Data) -> Scorer:
        estimator = self._copy_for_workers() if is_dask(X) else self
        return Scorer(estimator.predict, estimator._get_model().schema, type(self).__name__)


class Classifier[M: Model](ClassifierMixin, Estimator[M]):
    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the weighted fraction of rows whose labels are all predicted correctly."""
        return self._create_scorer(X).compute_accuracy(X, y, sample_weight)


class Regressor[M: Model](RegressorMixin, Estimator[M]):
    _keeps_column: ClassVar[bool] = False  # whether a y of shape (n, 1) is predicted as (n, 1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Data) -> Data:
        """Return the predictions for an (n, d) table; for a Dask collection, a lazy Dask array."""
        if type(X) is not np.ndarray and is_dask(X):
            return self._predict_lazily("predict", X)
        model = self._get_model()
        return self._reshape_outputs(model, model.predict(*self._prepare_prediction(model, X)))

    def _reshape_outputs(self, model: M, values: Array) -> Array:
        shape = model.schema.target_shape
        return values if shape and (self._keeps_column or shape[0] > 1) else values[:, 0]

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the R² of the predictions, averaged over the outputs."""
        return self._create_scorer(X).compute_r2(X, y, sample_weight)
