"""Plots of predictions against targets."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cgd._data.classes import ClassEncoder
from cgd._data.dataset import Dataset
from cgd._data.frames import check_row_order
from cgd._data.labels import read_labels
from cgd._data.reading import create_row_count_error, validate_dataset
from cgd._data.schema import FeatureSchema
from cgd._types import Array, Data
from cgd.plot._axes import add_legend, get_axes, label_axes

MAX_POINTS = 20_000  # in a scatter plot; more points only overlap
MAX_BINS = 20
CURVE_MARGIN = 0.25  # fraction of the range of y by which a fitted curve may extend the y axis


def _has_encoding(model: Any) -> bool:
    return bool(getattr(getattr(model, "_model", None), "schema", FeatureSchema(0)).encoding)


def _sample_predictions(model: Any, X: Data, y: Data) -> tuple[Dataset, Array, Array, Array]:
    """Return the dataset, the rows to draw, and their targets and predictions."""
    if np.ndim(X) == 2 and _has_encoding(model):
        predicted = model.predict(X)
        # The model reads such a table itself. Two placeholder columns select the scatter plot.
        dataset = validate_dataset(np.zeros((len(predicted), 2)), y, None)
        check_row_order(X=X, y=y)
    else:
        dataset = validate_dataset(X, y, None, accepts_1d=True)
        predicted = model.predict(X if np.ndim(X) == 2 else dataset.X.array)
    dataset.check_finite()
    rows = dataset.sample_row_indices(MAX_POINTS)
    return (
        dataset,
        rows,
        dataset.targets[rows],
        np.reshape(predicted, (dataset.row_count, -1))[rows],
    )


def _draw_points(ax: Any, x: Array, y: Array, color: Any = None) -> Any:
    alpha = float(np.clip(500 / len(x), 0.15, 0.7))
    return ax.scatter(x, y, s=12, color=color, alpha=alpha, linewidths=0)


def _draw_output_points(ax: Any, x: Array, y: Array) -> list[Any]:
    return [_draw_points(ax, *pair) for pair in zip(x.T, y.T, strict=True)]


def _draw_curves(ax: Any, grid: Array, curves: Array, x: Array, y: Array) -> list[Any]:
    """Draw a curve and its points for each column of `y`, with axis limits that follow `y`."""
    data_limits = ax.dataLim.frozen()
    lines = ax.plot(grid, curves)
    ax.dataLim.set(data_limits)
    margin = CURVE_MARGIN * (np.ptp(y) or np.abs(y).max() or 1)
    # The limits always include the point of the curves that is nearest to the range of y.
    lower, upper = min(y.min() - margin, curves.max()), max(y.max() + margin, curves.min())
    visible_range = np.clip([curves.min(), curves.max()], lower, upper)
    ax.update_datalim(np.column_stack([grid[[0, -1], 0], visible_range]))
    for line, target in zip(lines, y.T, strict=True):
        points = np.column_stack([x, target])
        if not any(np.array_equal(points, drawn.get_offsets()) for drawn in ax.collections):
            is_only_dataset = len(lines) == 1 and not ax.collections
            _draw_points(ax, x, target, "dimgrey" if is_only_dataset else line.get_color())
    return lines


def _get_target_name(y: Data) -> object:
    if hasattr(y, "columns"):
        return y.columns[0] if len(y.columns) == 1 and isinstance(y.columns[0], str) else "y"
    return getattr(y, "name", None) or "y"


def _predict_classes(model: Any, X: Data, y: Data) -> tuple[list[str], Array, Array]:
    """Return the classes to draw (of two, the second), their indicators and probabilities."""
    check_row_order(X=X, y=y)
    probabilities, classes, labels = model.predict_proba(X), model.classes_, read_labels(y)
    if len(labels) != len(probabilities):
        raise create_row_count_error("y", len(probabilities), len(labels))
    if labels.ndim == 2:
        return list(map(str, classes)), labels, probabilities
    encoded = np.arange(len(classes) == 2, len(classes))
    indicators = ClassEncoder(classes, None, encoded).encode(labels, None)[0]
    return list(map(str, classes[encoded])), indicators, probabilities[:, encoded]


def _draw_bins(ax: Any, probabilities: Array, values: Array) -> list[Any]:
    """Draw the mean of each class's `values`, in bins of equally many rows by its probability."""
    lines, bin_count = [], int(np.clip(np.sqrt(len(values)) / 3, 2, MAX_BINS))
    for p, column in zip(probabilities.T, values.T, strict=True):
        indices = np.quantile(p, np.arange(1, bin_count) / bin_count).searchsorted(p)
        bins = [np.flatnonzero(indices == i) for i in np.unique(indices)]  # ties share a bin
        x, means, errors = np.transpose(
            [(p[r].mean(), column[r].mean(), column[r].std() / len(r) ** 0.5) for r in bins]
        )
        lines += ax.plot(x, means, "o-", markersize=4)
        ax.vlines(x, means - 2 * errors, means + 2 * errors, color=lines[-1].get_color())
    return lines


