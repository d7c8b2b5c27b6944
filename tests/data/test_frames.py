"""Frames of mixed dtypes match their one-hot design, or raise an error that names the column."""

import datetime
import io
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support.execution import run_with_tracemalloc
from support.frames import encode_one_hot, make_frame

import cgd
from cgd import GDRegressor, LinearRegression, MLPClassifier, MLPRegressor, PolynomialRegression

X, y = make_frame()
FACTORIES = {
    "closed_form": LinearRegression,
    "polynomial": PolynomialRegression,
    "descent": lambda **options: GDRegressor(tol=1e-12, **options),
    "sgd": lambda **options: GDRegressor(batch_size=8, random_state=0, tol=0.05, **options),
    "network": lambda **options: MLPRegressor(8, random_state=0, max_iter=20, tol=None, **options),
}
parametrize_factories = pytest.mark.parametrize("create", FACTORIES.values(), ids=FACTORIES)


def split_into_chunks(frame, size):
    starts = range(0, len(frame), size)
    return [frame.iloc[start : start + size] for start in starts]


CONVERTERS = {
    "polars": pl.from_pandas,
    "polars_enum": lambda X: (
        pl.from_pandas(X)
        .cast({"grade": pl.String})
        .cast({"grade": pl.Enum(list("xcab")), "sold": pl.Date})
    ),
    "polars_chunks": lambda X: pl.concat(
        map(pl.from_pandas, split_into_chunks(X, 7)), rechunk=False
    ),
    "arrow": pa.Table.from_pandas,
    "arrow_batch": pa.RecordBatch.from_pandas,
    "arrow_chunks": lambda X: pa.concat_tables(
        pa.Table.from_pandas(part.assign(grade=part.grade.cat.remove_unused_categories()))
        for part in split_into_chunks(X, 7)
    ),
    "nullable": lambda X: X.convert_dtypes(),
    "arrow_backed": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda X: X.astype(object),
    "python_strings": lambda X: X.astype({"town": "string[python]"}),
    "unused_category": lambda X: X.assign(grade=X.grade.cat.set_categories(list("zbyac"))),
    "time_zone": lambda X: X.assign(sold=X.sold.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "seconds": lambda X: X.astype({"sold": "M8[s]", "listed": "m8[s]", "rooms": "uint8"}),
    "dates": lambda X: X.assign(sold=X.sold.dt.date),
    "strided": lambda X: X.loc[X.index.repeat(2)].iloc[::2],
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_every_frame_format_matches_one_hot_fit(convert, backend):
    design = encode_one_hot(X).to_numpy()
    expected = LinearRegression().fit(design, y).predict(design)
    model = LinearRegression(backend=backend).fit(convert(X), y)
    assert_allclose(model.predict(convert(X)), expected, atol=1e-9)
    assert_allclose(model.predict(X), expected, atol=1e-9)
    assert_allclose(LinearRegression().fit(X, y).predict(convert(X)), expected, atol=1e-9)


@parametrize_factories
def test_libraries_give_the_same_fit_for_each_estimator(create):
    frame = X.astype({"grade": str})
    model = create().fit(frame, y)
    assert model.score(frame, y) > 0.5
    for other in pl.from_pandas(frame), pa.Table.from_pandas(frame):
        assert_allclose(create().fit(other, y).predict(other), model.predict(frame), atol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(frame), model.predict(frame))


def test_long_chunks_are_read_in_place():
    frame, target = make_frame(9000)
    chunked = pl.concat(map(pl.from_pandas, split_into_chunks(frame, 2500)), rechunk=False)
    for create in FACTORIES.values():
        expected = create().fit(pl.from_pandas(frame), target).predict(frame)
        assert_allclose(create().fit(chunked, target).predict(chunked), expected, atol=1e-7)


def test_feature_names_and_reference_levels_match_one_hot_design():
    model = LinearRegression().fit(X, y)
    assert list(model.get_feature_names_out()) == list(encode_one_hot(X))
    assert model.categories_ == {"town": ["Bath", "Ely", "Hull", "York"], "grade": ["c", "a", "b"]}
    assert_allclose(encode_one_hot(X) @ model.coef_ + model.intercept_, model.predict(X), atol=1e-9)
    assert np.flatnonzero(model.coef_ == 0).tolist() == [1, 6]
    assert np.flatnonzero(np.isnan(model.coef_stderr_)).tolist() == [1, 6]
    model = LinearRegression(fit_intercept=False).fit(X, y)
    assert np.flatnonzero(model.coef_ == 0).tolist() == [6] and model.intercept_ == 0


def test_assigned_coefficients_are_in_the_order_of_the_names():
    model = LinearRegression().fit(X, y)
    model.coef_ = np.arange(12.0)
    expected = encode_one_hot(X) @ np.arange(12.0) + model.intercept_
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), expected)


def test_polynomial_expands_only_numeric_columns():
    frame = X[["area", "town", "rooms"]]
    model = PolynomialRegression().fit(frame, y)
    products = {"area^2": X.area**2, "area rooms": X.area * X.rooms, "rooms^2": X.rooms**2}
    expected = LinearRegression().fit(frame.assign(**products), y)
    assert list(model.get_feature_names_out()) == list(expected.get_feature_names_out())
    assert_allclose(model.coef_, expected.coef_, rtol=1e-7)
    assert_allclose(model.coef_stderr_, expected.coef_stderr_, rtol=1e-7)


