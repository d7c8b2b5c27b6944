"""Networks as scikit-learn estimators."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
from sklearn.utils import Tags

from cgd._backends import get_backend
from cgd._backends.mlp_layout import MLPLayout
from cgd._data.classes import ClassEncoder, read_label_codes, resolve_class_weight
from cgd._data.frames import check_row_order, get_column_labels, is_dask
from cgd._data.labels import read_labels
from cgd._data.schema import encode_labels
from cgd._estimators.base import Classifier, Regressor, synchronized
from cgd._estimators.classification import find_class_weights, resolve_stream_classes
from cgd._estimators.iterative import Auto, IterativeEstimator
from cgd._estimators.parameters import RegressionLossMixin
from cgd._losses import create_loss
from cgd._models.mlp import MLPModel
from cgd._models.task import Task
from cgd._reductions.executor import Encode, Executor, LocalExecutor
from cgd._training.mlp import MLPOptions, fit_mlp, prepare_local_rows
from cgd._training.mlp_cluster import prepare_partitions
from cgd._types import Array, Data
from cgd._validation import (
    is_auto,
    raise_invalid_parameter,
    validate_boolean,
    validate_choice,
    validate_float,
    validate_integer,
)

ACTIVATIONS = "relu", "sigmoid", "logistic", "tanh", "identity"


def _encode_indicators(y: Data, sample_weight: Data) -> tuple[Array, Data]:
    return read_labels(y), sample_weight


def _check_not_dask(X: Data) -> None:
    if is_dask(X):
        raise ValueError("partial_fit takes rows in memory. Pass a Dask collection to fit.")


@dataclass(eq=False, repr=False)
class BaseMLP(IterativeEstimator[MLPModel]):
    hidden_layer_sizes: Sequence[int] | int = (100,)
    _: KW_ONLY
    activation: Literal["relu", "sigmoid", "logistic", "tanh", "identity"] = "relu"
    solver: Literal["adam", "sgd"] = "adam"
    l2: float | Auto = "auto"
    standardize: bool | Auto = "auto"

    @property
    def coefs_(self) -> list[Array]:
        return [layer[:-1] for layer in self._get_model().unscale_layers()]

    @property
    def intercepts_(self) -> list[Array]:
        return [layer[-1] for layer in self._get_model().unscale_layers()]

    def _read_rows(
        self,
        X: Data,
        y: Data,
        sample_weight: Data,
        is_partial_fit: bool,
        encode: Encode | None = None,
    ) -> Executor:
        if not is_partial_fit:
            return self._create_executor(
                X, y, sample_weight, self._get_previous_model(False), None, encode
            )
        _check_not_dask(X)
        y, sample_weight = encode(y, sample_weight) if encode else (y, sample_weight)
        dataset = self._read_dataset(X, y, sample_weight, self._model, is_partial=True)
        return LocalExecutor(get_backend(self.backend, self.n_jobs), dataset)

    def _fit_rows(
        self,
        executor: Executor,
        task: Task,
        is_partial_fit: bool,
        coefs: Data = None,
        intercepts: Data = None,
    ) -> Self:
        dataset = executor.dataset
        context, hidden = self._create_context(dataset, is_partial_fit), self.hidden_layer_sizes
        sizes = [
            validate_integer("hidden_layer_sizes", n)
            for n in (hidden if np.iterable(hidden) else [hidden])
        ]
        activation = validate_choice("activation", self.activation, ACTIVATIONS)
        activation = "sigmoid" if activation == "logistic" else activation
        options = MLPOptions(
            task,
            MLPLayout((dataset.column_count, *sizes, dataset.output_count), activation),
            validate_choice("solver", self.solver, ("adam", "sgd")) == "adam",
            None if is_auto(self.l2) else validate_float("l2", self.l2),
            is_auto(self.standardize) or validate_boolean("standardize", self.standardize),
            None if coefs is None and intercepts is None else (coefs, intercepts),
        )
        prepare = (
            prepare_local_rows
            if executor.is_local
            else functools.partial(prepare_partitions, executor)
        )
        self._run_training(fit_mlp, context, options, prepare)
        return self


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressionLossMixin, Regressor[MLPModel], BaseMLP):
    """Layers of neurons with a linear output, trained by backpropagation.

    Parameters
    ----------
    hidden_layer_sizes : sequence of int
        Empty for a single layer of neurons.
    activation : {"relu", "sigmoid", "logistic", "tanh", "identity"}
    solver : {"adam", "sgd"}
    loss : {"squared_error", "huber", "quantile", "poisson", "gamma", "tweedie"}
        With `epsilon`, `quantile` and `power`, as for the exact estimators, except that Huber's σ
        is fixed: a robust standard deviation of y, or 1 with ``standardize=False``.
    l2 : "auto" or float
        The penalty is (l2 / 2) ‖weights‖² on the weights as trained, without the biases. "auto"
        grows with the noise and falls with the row count; under early_stopping="auto" it includes
        a group lasso on the inputs. It is 0 for a numeric rate, unscaled inputs and `partial_fit`.
    standardize : "auto" or bool
        "auto" and True center and scale the inputs and the targets. Of sparse input, only the
        mostly stored columns are centered. With the automatic rate, a row with an extreme input
        value is excluded from the scaling, and its weight is reduced.
    momentum : "auto" or float in [0, 1)
        For Adam, the decay of its first moment.
    tol : float or None
        Progress is a decrease in cost of this fraction of a constant's. None runs every epoch.
    n_iter_no_change : "auto" or int
        Epochs without progress after which the adaptive rate is cut, or the run stops. "auto" is
        5, or as many as make 250 steps.
    early_stopping : "auto" or bool
        True holds out `validation_fraction` of the rows and keeps the weights that do best on
        them. "auto" holds out up to 20% of a small data set, validates an average of the weights,
        and then continues on all rows. It is off with a numeric `learning_rate`, with `tol=None`
        and below 100 rows. `partial_fit` ignores this parameter.
    batch_size, learning_rate, schedule, max_iter, sampling, validation_fraction, warm_start, \
