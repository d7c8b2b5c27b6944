"""Plots of a linear model's coefficients, and of their dependence on the penalty."""

import contextlib
from typing import Any

import numpy as np

from cgd._exceptions import NotAvailableError
from cgd._types import Array
from cgd.plot._axes import add_legend, get_axes, label_axes
lazy from cgd._training.search import pool_losses

MAX_COEFFICIENTS = 40
MAX_INTERVAL_RATIO = 1e4  # of its width over the largest coefficient
MAX_PATH_CURVES, MAX_LABELED_CURVES = 300, 10


def coefficients(model: Any, *, level: float = 0.95, ax: Any = None) -> Any:
    """A linear model's coefficients, with confidence intervals where it has them.

    Of more than 40, it shows the numeric columns first, and then the largest effects of levels.
    """
    if not hasattr(type(model), "coef_") and not hasattr(model, "coef_"):
        raise ValueError(f"coefficients needs a linear estimator, not {type(model).__name__}.")
    values, names, bounds = np.atleast_2d(model.coef_), model.get_feature_names_out(), None
    if hasattr(model, "summary"):
        with contextlib.suppress(NotAvailableError):
            report = model.summary(level)
            # A softmax's table has the differences from the first class.
            table = np.array([report.coef, report.lower, report.upper])[..., -len(names) :]
            table = table.reshape(3, -1, len(names))
            values, bounds = table[0], table[1:]
            # A separating column's interval is unbounded, and would hide all the others.
            is_bounded = bounds[1] - bounds[0] < MAX_INTERVAL_RATIO * np.abs(values).max()
            bounds = np.where(is_bounded, bounds, np.nan)
    prefixes = tuple(f"{column}=" for column in model.categories_)
    is_level = [name.startswith(prefixes) for name in names]
    shown = np.sort(np.lexsort((-np.abs(values).max(axis=0), is_level))[:MAX_COEFFICIENTS])
    is_new, ax, lines = ax is None, get_axes(ax), []
    for k, row in enumerate(values):
        positions = np.arange(len(shown)) + 0.6 * ((k + 0.5) / len(values) - 0.5)
        lines += ax.plot(row[shown], positions, "o", markersize=4)
        if bounds is not None:
            ax.hlines(positions, *bounds[:, k, shown], color=lines[-1].get_color())
    ax.axvline(0, color="black", linewidth=1)
    ax.set_yticks(range(len(shown)), names[shown], parse_math=False)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    interval = "" if bounds is None else f", with {100 * level:g}% interval"
    omitted = f"{len(shown)} of {len(names):,} coefficients" * (len(shown) < len(names))
    label_axes(ax, f"coefficient{interval}", omitted)
    outputs = getattr(model, "classes_", [f"output {k}" for k in range(len(lines))])
    if 1 < len(lines) < len(outputs):
        outputs = [f"{label} against {outputs[0]}" for label in outputs]
    add_legend(ax, lines, list(outputs[-len(lines) :]) if len(lines) > 1 else None)
    if is_new:
        ax.figure.set_figheight(max(2.4, 1 + 0.2 * len(shown)))
    return ax


def _draw_penalty_axis(ax: Any, penalties: Array, selected: float | None, quantity: str) -> None:
    if penalties.all():
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=penalties[penalties > 0].min(initial=1))
    if selected is not None:
        ax.axvline(selected, color="black", linestyle="--", linewidth=1)
    label_axes(ax, "penalty" if selected is None else f"penalty ({selected:.3g} chosen)", quantity)


def regularization_path(path_or_search: Any, ax: Any = None) -> Any:
    """Each coefficient, as the penalty scales it, against the penalty. The largest are labeled."""
    path = getattr(path_or_search, "path_", path_or_search)
    if not hasattr(path, "scales"):
        raise ValueError("regularization_path needs a path or a fitted PenaltySearchCV.")
    coef, width = path.coef.reshape(len(path.penalties), -1), len(path.scales)
    coef = coef.tocsc() if (is_sparse := hasattr(coef, "tocsc")) else coef
    scales = np.tile(path.scales, coef.shape[1] // width)
    sizes = abs(coef).sum(axis=0) * scales  # also large for a curve that begins early
    shown = np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), MAX_PATH_CURVES)]
    curves = (coef[:, shown].toarray() if is_sparse else coef[:, shown]) * scales[shown]
    outputs = path.output_names
    is_new, ax, marker = ax is None, get_axes(ax), "." if len(curves) < 10 else None
    ax.plot(path.penalties, curves[:, MAX_LABELED_CURVES:], color="lightgrey", linewidth=0.8)
    lines = ax.plot(path.penalties, curves[:, :MAX_LABELED_CURVES], marker=marker)
    labels = [
        (f"x{j}" if path.feature_names is None else path.feature_names[j])
        + ("" if outputs is None else f", {outputs[k]}")
        for k, j in (divmod(index, width) for index in shown[:MAX_LABELED_CURVES])
    ]
    quantity = "coefficient" if (path.scales == 1).all() else "standardized coefficient"
    _draw_penalty_axis(ax, path.penalties, getattr(path_or_search, "penalty_", None), quantity)
    if labels:
        add_legend(ax, lines, labels)
        ax.get_legend().set_loc("upper left" if is_new else "upper right")
        ax.get_legend().set_bbox_to_anchor((1, 1))
    if is_new:
        ax.figure.set_figwidth(9)
    return ax


def cross_validation(search: Any, ax: Any = None) -> Any:
    """The mean test loss of a search against the penalty, with a band of one standard error."""
    if not hasattr(search, "cv_losses_"):
        raise ValueError("cross_validation needs a fitted PenaltySearchCV.")
    (means, errors), ax = pool_losses(search.cv_losses_, search.fold_weights_), get_axes(ax)
    color = ax.plot(search.penalties_, means, ".-")[0].get_color()
    ax.fill_between(search.penalties_, means - errors, means + errors, color=color, alpha=0.2)
    quantity = "mean test loss" if search.scoring is None else "negated mean test score"
    _draw_penalty_axis(ax, search.penalties_, search.penalty_, quantity)
    return ax
