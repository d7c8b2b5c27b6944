"""Small seeded datasets on which least-squares, SGD and MLP implementations commonly fail.

Each `make_*_case` function returns a dict with X, y and additional values. Its docstring gives
the expected result and the results of the baselines (scikit-learn 1.9.1, statsmodels 0.15,
NumPy 2.4, glum 3.4, scikit-learn-intelex 2026.2). `solve_ols_exactly` is in `support.oracles`.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy import sparse


def _make_linear_data(seed, row_count, column_count):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((row_count, column_count))
    return (
        rng,
        X,
        X @ np.arange(1.0, column_count + 1) + 4 + 0.5 * rng.standard_normal(row_count),
    )


def make_timestamp_plus_indicator_case():
    """A year of Unix seconds and a binary feature with coefficient 25.

    Expected: solve_ols_exactly(X, y); the binary coefficient is about 25, rank 2.
    Baselines: LinearRegression gives it 6e-16, R2 0.060 (exact 0.994), no warning.
    tol=1e-15, statsmodels, lstsq, glum and intelex are correct.
    """
    rng = np.random.default_rng(1)
    timestamps = 1_700_000_000 + np.sort(rng.integers(0, 365 * 86400, 1000))
    indicator = rng.integers(0, 2, 1000)
    y = 100 + 3e-7 * (timestamps - timestamps[0]) + 25 * indicator + rng.standard_normal(1000)
    return {"X": np.column_stack([timestamps, indicator]).astype(float), "y": y}


def make_millisecond_trend_case():
    """One hour of millisecond timestamps, straight-line signal.

    Expected: solve_ols_exactly(X, y); slope about 5e-6 per ms.
    Baselines: lstsq (silently) and statsmodels (with a warning) give slope 1.7e-11;
    glum is 0.4% off, intelex 0.06% off; LinearRegression is correct.
    """
    rng = np.random.default_rng(3)
    timestamps = 1_750_000_000_000 + 6000 * np.arange(600)
    y = 20 + 5e-6 * (timestamps - timestamps[0]) + 0.1 * rng.standard_normal(600)
    return {"X": timestamps[:, None].astype(float), "y": y}


def make_unscaled_degree_10_case():
    """Degree-10 fit to a sine sampled on 0..100.

    Expected: solve_ols_exactly(X, y, degree=10); RMSE near the noise (0.05), and training
    RMSE never rises with the degree.
    Baselines: PolynomialFeatures+LinearRegression RMSE 0.622 (exact 0.04995), not
    monotone in degree, no warning; statsmodels 0.408 (warns); polyfit is correct.
    """
    rng = np.random.default_rng(4)
    x = np.linspace(0, 100, 300)
    return {"X": x[:, None], "y": np.sin(x / 8) + 0.05 * rng.standard_normal(300), "degree": 10}


def make_float32_many_rows_case():
    """Integer-valued float32 columns, 1M rows, no noise; all values exact.

    Expected, by construction: coef (2, -3, 1), intercept 7.
    Baselines: intercept 4.17 (LinearRegression), -469.5 (intelex), -13303 (glum,
    coef 2.22, -2.73, 1.16); no warnings.
    """
    rng = np.random.default_rng(6)
    X = rng.integers(20_000, 21_000, (1_000_000, 3))
    y = X @ [2, -3, 1] + 7
    return {
        "X": X.astype(np.float32),
        "y": y.astype(np.float32),
        "coef": np.array([2.0, -3, 1]),
        "intercept": 7.0,
    }


def make_all_dummies_case():
    """Every level of two factors one-hot encoded, plus an intercept.

    Expected: rank 9 of 11 centered columns, reported to the user; fitted values
    equal solve_ols_exactly on X[:, independent_columns].
    Baselines: statsmodels returns coefficients near -9e11 and RMSE 0.2950 (exact
    0.2924), with a warning; LinearRegression is correct but does not warn.
    """
    rng = np.random.default_rng(8)
    a, b = rng.integers(0, 6, 2000), rng.integers(0, 4, 2000)
    z = rng.standard_normal(2000)
    X = np.column_stack([np.eye(6)[a], np.eye(4)[b], z])
    return {
        "X": X,
        "y": a - 2.0 * b + 3 * z + 0.3 * rng.standard_normal(2000),
        "independent_columns": [1, 2, 3, 4, 5, 7, 8, 9, 10],
    }


def make_wide_and_constant_case():
    """Three rows, five columns, one column constant.

    Expected: zero residual, the constant column's coefficient 0, a rank notice,
    no crash.  Zero residual holds because the centered rows have rank 2.
    Baselines: no crash in LinearRegression, glum or intelex; the constant column gets
    0, 4.60 and -0.037 respectively.
    """
    rng = np.random.default_rng(9)
    X = rng.standard_normal((3, 5))
    X[:, 2] = 0.1
    return {"X": X, "y": rng.standard_normal(3)}


def make_sparse_mixed_scale_case():
    """CSR input whose 12 columns span six decades of scale.

    Expected: solve_ols_exactly(X.toarray(), y); storage format must not change the fit.
    Baselines: RMSE 0.706 (LinearRegression CSR), 0.523 (dense), 1.059 (Ridge CSR),
    0.0990 (Ridge dense, and exact); no warnings.
    """
    rng = np.random.default_rng(10)
    column_scales = np.logspace(0, 6, 12)
    Z = rng.standard_normal((600, 12)) * (rng.random((600, 12)) < 0.3)
    return {
        "X": sparse.csr_matrix(Z * column_scales),
        "y": Z.sum(1) + 2 + 0.1 * rng.standard_normal(600),
    }


def make_zero_weights_case():
    """Six columns; only 4 of 12 rows have nonzero weight; the others have y = 1e6.

    Expected: the same model as fitting the 4 weighted rows alone (a zero weight
    removes its row from the objective), with zero residual on them.
    Baselines: LinearRegression is correct.
    """
    rng = np.random.default_rng(28)
    X, y, sample_weight = (
        rng.standard_normal((12, 6)),
        rng.standard_normal(12),
        rng.uniform(0.5, 2, 12),
    )
    sample_weight[4:], y[4:] = 0, 1e6
    return {"X": X, "y": y, "sample_weight": sample_weight}


def make_nonfinite_case():
    """One NaN in y (row 17); X_nonfinite has an inf at row 5, column 1.

    Expected: an immediate ValueError naming the row and column, never NaN output.
    Baselines: statsmodels and polyfit return NaN coefficients silently for NaN in y;
    LinearRegression raises but names no row or column.
    """
    _, X, y = _make_linear_data(13, 40, 2)
    y_finite, X_nonfinite = y.copy(), X.copy()
    y[17], X_nonfinite[5, 1] = np.nan, np.inf
    return {"X": X, "y": y, "X_nonfinite": X_nonfinite, "y_finite": y_finite}


def make_sgd_scaled_heavy_tail_case():
    """Standardized degree-3 monomials of four log-normal columns (34 terms).

    Expected: RMSE close to np.linalg.lstsq on [1, X] (QR/SVD, no gradients); at
    minimum, no worse than predicting the mean.
    Baselines: SGDRegressor R2 from -1.7e6 to -4.3e9 over 5 seeds, no warning
    (lstsq RMSE 0.4915).
    """
    rng = np.random.default_rng(15)
    Z = rng.lognormal(0, 0.8, (3000, 4))
    X = np.column_stack(
        [
            Z[:, list(c)].prod(1)
            for d in (1, 2, 3)
            for c in combinations_with_replacement(range(4), d)
        ]
    )
    y = Z[:, 0] * Z[:, 1] + Z[:, 2] + 0.5 * rng.standard_normal(3000)
    return {"X": (X - X.mean(0)) / X.std(0), "y": y}


def make_sgd_sparse_intercept_case():
    """Centered data with a target mean of 300, given as CSR.

    Expected: solve_ols_exactly(X.toarray(), y); intercept about 300, same as dense input.
    Baselines: SGDRegressor intercept 244, R2 -102 on CSR (ConvergenceWarning);
    300.0 and 0.992 dense.
    """
    _, X, y = _make_linear_data(16, 300, 4)
    return {"X": sparse.csr_matrix(X), "y": y + 296}


def make_sgd_weight_scale_case():
    """Survey-style weights of a few thousand on standardized data.

    Expected: solve_ols_exactly(X, y, sample_weight); with no penalty, multiplying all the
    weights by a constant cannot change the solution.
    Baselines: SGDRegressor R2 -5e24 (no warning) for w, 0.992 for w/mean, 0.457 for
    w/sum.
    """
    rng, X, y = _make_linear_data(17, 500, 4)
    return {"X": X, "y": y, "sample_weight": rng.integers(500, 5000, 500).astype(float)}


def make_one_minibatch_step_case():
    """Four rows, one feature; one step from zero, rate 0.1, no intercept.

    Expected, for loss mean((Xw - y)^2)/2 and batch size 4:
    w = 0.1 * mean(x*y) = 0.1 * (3+12+27+48)/4 = 2.25.
    Baselines: partial_fit gives 3.0972 (four per-row steps); batch_size is a TypeError.
    """
    x = np.arange(1.0, 5.0)
    return {"X": x[:, None], "y": 3 * x, "coef": 2.25}


def make_sorted_chunks_case():
    """20 chunks arriving in order of column 0; y is quadratic in that column.

    Expected: after one pass, solve_ols_exactly(X, y) for any chunk size and order.
    Baselines: SGDRegressor.partial_fit R2 0.484 (exact 0.744); LinearRegression and
    Ridge have no partial_fit; intelex IncrementalLinearRegression is correct.
    """
    rng = np.random.default_rng(20)
    a = np.sort(rng.uniform(-1.7, 1.7, 10_000))
    X = np.column_stack([a, rng.standard_normal(a.size)])
    return {
        "X": X,
        "y": 2 * a + 1.5 * a**2 - X[:, 1] + 0.2 * rng.standard_normal(a.size),
        "chunk_size": 500,
    }


def make_poly_memory_case():
    """20,000 x 12 input (1.9 MB) expanded to degree 3 (454 terms, 73 MB).

    Expected: RMSE about 0.1 (the noise; the model is well specified), using memory
    of the order of terms^2 (1.7 MB) plus a block, not rows x terms.
    Baselines: PolynomialFeatures+LinearRegression peaks at 219 MB (tracemalloc).
    """
    rng = np.random.default_rng(23)
    X = rng.uniform(-1, 1, (20_000, 12))
    return {
        "X": X,
        "y": X[:, 0] * X[:, 1] * X[:, 2] + X[:, 3] + 0.1 * rng.standard_normal(20_000),
        "degree": 3,
    }


def make_mlp_xor_sigmoid_case():
    """400 jittered XOR points for a sigmoid net with 8 hidden units.

    Expected: accuracy 1.0; two hidden units (OR, AND) separate them.
    A run that stalls on the 50% plateau must not report convergence.
    Baselines: MLPClassifier accuracy 0.24-0.57 in all 10 runs (sgd, adam x 5 seeds),
    each stopping early with no warning.
    """
    rng = np.random.default_rng(25)
    B = rng.integers(0, 2, (400, 2))
    return {"X": B + 0.05 * rng.standard_normal((400, 2)), "y": B[:, 0] ^ B[:, 1]}


def make_mlp_resume_case():
    """A nonlinear target in two features, to train for 30 epochs in one call and in 30 calls.

    Expected: identical weights for one seed (a self-consistency property).
    Baselines: MLPRegressor weights differ by up to 0.71 (warm_start) and 0.36
    (partial_fit).
    """
    rng = np.random.default_rng(26)
    X = rng.standard_normal((400, 2))
    return {"X": X, "y": np.sin(2 * X[:, 0]) + X[:, 1] ** 2, "epochs": 30}


def make_fit_then_fork_case():
    """Fit with 2+ threads, fork, and fit again in the child (use a timeout).

    Expected: the child returns, with the solution of solve_ols_exactly(X, y).
    """
    _, X, y = _make_linear_data(27, 50_000, 8)
    return {"X": X, "y": y}
