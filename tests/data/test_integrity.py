"""Column labels, missing values, source precision and error messages for local inputs."""

import decimal
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support.linear_dataset import COEF, LABELS, X, y
from support.specs import SHORT_FIT_PARAMETERS

import cgd
from cgd._data.reading import validate_dataset

MISSING_MASK = np.arange(60) == 7
FIT_FUNCTIONS = {
    "linear": lambda X, y: cgd.LinearRegression().fit(X, y),
    "polynomial": lambda X, y: cgd.PolynomialRegression().partial_fit(X, y),
    "descent": lambda X, y: cgd.GDRegressor().fit(X, y),
    "network": lambda X, y: cgd.MLPRegressor(3, **SHORT_FIT_PARAMETERS).fit(X, y),
    "classifier": lambda X, y: cgd.MLPClassifier(3, **SHORT_FIT_PARAMETERS).fit(X, y > 0),
    "least_squares": cgd.least_squares,
    "sgd": lambda X, y: cgd.sgd(X, y, learning_rate=0.01, epochs=1),
}


def parametrize_values(name, values):
    return pytest.mark.parametrize(name, values.values(), ids=values)


@parametrize_values("fit_model", FIT_FUNCTIONS)
@parametrize_values(
    "labels",
    {
        "default": None,
        "integer": [2021, 2022, 2023],
        "mixed": ["a", "b", 0],
        "nan": [0.5, np.nan, 2.0],
        "date": pd.date_range("2020", periods=3),
        "interval": pd.interval_range(0, 3),
        "multiindex": pd.MultiIndex.from_product([["a"], [1, 2, 3]]),
    },
)
@pytest.mark.filterwarnings("error")
def test_column_labels_of_any_type_are_checked(fit_model, labels):
    frame = pd.DataFrame(X, columns=labels)
    pickled = pickle.dumps(fit_model(frame, y))
    assert b"pandas" not in pickled
    model = pickle.loads(pickled)
    assert not hasattr(model, "feature_names_in_")
    assert_allclose(model.predict(frame), model.predict(X))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="unseen at fit time"):
        model.predict(frame.set_axis([1, 2, 3], axis=1))


@parametrize_values("fit_model", FIT_FUNCTIONS)
def test_duplicate_column_labels_raise(fit_model):
    for frame in pd.DataFrame(X, columns=[1, 2, 1]), pa.table(list(X.T), ["a", "b", "a"]):
        with pytest.raises(ValueError, match="duplicate"):
            fit_model(frame, y)


def test_default_labels_are_positions_for_model_with_feature_names():
    model = cgd.LinearRegression().fit(pd.DataFrame(X, columns=list("abc")), y)
    with pytest.warns(UserWarning, match="valid feature names"):
        assert_allclose(model.predict(pd.DataFrame(X)), y)


@pytest.mark.parametrize(
    "model", [cgd.LinearRegression(), cgd.MLPClassifier(3, **SHORT_FIT_PARAMETERS)]
)
def test_reordered_target_columns_raise(model):
    targets = pd.DataFrame({"u": y > 0, "v": y < 1})
    model.fit(X, targets)
    for method in model.score, model.partial_fit:
        with pytest.raises(ValueError, match="same order"):
            method(X, targets[["v", "u"]])


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize("argument_index", range(3))
@pytest.mark.parametrize("dtype", [float, int, object])
@pytest.mark.parametrize("convert", [np.ma.asarray, list, tuple])
def test_masked_values_raise_in_fit_and_score(argument_index, dtype, convert):
    inputs = [X, y, np.ones(60)]
    masked = np.ma.masked_array(inputs[argument_index].astype(dtype))
    masked[7] = np.ma.masked
    inputs[argument_index] = convert(masked)
    model = cgd.LinearRegression().fit(X, y)
    for method in model.fit, model.partial_fit, model.score:
        with pytest.raises(ValueError, match=r"missing .* row 7"):
            method(*inputs)


