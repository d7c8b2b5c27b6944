"""Further columns of a fit: the cluster labels of robust errors, and offsets."""

import numpy as np

from cgd._data.columns import LabelColumn, is_series, read_column
from cgd._data.dataset import Dataset
from cgd._data.frames import check_row_order, get_column_labels, get_series, is_dask
from cgd._data.reading import create_row_count_error, validate_offset
from cgd._types import Data


def split_groups(groups: Data, covariance: str) -> dict[str, Data]:
    """Return the one or two columns of `groups`, or none unless `covariance` uses them."""
    if (groups is None) == (covariance == "cluster"):
        raise ValueError(
            "covariance='cluster' and the groups argument of fit require each other, but "
            f"covariance={covariance!r} and groups is {'None' if groups is None else 'given'}."
        )
    if groups is None:
        return {}
    groups = [groups] if isinstance(groups, str) else groups
    if get_column_labels(groups) is not None:
        columns = get_series(groups)
    elif is_dask(groups) and hasattr(groups, "columns") and groups.ndim == 2:
        columns = [groups[label] for label in groups.columns]
    elif isinstance(groups, list | tuple) and len(groups) <= 2 and all(map(np.ndim, groups)):
        columns = list(groups)
    else:
        groups = np.array(groups, dtype=object) if isinstance(groups, list | tuple) else groups
        is_1d = is_series(groups) or np.ndim(groups) == 1
        columns = [groups] if is_1d else list(groups.T) if np.ndim(groups) == 2 else []
    if not 1 <= len(columns) <= 2:
        raise ValueError("groups must be one or two columns of labels, with one row for each of X.")
    return {f"groups[{i}]": column for i, column in enumerate(columns)}


def attach_columns(dataset: Dataset, X: Data, columns: dict[str, Data]) -> Dataset:
    groups = [data for name, data in columns.items() if name.startswith("groups")]
    if (offset := columns.get("offset")) is not None:
        offset = validate_offset(X, offset, dataset.row_count, dataset.output_count)
    return dataset._replace(groups=_read_groups(X, groups, dataset.row_count), offset=offset)


def _read_groups(X: Data, columns: list[Data], row_count: int) -> tuple[LabelColumn, ...]:
    results = []
    for data in columns:
        check_row_order(X=X, groups=data)
        if len(data) <= 2 < row_count and all(isinstance(label, str) for label in data):
            raise ValueError("groups must hold the labels, as X[name] does, not names of columns.")
        if len(data) != row_count:
            raise create_row_count_error("groups", row_count, len(data))
        data = data if is_series(data) or isinstance(data, np.ndarray) else np.array(data, object)
        column = read_column(data, "groups", is_categorical=True)
        assert isinstance(column, LabelColumn)
        if column.codes.min(initial=0) < 0:
            raise ValueError(f"groups has a missing label at row {column.codes.argmin()}.")
        results.append(column)
    return tuple(results)