@parametrize_factories
def test_unknown_level_gets_the_mean_effect(create):
    model, row = create().fit(X, y), X.iloc[:1]
    with pytest.warns(UserWarning, match="'town'.*'Rye'"):
        actual = model.predict(row.assign(town="Rye"))
    if not isinstance(model, MLPRegressor):
        assert_allclose(
            actual, model.predict(row.iloc[[0] * len(X)].assign(town=X.town.array)).mean()
        )
    assert_allclose(
        model.set_params(handle_unknown="ignore").predict(row.assign(town="Rye")), actual
    )
    with pytest.raises(ValueError, match=r"'town'.*'Rye'"):
        model.set_params(handle_unknown="error").predict(row.assign(town="Rye"))


def test_level_with_zero_weight_is_unknown():
    model = LinearRegression().fit(X, y, X.town != "Ely")
    is_kept = (X.town != "Ely").to_numpy()
    assert_allclose(model.coef_, LinearRegression().fit(X[is_kept], y[is_kept]).coef_)


@parametrize_factories
def test_missing_value_error_names_handle_missing(create):
    with pytest.raises(ValueError, match=r"row 5, column 2 \('rooms'\).*handle_missing='impute'"):
        create().fit(X.assign(rooms=X.rooms.astype("Int64").mask(X.index == 5)), y)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_imputation_matches_fit_on_filled_frame(convert, backend):
    weights, is_missing = 1.0 + X.index.to_numpy() % 3, X.index % 7 == 0
    frame = X.assign(
        area=X.area.mask(is_missing),
        town=X.town.mask(X.index % 5 == 0),
        sold=X.sold.mask(X.index % 11 == 0),
    )
    model = LinearRegression(handle_missing="impute", backend=backend).fit(
        convert(frame), y, weights
    )
    days = encode_one_hot(frame[["sold"]]).sold
    filled = frame.assign(town=frame.town.fillna("missing"), sold=days)
    for name in "area", "sold":
        is_present = filled[name].notna()
        filled[f"{name}=missing"] = ~is_present
        filled[name] = filled[name].fillna(
            np.average(filled[name][is_present], weights=weights[is_present])
        )
    expected = LinearRegression().fit(filled, y, weights)
    assert sorted(model.get_feature_names_out()) == sorted(expected.get_feature_names_out())
    assert_allclose(model.predict(convert(frame)), expected.predict(filled), atol=1e-9)
    assert_allclose(model.coef_stderr_[-2:], expected.coef_stderr_[-2:])


@parametrize_factories
def test_array_supports_imputation_and_categorical_features(create):
    array = X[["area", "rooms"]].to_numpy(float, copy=True)
    array[::9, 0] = np.nan
    model = create(handle_missing="impute", categorical_features=[1]).fit(array, y)
    assert model.categories_ == {1: [1, 2, 3, 4, 5, 6]}
    assert "x0=missing" in model.get_feature_names_out()
    assert np.isfinite(model.predict(array)).all()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.nan, "only missing"),
        (None, "only missing"),
        (X.area.round(1).astype(str), "numbers as text"),
        (X.area.round(1).astype(str).str.replace(".", ","), "numbers as text"),
        (X.area.map("${:,.0f}".format), "numbers as text"),
        (X.sold.dt.strftime("%d/%m/%Y"), "dates as text"),
        (X.sold.dt.strftime("%b %d, %Y"), "dates as text"),
        (pd.array([None] * len(X), "string"), "only missing"),
        (X.area.round(1).astype(str).mask(X.index % 5 < 3, "?"), r"numbers as text.*besides '\?'"),
        (X.area.map("{:.1f} m²".format), "numbers as text"),
        (X.sold.dt.strftime("%Y年%m月%d日"), "dates as text"),
        ([f"id{i}" for i in X.index], "identifier"),
        (X.town.mask(X.index % 9 == 0, X.town + " "), "spaces or letter case"),
        (X.town.mask(X.index % 9 == 0, X.town.str.upper()), "spaces or letter case"),
        ([[1]] * len(X), "type list"),
    ],
)
def test_ambiguous_column_error_names_column(values, message):
    with pytest.raises(ValueError, match=f"'extra'.*{message}"):
        LinearRegression(handle_missing="impute").fit(X.assign(extra=values), y)


def test_case_variant_in_later_chunk_error_names_column():
    with pytest.raises(ValueError, match=r"'town'.*letter case"):
        LinearRegression().partial_fit(X, y).partial_fit(X.assign(town=X.town.str.upper()), y)


def test_feature_names_are_distinct():
    model = LinearRegression().fit(pd.DataFrame({"a": ["missing", None, "b"] * 200}), y)
    assert list(model.get_feature_names_out()) == ["a=b", "a=missing", "a=<missing>"]


