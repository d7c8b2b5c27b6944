"""What the classifiers share: their classes, and a linear model's predictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cgd._data.classes import (
    ClassEncoder,
    ClassWeights,
    read_label_codes,
    resolve_class_weight,
    sum_class_weights,
)
from cgd._data.frames import check_row_order, is_dask
from cgd._data.labels import find_classes, read_labels
from cgd._estimators.base import Classifier
from cgd._estimators.linear import LinearEstimator
from cgd._losses import BINARY_LOG_LOSS, MULTINOMIAL_LOG_LOSS, sigmoid
from cgd._models.linear import LinearModel
from cgd._models.task import Task
from cgd._reductions.scores import reduce_rows
from cgd._types import Array, Data
from cgd._validation import raise_invalid_parameter


def find_class_weights(X: Data, y: Data, sample_weight: Data) -> ClassWeights:
    # X is read only if the rows of y and of sample_weight must be paired by it.
    is_local = not (is_dask(y) or is_dask(sample_weight))
    rows = y if is_local or (is_dask(X) and sample_weight is None) else X
    found = reduce_rows(sum_class_weights, ClassWeights.merge, rows, y, sample_weight)
    if found is None:
        raise ValueError("X has 0 sample(s) while a minimum of 1 is required.")
    return found


def resolve_stream_classes(
    classes: Data, previous: Array | None, is_partial_fit: bool
) -> Array | None:
    """Return the classes that an earlier call or the `classes` argument has fixed."""
    if classes is not None:
        classes = find_classes(read_labels(list(classes) if isinstance(classes, set) else classes))
    if previous is None:
        if is_partial_fit and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return classes
    if classes is not None and not np.array_equal(classes, previous):
        raise_invalid_parameter("classes", f"those of the first call, {previous}", classes)
    return previous


@dataclass(kw_only=True, eq=False, repr=False)
class LinearClassifier[M: LinearModel](Classifier[M], LinearEstimator[M]):
    class_weight: Any = None

    @property
    def classes_(self) -> Array:
        return np.asarray(self._get_model().task.classes)

    def _prepare_labels(
        self, X: Data, y: Data, sample_weight: Data, classes: Array | None, is_partial_fit: bool
    ) -> tuple[Data, ClassEncoder, Task]:
        """Return y for the encoder. Unless `classes` is given, those without weight are dropped."""
        if not is_dask(X):
            check_row_order(X=X, y=y, sample_weight=sample_weight)
            y = read_label_codes(y)
        totals, is_fixed = None, classes is not None
        if not is_partial_fit:
            found = find_class_weights(X, y, sample_weight)
            classes, totals = found if classes is None else (classes, found.select(classes))
        assert classes is not None
        weights = resolve_class_weight(self.class_weight, classes, totals)
        kept = np.arange(len(classes))
        if totals is not None and not is_fixed:
            kept = np.flatnonzero(totals if weights is None else totals * weights)
        if not len(kept):
            raise ValueError("Every sample_weight is zero, so there is nothing to fit.")
        if len(kept) < 2:
            raise ValueError(
                "A classifier needs at least 2 classes of positive weight, but y has only 1 "
                f"class: {classes[kept].tolist()[0]!r}."
            )
        is_binary = len(kept) == 2
        task = Task(BINARY_LOG_LOSS if is_binary else MULTINOMIAL_LOG_LOSS, classes[kept])
        return y, ClassEncoder(classes, weights, kept[is_binary:]), task

    def decision_function(self, X: Data, *, offset: Data = None) -> Data:
        """Return the log odds of the second class, or with more classes, a score for each."""
        if is_dask(X):
            return self._predict_lazily("decision_function", X, offset)
        raw = self._predict_raw(self._get_model(), X, offset)
        return raw[:, 0] if raw.shape[1] == 1 else raw

    def predict_proba(self, X: Data, *, offset: Data = None) -> Data:
        """Return the probability of each of `classes_`."""
        if is_dask(X):
            return self._predict_lazily("predict_proba", X, offset)
        raw = self._predict_raw(model := self._get_model(), X, offset)
        if raw.shape[1] > 1:
            return model.task.loss.apply_inverse_link(raw)
        return sigmoid(np.concatenate([-raw, raw], axis=1))

    def predict_log_proba(self, X: Data, *, offset: Data = None) -> Data:
        """Return the logarithm of `predict_proba`, from the scores so that it is finite."""
        if is_dask(X):
            return self._predict_lazily("predict_log_proba", X, offset)
        model = self._get_model()
        return model.task.compute_log_probabilities(self._predict_raw(model, X, offset))

    def predict(self, X: Data, *, offset: Data = None) -> Data:
        """Return each row's most probable class."""
        if is_dask(X):
            return self._predict_lazily("predict", X, offset)
        model = self._get_model()
        return model.task.select_labels(self._predict_raw(model, X, offset))
