"""The stored form of models: built-in values and arrays, under keys that are all literals here.

A record is a dict of its name and its keys, so private classes and fields can be renamed freely.
A change to CODECS needs a new FORMAT, and a migration from the previous one.
"""

import dataclasses
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cgd._backends.cross_table import CrossTable, convert_to_cross_table
from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import MLPState, SGDState
from cgd._data.basis import Basis, create_monomials
from cgd._data.coefficients import order_for_users
from cgd._data.encoding import Encoding, Imputation, Levels
from cgd._data.schema import FeatureSchema
from cgd._data.transforms import AffineTransform
from cgd._losses import create_loss
from cgd._models.glm import GLMModel, Likelihood, SoftmaxErrors, Statistics
from cgd._models.inference import RobustCovariance
from cgd._models.linear import GradientDescentModel, LeastSquaresModel, LinearModel
from cgd._models.mlp import MLPModel
from cgd._models.scaler import MLPScaler
from cgd._models.sparse_stream import SparseStreamModel
from cgd._models.task import Task
from cgd._penalties import PenaltyOptions
from cgd._reductions.levels import LevelSummary
from cgd._reductions.moments import Moments
from cgd._reductions.qr.packed_gram import PackedGram
from cgd._reductions.qr.summary import QRSummary
from cgd._solvers.direct.solver import LeastSquaresSolution
from cgd._solvers.history import TrainingHistory
from cgd._solvers.reservoir import Reservoir

RECORD_KEY = "cgd_record"

type State = dict[str, Any]


def _get_fields(record: Any) -> Iterable[Any]:
    if isinstance(record, tuple):
        return record
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


class Codec(NamedTuple):
    record_type: type
    keys: str  # separated by spaces, in the order of the values
    get_values: Callable[[Any], Iterable[Any]] = _get_fields
    create: Callable[..., object] | None = None  # if it is not `record_type`


def _get_basis_values(basis: Basis) -> Iterable[Any]:
    terms = basis.monomials
    return terms.column_count, terms.degree, terms.interaction_only, basis.center, basis.scale


def _create_history(seed: int, losses: list[float], validation: list[float], *rest: Any) -> object:
    history = TrainingHistory(seed, array("d", losses), array("d", validation), *rest)
    history.epoch_count, history.validation_count = len(losses), len(validation)
    return history


def _get_least_squares_values(model: LeastSquaresModel) -> Iterable[Any]:
    fields = model.schema, model.summary, model.l2, model.backend_name
    return (
        *fields,
        model.solution,
        model.covariance,
        model.robust,
        model.penalty,
        model.has_forgetting,
        model.get_modified_coefficients(),
    )


def _restore_modifications(model: LinearModel, coefficients: Any) -> LinearModel:
    if coefficients is None:
        return model
    written = order_for_users(coefficients, model.schema.encoding)
    return model.with_attributes(writable_coefficients=written)


def _get_mlp_values(model: MLPModel) -> Iterable[Any]:
    """Layers are stored without the padding of the layout."""
    layout, (*arrays, step_count) = model.layout, _get_fields(model.state)
    layers = [a if a is None else [part.copy() for part in layout.split_layers(a)] for a in arrays]
    return *model[:2], layout.sizes, layout.activation, *layers, step_count, *model[4:]


def _create_mlp(
    schema: FeatureSchema, task: Task, sizes: tuple[int, ...], activation: str, *values: Any
) -> MLPModel:
    layout = MLPLayout(sizes, activation)
    arrays: list[Any] = [
        layers and layout.join_layers(layers, layers[0].dtype) for layers in values[:3]
    ]
    return MLPModel(schema, task, layout, MLPState(*[*arrays, values[3]]), *values[4:])