@pytest.mark.parametrize("null", [None, pd.NA, pd.NaT])
def test_null_objects_are_missing_values(null):
    with pytest.raises(ValueError, match=r"missing .* row 7"):
        cgd.least_squares(X, [*y[:7], null, *y[8:]])


NULL_LABELS = np.where(MISSING_MASK, None, LABELS)
DICTIONARY = pa.array(NULL_LABELS).dictionary_encode()
DATES = np.where(MISSING_MASK, "NaT", np.where(y > 0, "2020-01-01", "2021-01-01")).astype("M8[s]")


@parametrize_values(
    "labels",
    {
        "masked text": np.ma.masked_array(LABELS, MISSING_MASK),
        "masked list": list(np.ma.masked_array(LABELS, MISSING_MASK)),
        "masked indicator rows": list(np.ma.masked_array(X > 0, np.outer(MISSING_MASK, [1, 0, 0]))),
        "nan in text list": [label or np.nan for label in NULL_LABELS],
        "string dtype": NULL_LABELS.astype(np.dtypes.StringDType(na_object=None)),
        "dictionary": pa.chunked_array([DICTIONARY]),
        "null in dictionary": pa.array(NULL_LABELS).dictionary_encode("encode"),
        "dictionary table": pa.table({"label": DICTIONARY}),
        "pandas dictionary": pd.Series(pd.arrays.ArrowExtensionArray(DICTIONARY)),
        "pandas dictionary array": pd.arrays.ArrowExtensionArray(pa.chunked_array([DICTIONARY])),
        "polars categorical": pl.Series(NULL_LABELS.tolist(), dtype=pl.Categorical),
        "datetime": DATES,
        "timedelta": DATES - DATES[0],
        "timezone": pd.Series(DATES).dt.tz_localize("UTC"),
    },
)
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_missing_labels_raise_in_fit_and_score(labels):
    model = cgd.MLPClassifier(3, **SHORT_FIT_PARAMETERS).fit(X, LABELS)
    for method in model.fit, model.score:
        with pytest.raises(ValueError, match=r"missing .* row 7"):
            method(X, labels)


@parametrize_values(
    "convert",
    {
        "int64": lambda a: a,
        "negative": lambda a: -a,
        "uint64": lambda a: np.uint64(2**64 - 1) - a.astype(np.uint64) + np.uint64(2**60),
        "list": lambda a: [[0.5, int(value)] for value in a[:, 0]],
        "object": lambda a: a.astype(object) + 2**62 * 3,
        "decimal": lambda a: pd.DataFrame(a).map(decimal.Decimal),
        "nullable": lambda a: pd.DataFrame(a, dtype="Int64").assign(other=0.5),
        "arrow": lambda a: pa.table({"id": a[:, 0]}),
        "arrow decimal": lambda a: pa.table({"id": pa.array(a[:, 0]).cast(pa.decimal128(22, 0))}),
        "polars": lambda a: pl.DataFrame(a).with_columns(other=0.5),
        "polars int128": lambda a: pl.DataFrame(a).cast(pl.Int128),
        "sparse": sparse.coo_array,
        "pandas sparse": lambda a: pd.DataFrame(a).astype(pd.SparseDtype(int, 0)),
        "xarray": xr.DataArray,
        "masked": np.ma.asarray,
    },
)
def test_large_integers_raise_only_if_rounding_is_significant(convert):
    offsets = np.arange(60)[:, None]
    for name, inputs in ("X", (convert(2**60 + offsets), y)), ("y", (X, convert(2**60 + offsets))):
        with pytest.raises(ValueError, match=f"{name} column .* cannot distinguish"):
            cgd.least_squares(*inputs)
    timestamps = convert(1_700_000_000 * 10**9 + offsets * (1440 * 10**9 + 1))
    assert cgd.LinearRegression().fit(timestamps, offsets).score(timestamps, offsets) > 1 - 1e-9


def test_exactly_representable_and_constant_large_integers_fit():
    offsets = np.arange(60)
    features = np.column_stack([2**53 - 100 + offsets, np.full(60, 2**60 + 1)])
    assert_allclose(cgd.least_squares(features, offsets).coef, [1, 0])


