"""The figures of `summary()`, from a fitted model."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from cgd._data.coefficients import order_for_users
from cgd._data.schema import FeatureSchema
from cgd._losses import HuberLoss
from cgd._models.glm import GLMModel, SoftmaxErrors
from cgd._models.inference import Inference
from cgd._models.linear import LeastSquaresModel
from cgd._report import Report, compute_f_statistic, format_number
from cgd._types import Array
from cgd._validation import validate_float

LEAST_SQUARES_FIELDS = "r_squared", "adjusted_r_squared", "f_statistic", "log_likelihood"


def _create_row_layout(
    schema: FeatureSchema, names: list[str], width: int, has_intercept: bool
) -> tuple[Array, dict[str, Any]]:
    """Return the model's coefficient for each row of the table, and the fields that name them."""
    encoding, layout = schema.encoding, dict[str, Any](names=["intercept"] * has_intercept + names)
    order = order_for_users(np.arange(width), encoding)
    order = np.roll(order, 1) if has_intercept else order[:-1]
    if encoding and encoding.levels:
        indices = np.zeros(width, np.intp)
        indices[order] = np.arange(len(order))
        rows, columns = indices[-1 - encoding.level_count :].tolist(), schema.get_input_names()
        layout["references"] = [rows[start] for start in encoding.get_references(has_intercept)]
        layout["level_ranges"] = [
            (columns[j], rows[start], rows[start] + size)
            for j, start, size, is_complete in encoding.groups
            if is_complete
        ]
    return order, layout


def create_report(
    model: LeastSquaresModel, level: float, inference: Inference | None = None
) -> Report:
    inference, solution = inference or model.get_inference(), model.solution
    summary = inference.total_summary
    degrees = inference.degrees_of_freedom
    has_intercept = inference.has_intercept
    n = summary.row_count
    squares = inference.residual_sum_of_squares
    names = model.format_term_names()
    order, layout = _create_row_layout(
        model.schema, names, solution.coefficients.shape[1], has_intercept
    )
    coef, stderr = solution.coefficients[:, order], inference.compute_standard_errors()[:, order]
    half_width = inference.compute_quantile(level) * stderr
    totals = summary.compute_column_norms()[summary.term_count :] ** 2
    has_constant = inference.spans_constant()
    if has_constant and summary.target_sum_of_squares is not None:
        totals = summary.target_sum_of_squares.copy()
        means = np.asarray(summary.uncentered_means)[-len(totals) :]
        totals[totals <= summary.total_weight * (summary.relative_error * means) ** 2] = 0
    totals[totals == 0] = np.nan
    with np.errstate(all="ignore"):
        t = np.where(stderr > 0, coef / stderr, np.nan)
        log_variance = np.log(2 * np.pi * squares / n)
    model_degrees = n - has_constant - degrees
    arrays = {
        "coef": coef,
        "stderr": stderr,
        "t": t,
        "p": 2 * stdtr(inference.t_degrees, -np.abs(t)),
        "lower": coef - half_width,
        "upper": coef + half_width,
        "r_squared": 1 - squares / totals,
        "adjusted_r_squared": 1 - inference.variance / totals * (n - has_constant),
        "residual_stderr": np.sqrt(inference.variance),
        "f_statistic": compute_f_statistic(totals - squares, squares, model_degrees, degrees),
        "log_likelihood": (summary.log_weight_sum - n * (log_variance + 1)) / 2,
    }
    notes = inference.get_notes()
    if inference.robust:
        terms = solution.get_evaluated_coefficients()
        arrays["f_statistic"] = inference.compute_wald_statistic(terms)
        notes = inference.robust.notes + notes
        if np.isnan(arrays["f_statistic"]).any():
            notes.append(
                "f_statistic is NaN: a robust one needs only numeric columns, and a covariance "
                "of full rank."
            )
    return Report(
        level=level,
        rows=n,
        rank=inference.model_rank,
        degrees_of_freedom=inference.t_degrees,
        dependent=[
            layout["names"][j] for j in np.flatnonzero(inference.find_undetermined()[order])
        ],
        has_intercept=has_intercept,
        covariance=model.covariance,
        notes=notes,
        **layout,
        has_constant=has_constant,
        **{
            name: values if model.schema.target_shape else values[0]
            for name, values in arrays.items()
        },
    )