CODECS = {
    "schema": Codec(
        FeatureSchema,
        "column_count column_labels has_feature_names target_shape target_labels integer_ranges "
        "encoding",
    ),
    "encoding": Codec(Encoding, "kinds levels imputations"),
    "levels": Codec(Levels, "labels weights declared"),
    "imputation": Codec(Imputation, "mean weight has_indicator"),
    "level_summary": Codec(  # skops takes no tuples as keys
        LevelSummary,
        "dense fit_intercept sums column_pairs tables",
        lambda summary: (
            *summary[:3],
            list(summary.tables),
            dict(enumerate(summary.tables.values())),
        ),
        lambda dense, fit_intercept, sums, pairs, tables: LevelSummary(
            dense, fit_intercept, sums, {pair: tables[i] for i, pair in enumerate(pairs)}
        ),
    ),
    "cross_table": Codec(  # with one element for each pair, and not for each row
        CrossTable,
        "indptr indices data column_count",
        lambda table: convert_to_cross_table(table.to_sparse()),
    ),
    "robust_covariance": Codec(RobustCovariance, "variances matrices degrees_of_freedom notes"),
    "transform": Codec(AffineTransform, "shift scale"),
    "scaler": Codec(MLPScaler, "inputs targets has_log_link"),
    "moments": Codec(
        Moments,
        "row_count stored_count total_weight mean variance minimum maximum column_density "
        "nonzero_fraction",
    ),
    "basis": Codec(
        Basis,
        "column_count degree interaction_only center scale",
        _get_basis_values,
        lambda *values: Basis(create_monomials(*values[:3]), *values[3:]),
    ),
    "summary": Codec(
        QRSummary,
        "basis is_centered row_count total_weight means factor relative_error rounding_statistics "
        "log_weight_sum uncentered_means target_sum_of_squares",
    ),
    "packed_gram": Codec(
        PackedGram, "basis is_centered row_count triangle rounding_statistics log_weight_sum"
    ),
    "solution": Codec(
        LeastSquaresSolution, "coefficients basis basis_coefficients residual_sum_of_squares rank"
    ),
    "history": Codec(
        TrainingHistory,
        "seed losses validation_losses row_count mean_weight max_chunk_row_count "
        "inverse_effective_sample_size reference_loss rate_multiplier best_score "
        "epochs_without_improvement has_converged",
        lambda history: (history.seed, *history.get_loss_curves(), *[*_get_fields(history)][3:-2]),
        _create_history,
    ),
    "sgd_state": Codec(SGDState, "coefficients velocity iterate_sum step_count iterate_weight_sum"),
    "reservoir": Codec(  # never the rows
        Reservoir, "is_ordered", lambda r: [r.is_ordered], lambda flag: Reservoir(is_ordered=flag)
    ),
    "task": Codec(
        Task,
        "loss parameter classes is_multilabel scale",
        lambda task: (task.loss.name, task.loss.parameter, *task[1:]),
        lambda name, parameter, *values: Task(create_loss(name, parameter), *values),
    ),
    "penalty": Codec(PenaltyOptions, "l2 standardize l1 is_positive is_path"),
    "likelihood": Codec(Likelihood, "deviance null_deviance log_likelihood"),
    "softmax_errors": Codec(
        SoftmaxErrors, "contrast_errors standard_errors is_undetermined rank row_count covariance"
    ),
    "statistics": Codec(Statistics, "fit_intercept errors has_unit_dispersion likelihood"),
    "glm": Codec(
        GLMModel,
        "schema coefficients iteration_count has_converged statistics task modified_coefficients",
        lambda model: (*_get_fields(model), model.get_modified_coefficients()),
        lambda *values: _restore_modifications(GLMModel(*values[:-1]), values[-1]),
    ),
    "least_squares": Codec(
        LeastSquaresModel,
        "schema summary l2 backend solution covariance robust penalty has_forgetting "
        "modified_coefficients",
        _get_least_squares_values,
        lambda *values: _restore_modifications(LeastSquaresModel(*values[:-1]), values[-1]),
    ),
    "gradient_descent": Codec(
        GradientDescentModel,
        "schema coefficients history moments state transform exact reservoir task",
        lambda model: _get_fields(model.apply_modifications()),
    ),
    "mlp": Codec(
        MLPModel,
        "schema task sizes activation parameters velocity second_moment step_count scaler moments "
        "history outlier_fraction reservoir",
        _get_mlp_values,
        _create_mlp,
    ),
}
RECORD_NAMES = {codec.record_type: name for name, codec in CODECS.items()}
RECORD_NAMES[SparseStreamModel] = "gradient_descent"


def create_record(name: str, *values: object) -> State:
    return {RECORD_KEY: name, **dict(zip(CODECS[name].keys.split(), values, strict=True))}


def encode_value(value: object) -> object:
    if type(value) is dict:
        return {key: encode_value(item) for key, item in value.items()}
    if (name := RECORD_NAMES.get(type(value))) is None:
        return value
    return create_record(name, *map(encode_value, CODECS[name].get_values(value)))


def decode_value(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.array(value)  # it may be an unaligned view of a message or a file
    if type(value) is not dict:
        return value
    if RECORD_KEY not in value:
        return {key: decode_value(item) for key, item in value.items()}
    codec = CODECS[value[RECORD_KEY]]
    values = (decode_value(value[key]) for key in codec.keys.split())
    return (codec.create or codec.record_type)(*values)
