"""A frame with every kind of column, and least squares on its one-hot design as an oracle."""

import numpy as np
import pandas as pd
import statsmodels.api as sm


def make_frame(row_count=600):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "area": rng.normal(1500, 300, row_count),
            "town": rng.choice(["Bath", "York", "Ely", "Hull"], row_count),
            "rooms": rng.integers(1, 7, row_count),
            "grade": pd.Categorical(rng.choice(list("bca"), row_count), list("cab")),
            "has_garden": rng.random(row_count) < 0.4,
            "sold": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
            "listed": pd.to_timedelta(rng.integers(2000, size=row_count), "h"),
        }
    )
    design = encode_one_hot(X)
    signal = ((design - design.mean()) / design.std()) @ rng.normal(size=design.shape[1])
    return X, signal.to_numpy() + rng.normal(size=row_count) * (0.2 + X.rooms.to_numpy() / 6)


def encode_one_hot(X, drop_first=False):
    """Return the design in the order, and with the names, of `get_feature_names_out`."""
    parts = []
    for name, column in X.items():
        if column.dtype.kind == "M":
            column = column - pd.Timestamp("1970-01-01")
        if column.dtype.kind == "m":
            column = column / pd.Timedelta(days=1)
        if column.dtype.kind in "biuf":
            parts.append(column.astype(float))
        else:
            parts.append(pd.get_dummies(column, name, "=", drop_first=drop_first, dtype=float))
    return pd.concat(parts, axis=1)


def create_full_rank_design(X):
    """Return an intercept column and the one-hot design without each first level."""
    design = encode_one_hot(X, drop_first=True)
    design.insert(0, "intercept", 1.0)
    return design


def fit_statsmodels(X, y, weights=1.0, **options):
    return sm.WLS(y, create_full_rank_design(X), weights).fit("qr", use_t=True, **options)


def assert_same_report(report, expected, rtol=1e-7):
    actual = report.to_frame().loc[expected.params.index]
    np.testing.assert_allclose(actual.coef, expected.params, rtol=rtol, atol=1e-10)
    np.testing.assert_allclose(actual.stderr, expected.bse, rtol=rtol)
    np.testing.assert_allclose(actual.p, expected.pvalues, rtol=1e3 * rtol, atol=1e-12)