random_state, callback, verbose, categorical_features, handle_missing, handle_unknown, n_jobs, \
backend
        As for `GDRegressor`.

    Attributes
    ----------
    coefs_, intercepts_ : list of arrays
        Each layer's (fan-in, fan-out) weights and its biases, in raw units. They are copies.
    loss_curve_, validation_loss_curve_ : list of float
        The cost in each epoch, on the targets as scaled and without the penalty.
    n_iter_ : int
    converged_ : bool
        Whether training stopped for lack of progress, having done better than a constant.
    """

    @synchronized
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        initial_coefs: Data = None,
        initial_intercepts: Data = None,
    ) -> Self:
        """Fit a table or a Dask collection. Initial weights have the form of `coefs_`."""
        executor, task = self._read_rows(X, y, sample_weight, False), Task(self._validate_loss())
        return self._fit_rows(executor, task, False, initial_coefs, initial_intercepts)

    @synchronized
    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Run one epoch on more rows. At the automatic rate, chunks may come in any order."""
        executor = self._read_rows(X, y, sample_weight, True)
        return self._fit_rows(executor, Task(self._validate_loss()), is_partial_fit=True)


@dataclass(kw_only=True, eq=False, repr=False)
class MLPClassifier(Classifier[MLPModel], BaseMLP):
    """Layers of neurons that predict a label of any type, or several labels at once.

    Parameters
    ----------
    loss : {"cross_entropy", "quadratic"}
        Cross-entropy has one sigmoid output for two classes, one for each label of a multilabel
        target, and otherwise a softmax. "quadratic" has a sigmoid output for each class.
    class_weight : None, "balanced" or dict
        It multiplies `sample_weight`.

    The other parameters and the attributes are those of `MLPRegressor`, and `classes_`.
    """

    loss: Literal["cross_entropy", "quadratic"] = "cross_entropy"
    class_weight: Any = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> Array:
        return np.asarray(self._get_model().task.classes)

    @synchronized
    def fit(
        self,
        X: Data,
        y: Data,
        sample_weight: Data = None,
        *,
        initial_coefs: Data = None,
        initial_intercepts: Data = None,
    ) -> Self:
        """Fit labels of shape (n,), or 0s and 1s of shape (n, labels)."""
        executor, task = self._validate_labeled_data(X, y, sample_weight, None, False)
        return self._fit_rows(executor, task, False, initial_coefs, initial_intercepts)

    @synchronized
    def partial_fit(
        self, X: Data, y: Data, sample_weight: Data = None, *, classes: Data = None
    ) -> Self:
        """Run one epoch on more rows. The first call must list all the `classes` that may come."""
        executor, task = self._validate_labeled_data(X, y, sample_weight, classes, True)
        return self._fit_rows(executor, task, is_partial_fit=True)

    def _validate_labeled_data(
        self, X: Data, y: Data, sample_weight: Data, classes: Data, is_partial_fit: bool
    ) -> tuple[Executor, Task]:
        if is_partial_fit:
            _check_not_dask(X)
        labels = y if is_dask(X) and is_dask(y) else read_labels(y)
        previous = self._get_previous_model(is_partial_fit)
        is_multilabel = labels.ndim == 2 and labels.shape[1] > 1
        if previous and is_multilabel != previous.task.is_multilabel:
            raise ValueError(
                "y cannot change between one label for each row and several under partial_fit or "
                "warm_start=True."
            )
        encode, totals = _encode_indicators, None
        if is_multilabel:
            classes = np.arange(labels.shape[1])
            if self.class_weight is not None:
                raise_invalid_parameter(
                    "class_weight", "None for a multilabel y", self.class_weight
                )
        else:
            previous_classes = previous.task.classes if previous else None
            classes = resolve_stream_classes(classes, previous_classes, is_partial_fit)
            labels = y if is_dask(X) else read_label_codes(labels)
            if not is_partial_fit:
                found = find_class_weights(X, labels, sample_weight)
                classes = found.classes if classes is None else classes
                totals = found.select(classes)
        loss_name = "sigmoid_squared_error"
        if validate_choice("loss", self.loss, ("cross_entropy", "quadratic")) == "cross_entropy":
            is_binary = is_multilabel or len(classes) == 2
            loss_name = "binary_log_loss" if is_binary else "multinomial_log_loss"
        if not is_multilabel:
            class_weights = resolve_class_weight(self.class_weight, classes, totals)
            encoded = np.arange(loss_name == "binary_log_loss", len(classes))
            encode = ClassEncoder(classes, class_weights, encoded).encode
        executor = self._read_rows(X, labels, sample_weight, is_partial_fit, encode)
        if executor.is_local:
            check_row_order(X=X, y=y, sample_weight=sample_weight)
        if target_labels := encode_labels(get_column_labels(y._meta if is_dask(y) else y)):
            schema = executor.dataset.schema._replace(target_labels=target_labels)
            executor.dataset = executor.dataset._replace(schema=schema)
        return executor, Task(create_loss(loss_name), classes, is_multilabel)

    def predict_proba(self, X: Data) -> Data:
        """Return the probability of each of `classes_`. Rows sum to 1, unless y is multilabel."""
        if is_dask(X):
            return self._predict_lazily("predict_proba", X)
        model = self._get_model()
        return model.predict_probabilities(*self._prepare_prediction(model, X))

    def predict_log_proba(self, X: Data) -> Data:
        """Return the logarithm of `predict_proba`, from the logits so that it is finite."""
        if is_dask(X):
            return self._predict_lazily("predict_log_proba", X)
        model = self._get_model()
        return model.predict_log_probabilities(*self._prepare_prediction(model, X))

    def predict(self, X: Data) -> Data:
        """Return each row's most probable class, or for a multilabel y, 0 or 1 for each label."""
        if is_dask(X):
            return self._predict_lazily("predict", X)
        model = self._get_model()
        return model.predict_labels(*self._prepare_prediction(model, X))