def test_numeric_text_in_categorical_features_is_accepted():
    frame = X.assign(rooms=X.rooms.astype(str))
    expected = LinearRegression(categorical_features=["rooms"]).fit(X, y)
    assert_allclose(LinearRegression(categorical_features=[2]).fit(frame, y).coef_, expected.coef_)


def test_csv_with_decimal_commas_raises_unless_parsed_as_numbers():
    frame = X[["area", "town", "rooms"]]
    text = frame.to_csv(index=False, sep=";", decimal=",")
    with pytest.raises(ValueError, match=r"'area'.*numbers as text"):
        LinearRegression().fit(pd.read_csv(io.StringIO(text), sep=";"), y)
    model = LinearRegression().fit(pd.read_csv(io.StringIO(text), sep=";", decimal=","), y)
    assert_allclose(model.coef_, LinearRegression().fit(frame, y).coef_)


@pytest.mark.parametrize(("name", "values"), [("area", "a"), ("sold", 1.5), ("rooms", X.sold)])
def test_changed_column_type_error_names_column(name, values):
    with pytest.raises(ValueError, match=f"'{name}'.*in the training data"):
        LinearRegression().fit(X, y).predict(X.assign(**{name: values}))


@parametrize_factories
def test_predict_accepts_dicts(create):
    model, records = create().fit(X, y), X.iloc[:3].to_dict("records")
    assert_allclose(model.predict(records), model.predict(X.iloc[:3]), rtol=1e-6)
    record = dict(reversed(records[0].items())) | {
        "sold": datetime.date(*records[0]["sold"].timetuple()[:3])
    }
    assert_allclose(model.predict(record), model.predict(X.iloc[:1]), rtol=1e-6)
    with pytest.raises(ValueError, match="lacks the column 'town'"):
        model.predict({"area": 1.0})


def test_classifier_learns_levels():
    labels = np.where(X.town.isin(["Bath", "Ely"]) ^ (X.grade == "a"), "yes", "no")
    assert MLPClassifier(random_state=0).fit(X, labels).score(X, labels) > 0.95


@pytest.mark.parametrize("name", ["closed_form", "polynomial", "descent"])
@pytest.mark.parametrize("l2", [0, 0.01])
def test_partial_fit_with_new_levels_matches_fit(name, l2):
    frame = X.assign(y=y).sort_values(["town", "grade"], ascending=False)
    model, expected = FACTORIES[name](l2=l2), FACTORIES[name](l2=l2).fit(X, y)
    for chunk in split_into_chunks(frame, 37):
        model = pickle.loads(pickle.dumps(model.partial_fit(chunk.drop(columns="y"), chunk.y)))
    assert model.categories_ == expected.categories_
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-4)


@pytest.mark.parametrize(
    "model", [GDRegressor(batch_size=4), MLPRegressor(16)], ids=["sgd", "network"]
)
def test_stochastic_partial_fit_learns_new_levels(model):
    frame, target = make_frame(12_000)
    order = np.argsort(frame.town.to_numpy(), kind="stable")[::-1]
    for row_indices in np.array_split(order, 60):
        model.set_params(random_state=0).partial_fit(frame.iloc[row_indices], target[row_indices])
    assert (
        model.score(frame, target)
        > LinearRegression().fit(frame, target).score(frame, target) - 0.03
    )


@pytest.mark.parametrize("name", ["closed_form", "polynomial", "descent"])
@pytest.mark.parametrize("dtype", ["category", "str"])
def test_dask_partitions_with_different_levels_match_local_fit(name, dtype):
    frame = X.assign(y=y, area=X.area.mask(X.index % 9 == 0)).sort_values("town", ignore_index=True)
    lazy = dd.from_pandas(frame, npartitions=5).astype({"town": dtype})
    model = FACTORIES[name](handle_missing="impute").fit(lazy[list(X)], lazy.y)
    expected = FACTORIES[name](handle_missing="impute").fit(frame[list(X)], frame.y)
    assert model.categories_ == expected.categories_
    assert_allclose(
        model.predict(lazy[list(X)]).compute(), expected.predict(frame[list(X)]), atol=1e-4
    )


def test_too_many_levels_raise_value_error():
    frame = pd.DataFrame({"code": np.arange(1_000_001)})
    with pytest.raises(ValueError, match=r"'code'.*1,000,000 levels"):
        LinearRegression(categorical_features=["code"]).fit(frame, frame.code)


@pytest.mark.parametrize("create", [LinearRegression, GDRegressor])
def test_columns_are_not_copied_or_expanded(create):
    frame, target = make_frame(1_000_000)
    create().fit(frame[:1000], target[:1000])
    _, peak_bytes = run_with_tracemalloc(lambda: create().fit(frame, target))
    assert peak_bytes < 15e6  # the one-hot design has 96 MB


def test_coefficient_plot_keeps_labels_as_text():
    frame = X.assign(town=X.town.replace("York", r"$\frac{$ <b>"))
    model = LinearRegression().fit(frame, y)
    ax = cgd.plot.coefficients(model)
    ax.figure.canvas.draw()
    assert any("frac" in label.get_text() for label in ax.get_yticklabels())
    assert "<b>" not in model.summary()._repr_html_()