@pytest.mark.parametrize("estimator_class", [cgd.LinearRegression, cgd.GDRegressor])
def test_integer_range_covers_all_chunks_of_stream(estimator_class):
    model = estimator_class().partial_fit([[2**60]], [0])
    with pytest.raises(ValueError, match="cannot distinguish"):
        model.partial_fit([[2**60 + 1]], [1])
    model.partial_fit([[2**60 + 10**12]], [1]).partial_fit([[2**60 + 1], [2**60 + 2]], [0, 0])
    assert model.predict([[2**60 + 1], [2**60 + 2]]).shape == (2,)


def test_rounding_epsilon_describes_source_columns():
    dtypes = [np.float16, np.float32, np.float64]
    frame = pd.DataFrame(X).astype(dict(enumerate(dtypes))).add_prefix("x")
    expected = [np.finfo(dtype).eps for dtype in dtypes]
    arrow = pa.Table.from_pandas(frame)
    for data in frame, arrow, arrow.to_pandas(types_mapper=pd.ArrowDtype), pl.from_pandas(frame):
        dataset = validate_dataset(data, y, None)
        assert dataset.X.dtype == np.float64
        for derived in (
            dataset.take_rows(slice(5)),
            dataset.with_targets(None),
            dataset.with_weights(y**2),
        ):
            assert_array_equal(derived.get_rounding_epsilon(), expected)
    for data, epsilon in (
        (X.astype(np.float16), expected[0]),
        (frame.astype("Float32"), expected[1]),
    ):
        assert_array_equal(validate_dataset(data, y, None).get_rounding_epsilon(), [epsilon] * 3)
    for data in X, X.astype(np.float32), X.astype(int), X.tolist(), frame.astype(np.float32):
        dataset = validate_dataset(data, y, None)
        assert dataset.rounding_epsilon is None
        assert dataset.get_rounding_epsilon() == np.finfo(dataset.X.dtype).eps


@parametrize_values(
    "inputs",
    {
        "xarray": (xr.DataArray(X), xr.DataArray(y), xr.DataArray(2.0)),
        "xarray dataset": (xr.Dataset({f"x{j}": ("row", X[:, j]) for j in range(3)}), y),
        "index dtypes": (pd.DataFrame(X, pd.RangeIndex(60).astype("Int64")), pd.Series(y)),
        "sparse dtypes": (
            pd.DataFrame(np.c_[X, y > 0]).astype(
                dict(enumerate([pd.SparseDtype(float, 0)] * 3 + [pd.SparseDtype(bool, False)]))
            ),
            y,
        ),
        "object target": (X, y.astype(object), decimal.Decimal(2)),
        "weight column": (X, y, pd.DataFrame({"weight": y**2})),
        "sparse target": (X, sparse.csr_array(y[:, None])),
    },
)
def test_fit_and_score_accept_input_form(inputs):
    model = cgd.LinearRegression().fit(*inputs)
    assert_allclose(model.coef_.ravel()[:3], COEF)
    assert model.score(*inputs) == pytest.approx(1)


def test_permuted_index_of_another_dtype_raises():
    frame = pd.DataFrame(X, pd.RangeIndex(60).astype("int64[pyarrow]"))
    with pytest.raises(ValueError, match=r"different orders.*reset_index.*y\.to_numpy"):
        cgd.least_squares(frame, pd.Series(y)[::-1])


def test_error_messages_recommend_applicable_fix():
    model = cgd.LinearRegression().fit(X, y)
    with pytest.raises(ValueError, match=r"X\.reshape\(len\(X\), -1\)"):
        model.fit(np.ones((60, 28, 28)), y)
    with pytest.raises(ValueError, match=r"X\.to_frame\(\)\.T"):
        model.predict(pd.DataFrame(X).iloc[0])
    for labels in LABELS, pd.Series(LABELS, name="target"):
        with pytest.raises(ValueError, match="MLPClassifier") as error:
            model.fit(X, labels)
        assert "Drop" not in str(error.value)
