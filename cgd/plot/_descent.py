"""Plots of the course of descent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cgd._data.arrays import read_parameter
from cgd._data.reading import validate_dataset
from cgd._functions.evaluation import gradient, quadratic_cost
from cgd._functions.least_squares import least_squares
from cgd._types import Array, Data
from cgd.plot._axes import Labels, add_legend, create_default_labels, get_axes, label_axes

GRID_SIZE = 81  # odd, or Matplotlib pads a surface's polygons with uninitialized values


def loss_curve(*models: Any, labels: Labels = None, ax: Any = None) -> Any:
    """The cost in each epoch of each `Fit` or estimator, with any validation loss dashed."""
    curves: list[Any] = [
        m.loss_curve if hasattr(m, "loss_curve") else getattr(m, "loss_curve_", None)
        for m in models
    ]
    if not curves or any(curve is None for curve in curves):
        raise ValueError("loss_curve needs a Fit, GD or MLP model; an exact fit has no epochs.")
    ax, lines = get_axes(ax), []
    for model, curve in zip(models, curves, strict=True):
        epochs = np.arange(1, len(curve) + 1)
        lines += ax.plot(epochs, curve, marker="." if len(curve) <= 30 else None)
        if validation_curve := getattr(model, "validation_loss_curve_", None):
            ax.plot(
                epochs[-len(validation_curve) :],
                validation_curve,
                "--",
                color=lines[-1].get_color(),
            )
    values = np.concatenate(
        [line.get_xydata()[:, 1] for line in ax.lines if line.get_transform() is ax.transData]
    )
    values = values[np.isfinite(values) & (values > 0)]
    if len(values) and 10 * values.min() < values.max():
        ax.set_yscale("log")
    ax.xaxis.get_major_locator().set_params(integer=True)
    label_axes(ax, "epoch", "cost")
    add_legend(ax, lines, create_default_labels(ax, models) if labels is None else labels)
    return ax


def _draw_surface(
    f: Callable[[Array], Any],
    paths: list[Array],
    extra_points: list[Array],
    names: Sequence[object],
    labels: Labels,
    ax: Any,
) -> Any:
    points = np.concatenate([*paths, *extra_points])
    lower, upper = points.min(axis=0), points.max(axis=0)
    margin = 0.2 * np.where(upper > lower, upper - lower, (upper - lower).max() or 1)
    ticks = np.linspace(lower - margin, upper + margin, GRID_SIZE).T
    ax, style = get_axes(ax), {"marker": "o", "markersize": 3, "linewidth": 1.2}

    def evaluate_points(points: Array) -> Array:
        return np.array([f(point) for point in points], float).reshape(len(points))

    if len(ticks) == 1:
        ax.plot(ticks[0], evaluate_points(ticks.T), color="grey")
        lines = [ax.plot(path[:, 0], evaluate_points(path), **style)[0] for path in paths]
        label_axes(ax, names[0], names[-1])
    else:
        u, v = np.meshgrid(*ticks)
        z = evaluate_points(np.column_stack([u.ravel(), v.ravel()])).reshape(u.shape)
        if ax.name == "3d":
            ax.plot_surface(u, v, z, cmap="viridis", alpha=0.45, linewidth=0)
            lines = [
                ax.plot(*path.T, evaluate_points(path), zorder=3, **style)[0] for path in paths
            ]
            ax.set_zlabel(names[-1])
        else:
            # Quantile levels resolve both the minimum and the steep regions.
            levels = np.unique(np.nanquantile(z, np.linspace(0.04, 1, 14) ** 2))
            ax.contour(u, v, z, levels, colors="grey", linewidths=0.6, linestyles="solid")
            lines = [
                ax.plot(*path.T, **style | ({"marker": ""} if len(path) > 200 else {}))[0]
                for path in paths
            ]
        label_axes(ax, *names[:2])
    add_legend(ax, lines, labels)
    return ax


def surface(f: Callable[[Any], Any], *paths: Data, labels: Labels = None, ax: Any = None) -> Any:
    """Paths from `minimize` over the contours of f(v), or over its surface if the axes are 3-D."""
    arrays = [read_parameter(path, "path") for path in paths]
    shape = arrays[0].shape[1:] if arrays else (2,)
    if shape not in ((), (1,), (2,)) or any(path.shape[1:] != shape for path in arrays):
        raise ValueError(
            "surface draws a function of one or two variables; each path must be (steps, 1 or 2)."
        )
    arrays = [path.reshape(len(path), -1) for path in arrays]
    extra_points = [] if arrays else [np.array([[-1.0, -1], [1, 1]])]
    names = ["v₁", "v₂", "f(v)"] if shape == (2,) else ["v", "f(v)"]
    return _draw_surface(lambda v: f(v.reshape(shape)), arrays, extra_points, names, labels, ax)


def descent(X: Data, y: Data, *fits: Any, labels: Labels = None, ax: Any = None) -> Any:
    """The paths of fits made with `keep_path`, over the cost of a model with two weights.

    These are a slope and an intercept for one feature, or two slopes at the first fit's intercept.
    """
    dataset = validate_dataset(X, y, None, accepts_1d=True)
    if dataset.column_count > 2 or dataset.output_count != 1:
        raise ValueError(
            "descent draws two weights, so it needs one or two features and one output, but X has "
            f"{dataset.column_count} features and y has {dataset.output_count} outputs."
        )
    if any(getattr(run, "coef_path", None) is None for run in fits):
        raise ValueError("descent needs fits that were made with keep_path='epoch' or 'step'.")
    if any(run.coef_path[0].size != dataset.column_count for run in fits):
        raise ValueError(
            f"descent needs fits with one output and X's {dataset.column_count} features."
        )
    paths = [
        np.column_stack([run.coef_path.reshape(-1, dataset.column_count), run.intercept_path])
        for run in fits
    ]
    if dataset.column_count == 2 and any(np.ptp(path[:, 2]) for path in paths):
        raise ValueError(
            "Two features and an intercept are three weights. Fit with fit_intercept=False."
        )
    intercept = float(paths[0][0, 2]) if fits and dataset.column_count == 2 else 0.0
    X, y = dataset.X.array, dataset.targets[:, 0] - intercept
    optimum = least_squares(X, y, fit_intercept=dataset.column_count == 1)
    minimizer = np.append(optimum.coef, [optimum.intercept])[:2]

    def split_point(v: Array) -> tuple[Array, float]:
        return (v[:1], v[1]) if dataset.column_count == 1 else (v, 0.0)

    # The cost is quadratic, so a few passes determine it everywhere.
    minimum = quadratic_cost(X, y, *split_point(minimizer))
    hessian = (
        np.array([np.hstack(gradient(X, 0 * y, *split_point(e)))[:2] for e in np.eye(2)])
        / dataset.row_count
    )
    ax = get_axes(ax)
    names = [
        f"weight of {name}"
        for name in dataset.schema.column_labels or ("x0", "x1")[: dataset.column_count]
    ]
    _draw_surface(
        lambda v: minimum + (v - minimizer) @ hessian @ (v - minimizer) / 2,
        [path[:, :2] for path in paths],
        [minimizer[None]],
        [*[*names, "intercept"][:2], "cost"],
        create_default_labels(ax, fits) if labels is None else labels,
        ax,
    )
    ax.plot(*minimizer, *[minimum] * (ax.name == "3d"), "k*", markersize=10, zorder=4)
    return ax
