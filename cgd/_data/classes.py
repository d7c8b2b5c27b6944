"""A classifier's labels as indicator columns, with the weights of its classes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cgd._data.columns import LabelColumn, is_series, read_column
from cgd._data.labels import find_classes, read_labels
from cgd._data.reading import validate_sample_weight
from cgd._types import Array, Data
from cgd._validation import raise_invalid_parameter, validate_float

MAX_TARGET_ELEMENTS = 2_000_000_000


class LabelCodes(NamedTuple):
    classes: Array  # sorted
    codes: Array

    def sum_weights(self, sample_weight: Data) -> ClassWeights:
        if sample_weight is None and len(self.classes) == 2:  # faster than bincount
            count = np.count_nonzero(self.codes)
            return ClassWeights(self.classes, np.array([len(self.codes) - count, count], float))
        if sample_weight is not None:
            sample_weight = validate_sample_weight(sample_weight, len(self.codes))[0]
        return ClassWeights(self.classes, np.bincount(self.codes, sample_weight, len(self.classes)))


class ClassWeights(NamedTuple):
    classes: Array
    totals: Array

    def select(self, classes: Array) -> Array:
        totals = dict(zip(self.classes.tolist(), self.totals, strict=True))
        return np.array([totals.get(label, 0.0) for label in classes.tolist()])

    def merge(self, other: ClassWeights) -> ClassWeights:
        labels = np.concatenate([self.classes, other.classes])
        classes = find_classes(labels)
        totals = np.bincount(classes.searchsorted(labels), np.append(self.totals, other.totals))
        return ClassWeights(classes, totals)


def _encode_two_values(values: Array) -> LabelCodes | None:
    classes = np.array([values.min(), values.max()])
    codes = (values == classes[1]).view(np.uint8)
    count = np.count_nonzero(codes) + np.count_nonzero(values == classes[0])
    is_valid = count == len(values) and all(float(label).is_integer() for label in classes)
    return LabelCodes(classes, codes) if is_valid else None


def _encode_text(y: Data) -> LabelCodes | None:
    column = read_column(y, "y")
    if not isinstance(column, LabelColumn) or set(map(type, column.labels)) != {str}:
        return None
    if column.codes.min(initial=0) < 0:
        return None
    used = np.flatnonzero(np.bincount(column.codes))
    lookup = np.zeros(len(column.labels), column.codes.dtype)
    classes, lookup[used] = np.unique(np.array(column.labels, object)[used], return_inverse=True)
    return LabelCodes(classes, lookup[column.codes])


def read_label_codes(y: Data) -> LabelCodes:
    """Text and two-valued numbers, the usual cases, avoid a sort of all rows."""
    if isinstance(y, LabelCodes):
        return y
    dtype, result = getattr(y, "dtype", None), None
    if (is_series(y) or (type(y) is np.ndarray and y.ndim == 1)) and len(y):
        if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            result = _encode_two_values(np.asarray(y))
        elif not isinstance(dtype, np.dtype) or (dtype.kind == "O" and set(map(type, y)) == {str}):
            result = _encode_text(y)
    if result:
        return result
    labels = read_labels(y)
    if labels.ndim != 1:
        raise ValueError(
            f"y must hold one label for each row, but has shape {labels.shape}. Use "
            "MLPClassifier for several labels at once."
        )
    classes = find_classes(labels)
    return LabelCodes(classes, classes.searchsorted(labels))


def sum_class_weights(X: Data, y: Data, sample_weight: Data) -> ClassWeights | None:
    labels = read_label_codes(y)
    return labels.sum_weights(sample_weight) if len(labels.codes) else None


def resolve_class_weight(
    class_weight: object, classes: Array, totals: Array | None
) -> Array | None:
    """`totals` has the sample weight of each class, or is None for a stream."""
    if class_weight is None:
        return None
    if isinstance(class_weight, Mapping):
        labels = classes.tolist()
        if (unknown := set(class_weight) - set(labels)) and set(labels) - set(class_weight):
            raise ValueError(
                f"class_weight has the key {unknown.pop()!r}, which is not among the classes "
                f"{labels[:10]}."
            )
        return np.array(
            [validate_float(f"class_weight[{a!r}]", class_weight.get(a, 1)) for a in labels]
        )
    if not (isinstance(class_weight, str) and class_weight == "balanced"):
        raise_invalid_parameter("class_weight", "None, 'balanced' or a dict", class_weight)
    if totals is None:
        raise ValueError(
            "class_weight='balanced' needs all rows, which partial_fit does not have. Pass a dict."
        )
    mean = totals.sum() / max(1, int(np.count_nonzero(totals)))
    return np.divide(mean, totals, out=np.zeros(len(totals)), where=totals > 0)


class ClassEncoder(NamedTuple):
    classes: Array  # that may occur
    weights: Array | None  # of each
    encoded: Array  # the indices of the classes that have a column

    def encode(self, y: Data, sample_weight: Data) -> tuple[Array, Data]:
        """Return the indicator columns, and the product of both kinds of weights."""
        classes, codes = read_label_codes(y)
        if len(codes) * len(self.classes) > MAX_TARGET_ELEMENTS:
            raise ValueError(
                f"{len(codes):,} rows of {len(self.classes):,} classes are over the limit of "
                f"{MAX_TARGET_ELEMENTS:,} targets in one call. Use partial_fit on chunks."
            )
        if classes is not self.classes:
            indices = {label: i for i, label in enumerate(self.classes.tolist())}
            lookup = np.array([indices.get(label, -1) for label in classes.tolist()], np.intp)
            if lookup.min(initial=0) < 0:
                row = int(np.argmax(lookup[codes] < 0))
                raise ValueError(
                    f"y has the label {classes.tolist()[codes[row]]!r} at row {row}, which is not "
                    "among the model's classes, which its first call has fixed."
                )
            codes = lookup[codes]
        targets = (codes[:, None] == self.encoded.astype(codes.dtype)).astype(np.float32)
        if self.weights is None:
            return targets, sample_weight
        if sample_weight is None:
            return targets, self.weights[codes]
        return targets, self.weights[codes] * validate_sample_weight(sample_weight, len(codes))[0]
