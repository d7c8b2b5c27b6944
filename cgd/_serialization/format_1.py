"""The migration from format 1 to format 2."""

import math

import numpy as np

from cgd._data.basis import create_monomials
from cgd._reductions.qr.summary import update_qr_factor
from cgd._serialization.records import State, create_record

# Each format-1 record's keys, in the order of the format-2 keys.
FORMAT_1_KEYS = {
    "transform": "shift scale",
    "moments": "rows cells weight mean variance low high presence -",
    "sgd_state": "model velocity summed steps mass",
    "history": "seed losses held_out_losses rows mean_weight largest_call concentration unit "
    "factor best stale_epochs converged",
}
FORMAT_1_LOSSES = {
    "squared": "squared_error",
    "binary": "binary_log_loss",
    "quadratic": "sigmoid_squared_error",
    "softmax": "multinomial_log_loss",
}


def migrate_format_1(state: State) -> None:
    names = state.pop("_names", None)
    if "coef" in state:  # a Fit
        curve, coef = state.pop("_curve"), state["coef"]
        d = curve["basis"]["monomials"][0] if curve else coef.shape[-1]
        state["_schema"] = create_record(
            "schema", d, names, bool(names), coef.shape[:-1], None, None, None
        )
        state["_solution"] = curve and _migrate_solution({"raw": None, "curve": curve})
    elif model := state.get("_model"):
        state.pop("feature_names_in_", None)
        shapes = state.pop("n_features_in_"), names, bool(names), state.pop("_target_shape")
        state["_model"] = _migrate_model(create_record("schema", *shapes, None, None, None), model)


def _migrate_model(schema: State, model: State) -> State:
    fields: tuple[object, ...]
    if "solved" in model:
        summary, options = model["summary"], (model["l2"], model["backend"])
        fields = summary and _migrate_summary(summary), *options, _migrate_solution(model["solved"])
        return create_record("least_squares", schema, *fields, "classical", None, None, False, None)
    history = _rename_keys("history", model["progress"])
    moments = _rename_keys("moments", model["moments"])
    state, reservoir = model["state"], create_record("reservoir", False)
    if "raw" in model:
        steps = _rename_keys("sgd_state", state), _rename_keys("transform", model["scaling"])
        fields = model["raw"], history, moments, *steps, None, reservoir
        fields += (create_record("task", "squared_error", 0.0, None, False, None),)
        return create_record("gradient_descent", schema, *fields)
    sizes, activation, loss = model["shape"]
    task = create_record(
        "task", FORMAT_1_LOSSES[loss], 0.0, model["classes"], model["multilabel"], None
    )
    scaler = create_record(
        "scaler", *(_rename_keys("transform", part) for part in model["units"]), False
    )
    optimizer = [state[key] for key in ("parameters", "velocity", "energy", "steps")]
    fields = sizes, activation, *optimizer, scaler, moments, history, 0.0, reservoir
    return create_record("mlp", schema, task, *fields)


def _rename_keys(name: str, record: State | None) -> State | None:
    """A key that format 1 lacks is written as "-", and gets None."""
    keys = FORMAT_1_KEYS[name].split()
    return record and create_record(name, *(None if key == "-" else record[key] for key in keys))


def _migrate_basis(basis: State) -> State:
    return create_record("basis", *basis["monomials"], basis["centre"], basis["scale"])


def _migrate_solution(solution: State) -> State:
    curve = solution["curve"]
    polynomial = (_migrate_basis(curve["basis"]), curve["model"]) if curve else (None, None)
    statistics = solution.get("squares"), solution.get("rank")
    return create_record("solution", solution["raw"], *polynomial, *statistics)


def _migrate_summary(summary: State) -> State:
    """Format 1 has a row of the factor for each output, and no sum of log weights."""
    factor, row_count, weight = summary["factor"], summary["rows"], summary["weight"]
    term_count = create_monomials(*summary["basis"]["monomials"]).count
    if factor.shape[1] > term_count + 1:
        factor = update_qr_factor(factor[:0], np.array(factor), term_count)
    fields = summary["centred"], row_count, weight, summary["means"], factor, summary["error"]
    log_sum = 0.0 if weight == row_count else math.nan
    return create_record(
        "summary", _migrate_basis(summary["basis"]), *fields, None, log_sum, None, None
    )
