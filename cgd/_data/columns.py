"""The columns of a pandas, Polars or Arrow table, as numbers in place or as coded labels."""

import datetime
import decimal
import numbers
import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import narwhals

from cgd._data.schema import encode_labels
from cgd._types import Array, Data

MAX_LEVELS = 1_000_000  # in one column
ENCODING_BLOCK_ROWS = 1 << 19  # which bounds the memory of a library's own integer codes
BLOCK_ROWS = 1 << 16
MIN_SEGMENT_ROWS = 1024  # on average; shorter chunks are concatenated
NULL_TYPE_NAMES = "NoneType", "NAType", "NaTType", "MaskedConstant"

type Kind = Literal["number", "time", "duration", "label", "null"]


class NumericColumn(NamedTuple):
    """Its values are those of the segments over `divisor`, with `fill_value` in place of NaN."""

    segments: tuple[Array, ...]  # of one native boolean, integer, float32 or float64 type
    kind: Kind = "number"
    divisor: float = 1.0
    fill_value: float = np.nan
    source_dtype: np.dtype | None = None  # if the segments were converted from another float

    def get_source_dtype(self) -> np.dtype:
        return self.segments[0].dtype if self.source_dtype is None else self.source_dtype

    def iterate_blocks(self) -> Iterator[tuple[int, Array]]:
        """Yield the index of each block's first row, and its float64 values."""
        start = 0
        for segment in self.segments:
            for offset in range(0, len(segment), BLOCK_ROWS):
                yield start + offset, self.convert(segment[offset : offset + BLOCK_ROWS])
            start += len(segment)

    def convert(self, values: Array) -> Array:
        values = values / self.divisor if self.divisor != 1 else np.asarray(values, np.float64)
        has_fill = self.fill_value == self.fill_value
        return np.where(np.isnan(values), self.fill_value, values) if has_fill else values

    def concatenate(self) -> Array:
        return self.segments[0] if len(self.segments) == 1 else np.concatenate(self.segments)

    def take_rows(self, indices: Array | slice) -> NumericColumn:
        """`indices` are not negative, and a slice has no step."""
        if len(self.segments) == 1:
            return self._replace(segments=(self.segments[0][indices],))
        starts = np.cumsum([0, *map(len, self.segments)])
        if isinstance(indices, slice):
            start, stop, _ = indices.indices(starts[-1])
            pairs = zip(self.segments, starts, strict=False)
            parts = [segment[max(0, start - s) : max(0, stop - s)] for segment, s in pairs]
            return self._replace(segments=tuple(p for p in parts if len(p)) or (parts[0],))
        values = np.empty(len(indices), self.segments[0].dtype)
        owners = starts.searchsorted(indices, "right") - 1
        for i in np.unique(owners):
            values[owners == i] = self.segments[i][indices[owners == i] - starts[i]]
        return self._replace(segments=(values,))


class LabelColumn(NamedTuple):
    codes: Array  # int8, int16 or int32 indices into `labels`, with -1 for a missing label
    labels: list[Hashable]  # built-in values, of which some may be unused
    is_text: bool = False  # strings that the source does not declare to be categories
    has_order: bool = False  # the source declares the order of `labels`
    kind: Kind = "label"


type Column = NumericColumn | LabelColumn


def is_instance_of(value: object, module: str, *classes: str) -> bool:
    """This never imports `module`."""
    library = sys.modules.get(module)
    if library is None or type(value) is np.ndarray:
        return False
    return isinstance(value, tuple([getattr(library, name, ()) for name in classes]))


def is_series(data: Data) -> bool:
    return (
        is_instance_of(data, "pandas", "Series", "Index", "Categorical")
        or is_instance_of(data, "polars", "Series")
        or is_instance_of(data, "pyarrow", "Array", "ChunkedArray")
    )