def compute_glm_errors(model: GLMModel) -> Array:
    errors = model.get_statistics().errors
    if isinstance(errors, SoftmaxErrors):
        return errors.standard_errors
    return model.working_inference.compute_standard_errors()


def _create_softmax_report(
    errors: SoftmaxErrors, order: Array, has_intercept: bool, fields: dict[str, Any]
) -> Report:
    note = f"Standard errors are heteroskedasticity-consistent ({errors.covariance})."
    return Report(
        **fields,
        residual_stderr=1.0,
        rows=errors.row_count,
        rank=errors.rank - has_intercept,
        degrees_of_freedom=errors.row_count - errors.rank,
        dependent=[fields["names"][j] for j in np.flatnonzero(errors.is_undetermined[order])],
        has_intercept=has_intercept,
        has_constant=has_intercept,
        covariance=errors.covariance,
        notes=[note] * (errors.covariance != "classical"),
    )


def create_glm_report(model: GLMModel, level: float) -> Report:
    has_intercept, errors, _, _ = model.get_statistics()
    level, schema = validate_float("level", level, is_positive=True, below=1), model.schema
    order, fields = _create_row_layout(
        schema, schema.format_term_names(), model.coefficients.shape[1], has_intercept
    )
    coef = model.coefficients[:, order]
    if isinstance(errors, SoftmaxErrors):
        coef, stderr = coef[1:] - coef[0], errors.contrast_errors[:, order]
    else:
        coef, stderr = coef[0], compute_glm_errors(model)[0, order]
    with np.errstate(all="ignore"):
        z, half_width = np.where(stderr > 0, coef / stderr, np.nan), ndtri((1 + level) / 2) * stderr
    fields |= {"coef": coef, "stderr": stderr, "t": z, "p": 2 * ndtr(-np.abs(z)), "level": level}
    fields |= {"lower": coef - half_width, "upper": coef + half_width}
    fields |= dict.fromkeys(LEAST_SQUARES_FIELDS, math.nan)
    if isinstance(errors, SoftmaxErrors):
        return _add_titles(_create_softmax_report(errors, order, has_intercept, fields), model)
    inference = model.working_inference
    fields["notes"] = (inference.robust.notes if inference.robust else []) + inference.get_notes()
    fields["residual_stderr"] = math.sqrt(inference.variance[0])
    return _add_titles(replace(create_report(errors, level, inference), **fields), model)


def _add_titles(report: Report, model: GLMModel) -> Report:
    _, _, has_unit_dispersion, likelihood = model.get_statistics()
    notes, (loss, classes, _, scale) = list(report.notes), model.task
    if report.covariance == "classical":
        basis = "from the expected information" if likelihood else "for errors of one distribution"
        notes.insert(0, f"Standard errors are classical, {basis}.")
    if likelihood is None:
        is_huber = isinstance(loss, HuberLoss)
        title = f"Huber loss, scale {scale:.6g}" if is_huber else f"Quantile {loss.parameter:g}"
        return replace(report, titles=[title], notes=notes)
    report = replace(report, **likelihood._asdict())
    if math.isnan(likelihood.log_likelihood):
        notes.append("The AIC is undefined: the likelihood of this fit has no closed form.")
    statistics = {
        "Deviance": likelihood.deviance,
        "null deviance": likelihood.null_deviance,
        "AIC": report.aic,
    }
    statistics |= {} if has_unit_dispersion else {"dispersion": report.residual_stderr**2}
    title = ", ".join(
        f"{name} {format_number(float(value), 6)}" for name, value in statistics.items()
    )
    if classes is None:
        return replace(report, titles=[title], notes=notes)
    first, *others = classes.tolist()
    titles = [f"Log odds of {label!r} against {first!r}" for label in others]
    return replace(report, titles=[f"{title}. {titles[0]}", *titles[1:]], notes=notes)