def _draw_classifier_fit(model: Any, X: Data, y: Data, ax: Any, label: str | None) -> Any:
    (names, indicators, probabilities), ax = _predict_classes(model, X, y), get_axes(ax)
    if model.n_features_in_ == 1 and not _has_encoding(model):
        dataset = validate_dataset(X, indicators, None)
        x, rows = dataset.X.to_dense(), dataset.sample_row_indices(MAX_POINTS)
        grid = np.linspace(x.min(), x.max(), 400)[:, None]
        curves = _predict_unnamed(model.predict_proba, grid)[:, -len(names) :]
        lines = _draw_curves(ax, grid, curves, x[rows, 0], indicators[rows])
        subject = f" of {names[0]}" * (len(names) == 1)
        label_axes(ax, (dataset.schema.column_labels or ["x"])[0], f"probability{subject}")
    else:
        lines = _draw_bins(ax, probabilities, indicators)
        ax.plot(*[[0, probabilities.max()]] * 2, color="black", linewidth=1)
        label_axes(ax, "predicted probability", "observed frequency")
    labels = [name if label is None else f"{label}, {name}" for name in names]
    add_legend(ax, lines, labels if len(names) > 1 else None if label is None else [label])
    return ax


def fit(model: Any, X: Data, y: Data, ax: Any = None, *, label: str | None = None) -> Any:
    """The fitted curve over the points for one feature; otherwise predicted against actual.

    A classifier gets its probability curve for one feature, and otherwise its calibration curve.
    Each call on the same `ax` takes the next color, and adds its `label` to the legend.
    """
    if hasattr(model, "predict_proba"):
        return _draw_classifier_fit(model, X, y, ax, label)
    dataset, rows, actual, predicted = _sample_predictions(model, X, y)
    ax, name = get_axes(ax), _get_target_name(y)
    if dataset.column_count > 1:
        artists = _draw_output_points(ax, actual, predicted)
        ax.plot(*[[actual.min(), actual.max()]] * 2, color="black", linewidth=1)
        label_axes(ax, f"actual {name}", f"predicted {name}")
    else:
        x = dataset.X.to_dense()
        grid = np.linspace(x.min(), x.max(), 400)[:, None]
        artists = _draw_curves(ax, grid, _predict_unnamed(model.predict, grid), x[rows, 0], actual)
        label_axes(
            ax,
            dataset.schema.column_labels[0]
            if dataset.schema.column_labels
            else getattr(X, "name", None) or "x",
            name,
        )
    if label is not None:
        labels = [f"{label}, output {k}" for k in range(len(artists))]
        add_legend(ax, artists, labels if len(artists) > 1 else [label])
    return ax


def _predict_unnamed(predict: Callable[[Array], Array], X: Array) -> Array:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return predict(X)


def residuals(model: Any, X: Data, y: Data, ax: Any = None) -> Any:
    """Actual minus predicted, against predicted. A classifier's are averaged in bins."""
    if hasattr(model, "predict_proba"):
        (names, actual, predicted), ax = _predict_classes(model, X, y), get_axes(ax)
        lines = _draw_bins(ax, predicted, actual - predicted)
        add_legend(ax, lines, names if len(names) > 1 else None)
        label_axes(ax, "predicted probability", "mean residual")
    else:
        (_, _, actual, predicted), ax = _sample_predictions(model, X, y), get_axes(ax)
        _draw_output_points(ax, predicted, actual - predicted)
        label_axes(ax, f"predicted {_get_target_name(y)}", "residual")
    ax.axhline(0, color="black", linewidth=1)
    return ax