def read_column(data: Data, name: str, is_categorical: bool = False) -> Column:
    """Read a series or a 1-D array. `name` begins error messages."""
    if isinstance(data, np.ndarray):
        return _read_array(data, name, is_categorical)
    if is_instance_of(data, "pandas", "Index", "Categorical"):
        data = sys.modules["pandas"].Series(data)
    elif is_instance_of(data, "pyarrow", "Array"):
        data = sys.modules["pyarrow"].chunked_array([data])
    if isinstance(getattr(data, "dtype", None), np.dtype):
        if data.dtype == object and sys.modules["pandas"].api.types.infer_dtype(data) == "string":
            return _encode_series(data, name, is_text=not is_categorical)
        return _read_array(data.to_numpy(), name, is_categorical)
    series = narwhals.from_native(data, series_only=True)
    dtype = series.dtype
    if dtype in (narwhals.String, narwhals.Categorical, narwhals.Enum):
        return _encode_series(data, name, is_text=dtype == narwhals.String and not is_categorical)
    if is_categorical and dtype.is_numeric():
        return _encode_series(data, name, is_text=False)
    if dtype == narwhals.Date:
        series = series.cast(narwhals.Datetime("ms"))
    elif dtype.is_numeric() or dtype == narwhals.Boolean:
        is_wide = dtype in (narwhals.Decimal, narwhals.Int128, narwhals.UInt128)
        if not is_categorical and (is_wide or series.null_count()):
            series = series.cast(
                narwhals.Float32 if dtype == narwhals.Float32 else narwhals.Float64
            )
    elif dtype not in (narwhals.Datetime, narwhals.Duration):
        return _read_array(np.asarray(data), name, is_categorical)
    chunks = _get_chunks(series.to_native())
    if is_categorical or series.null_count() or not 1 < len(chunks) <= len(data) / MIN_SEGMENT_ROWS:
        return _read_array(series.to_numpy(), name, is_categorical)
    columns: list[Any] = [read_column(chunk, name) for chunk in chunks]
    return columns[0]._replace(segments=tuple(s for column in columns for s in column.segments))


def _get_chunks(series: Data) -> list[Data]:
    if is_instance_of(series, "polars", "Series"):
        return series.get_chunks()
    if is_instance_of(getattr(series, "array", None), "pandas.arrays", "ArrowExtensionArray"):
        series = series.array.__arrow_array__()
    return getattr(series, "chunks", [series])


def _read_array(values: Array, name: str, is_categorical: bool) -> Column:
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    kind = values.dtype.kind
    if kind in "OSUT":
        return _read_objects(values.tolist(), name, is_categorical)
    if is_categorical:
        blocks = (
            values[i : i + ENCODING_BLOCK_ROWS] for i in range(0, len(values), ENCODING_BLOCK_ROWS)
        )
        parts = (np.unique(block, return_inverse=True)[::-1] for block in blocks)
        dtype = f"{kind}8[us]" if kind in "mM" else values.dtype
        return _merge_codes(((c, u.astype(dtype).tolist()) for c, u in parts), len(values), name)
    if kind in "mM":
        if np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "generic"):
            values = values.astype(f"{kind}8[D]")
        divisor = np.timedelta64(1, "D") / np.ones((), values.dtype.str.replace("M", "m", 1))
        ticks = np.require(values, values.dtype.newbyteorder("="), "A").view(np.int64)
        if ticks.min(initial=0) == np.iinfo(np.int64).min:
            ticks = np.where(np.isnat(values), np.nan, ticks)
        return NumericColumn((ticks,), "time" if kind == "M" else "duration", float(divisor))
    if kind == "c":
        raise ValueError(f"Complex data not supported: {name} holds complex numbers.")
    if kind not in "biuf":
        raise ValueError(f"{name} holds values of type {values.dtype}, which cannot be fitted.")
    if kind == "f" and values.itemsize not in (4, 8):
        return NumericColumn((values.astype(float),), source_dtype=values.dtype)
    return NumericColumn((np.require(values, values.dtype.newbyteorder("="), "A"),))


def _classify_type(value_type: type) -> Kind | None:
    if value_type.__name__ in NULL_TYPE_NAMES:
        return "null"
    if issubclass(value_type, datetime.date | np.datetime64):
        return "time"
    if issubclass(value_type, datetime.timedelta | np.timedelta64):
        return "duration"
    if issubclass(value_type, numbers.Real | decimal.Decimal | np.bool_):
        return "number"
    return "label" if issubclass(value_type, str | bytes) else None


def is_missing(value: Any) -> bool:
    """Return whether a scalar is None, NA, masked, NaN or NaT."""
    return type(value).__name__ in NULL_TYPE_NAMES or bool(value != value)


def _read_objects(values: list[Any], name: str, is_categorical: bool) -> Column:
    types = set(map(type, values))
    kinds = {_classify_type(value_type) for value_type in types} - {"null"}
    if len(kinds) > 1:  # NaN is also the missing value of text and dates
        kinds = {_classify_type(type(value)) for value in values if not is_missing(value)}
    if is_categorical or kinds == {"label"}:
        indices: dict[Hashable, int] = {}
        codes = np.array([indices.setdefault(value, len(indices)) for value in values], np.intp)
        column = _merge_codes([(codes, list(indices))], len(values), name)
        return column._replace(is_text=not is_categorical)
    if len(kinds) > 1 or None in kinds:
        listed = " and ".join(sorted({t.__name__ for t in types} - set(NULL_TYPE_NAMES)))
        raise ValueError(
            f"{name} holds values of type {listed}. Convert it to numbers, dates or text, or "
            "list it in categorical_features."
        )
    kind = kinds.pop() if kinds else "null"
    if kind in ("time", "duration"):
        times = np.array(list(map(_convert_time, values)), "M8[us]" if kind == "time" else "m8[us]")
        return _read_array(times, name, False)
    if not types <= {float, int, bool}:
        values = [np.nan if is_missing(value) else value for value in values]
    try:
        return NumericColumn((np.array(values, np.float64),), kind or "null")
    except OverflowError:
        raise ValueError(f"{name} holds an integer that is too large for float64.") from None


def _convert_time(value: Any) -> object:
    if getattr(value, "tzinfo", None) is not None:
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    return None if is_missing(value) else value


def _encode_series(series: Data, name: str, is_text: bool) -> LabelColumn:
    if is_instance_of(getattr(series, "dtype", None), "pandas", "CategoricalDtype"):
        values = series.array
        if len(values.categories) > MAX_LEVELS:
            _check_level_count(int(np.count_nonzero(np.bincount(values.codes + 1)[1:])), name)
            values = values.remove_unused_categories()
        labels = list(encode_labels(values.categories.tolist()) or ())
        return LabelColumn(np.ascontiguousarray(values.codes), labels, has_order=True)
    is_enum = is_instance_of(getattr(series, "dtype", None), "polars", "Enum")
    parts = (
        _encode_block(chunk[start : start + ENCODING_BLOCK_ROWS])
        for chunk in _split_for_encoding(series)
        for start in range(0, len(chunk), ENCODING_BLOCK_ROWS)
    )
    return _merge_codes(parts, len(series), name)._replace(is_text=is_text, has_order=is_enum)


def _split_for_encoding(series: Data) -> list[Data]:
    """Return sliceable parts. The chunks of an Arrow dictionary may have different labels."""
    if is_instance_of(series, "polars", "Series"):
        return [series]
    if not (chunks := _get_chunks(series)):
        return []
    if is_instance_of(chunks[0], "pandas", "Series"):
        return [series.array]
    is_dictionary = hasattr(chunks[0], "dictionary")
    return chunks if is_dictionary else [sys.modules["pyarrow"].chunked_array(chunks)]


def _encode_block(block: Data) -> tuple[Array, list[Hashable]]:
    """Apply the frame library's own dictionary encoding."""
    if is_instance_of(block, "polars", "Series"):
        polars = sys.modules["polars"]
        if block.dtype.is_numeric():
            uniques = block.unique().drop_nulls()
            codes = block.replace_strict(
                uniques, range(len(uniques)), default=-1, return_dtype=polars.Int32
            )
            return codes.fill_null(-1).to_numpy(), uniques.to_list()
        if block.dtype != polars.Enum:
            block = block.cast(polars.String)
            block = block.cast(polars.Enum(block.unique().drop_nulls()))
        codes = block.to_physical().cast(polars.Int32).fill_null(-1)
        return codes.to_numpy(), block.dtype.categories.to_list()
    if hasattr(block, "factorize"):
        codes, uniques = block.factorize()
        return codes, uniques.tolist()
    if not hasattr(block, "dictionary"):
        block = block.dictionary_encode().combine_chunks()
    codes = block.indices.cast("int32")
    codes, labels = codes.fill_null(-1) if codes.null_count else codes, block.dictionary
    if "string" in str(labels.type):  # this way is several times faster
        return codes.to_numpy(), labels.to_numpy(zero_copy_only=False).tolist()
    return codes.to_numpy(), labels.to_pylist()


def _merge_codes(
    parts: Iterable[tuple[Array, list[Any]]], row_count: int, name: str
) -> LabelColumn:
    """Join consecutive blocks of codes, each with its own labels, in the narrowest type."""
    merged, start = np.empty(row_count, np.int8), 0
    indices: dict[Hashable, int] = {}
    for codes, labels in parts:
        if len(indices) + len(labels) > MAX_LEVELS:
            _check_level_count(len(indices) + sum(a not in indices for a in labels), name)
        if set(map(type, labels)) <= {str, int}:
            lookup = [indices.setdefault(label, len(indices)) for label in labels]
        else:
            pairs = zip(labels, encode_labels(labels) or (), strict=True)
            lookup = [
                -1 if is_missing(a) else indices.setdefault(b, len(indices)) for a, b in pairs
            ]
        if len(indices) > np.iinfo(merged.dtype).max:
            merged = merged.astype(np.int16 if len(indices) < 1 << 15 else np.int32)
        is_identity = lookup == list(range(len(lookup)))
        table = np.array([*lookup, -1], merged.dtype)
        merged[start : start + len(codes)] = codes if is_identity else table[codes]
        start += len(codes)
    return LabelColumn(merged, list(indices))


def _check_level_count(count: int, name: str) -> None:
    if count > MAX_LEVELS and name != "groups":  # clusters have no coefficients
        raise ValueError(
            f"{name} has more than {MAX_LEVELS:,} levels, which is the limit. Drop it if it "
            "identifies rows, or merge its rare levels."
        )
