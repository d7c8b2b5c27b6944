"""Fit the diabetes data set with four solvers, and print the error and the time of each.

Given a CSV file and its target column, this fits that file's numeric columns instead:
python examples/diabetes.py houses.csv price
"""

import sys
import time

from sklearn.datasets import load_diabetes

import cgd

if len(sys.argv) > 1:
    import pandas as pd

    frame = pd.read_csv(sys.argv[1]).select_dtypes("number").dropna()
    y, X = frame.pop(sys.argv[2]).to_numpy(float), frame.to_numpy(float)
else:
    X, y = load_diabetes(return_X_y=True, scaled=False)

# The gradient descent functions do not scale X, so they need standardized columns and a
# learning rate.
X_scaled = (X - X.mean(axis=0)) / X.std(axis=0)
sgd_parameters = {"epochs": 100, "random_state": 0}
solvers = {
    "closed form": (X, cgd.least_squares, {}),
    "batch descent": (X_scaled, cgd.batch_gd, {"learning_rate": 2 / X.shape[1], "epochs": 1000}),
    "SGD": (X_scaled, cgd.sgd, {"learning_rate": 1 / len(y), **sgd_parameters}),
    "mini-batches of 32": (
        X_scaled,
        cgd.minibatch_gd,
        {"learning_rate": 32 / len(y), "batch_size": 32, **sgd_parameters},
    ),
}

cgd.show_config()
print(f"\n{len(y):,} rows of {X.shape[1]} columns\n")
print(f"{'solver':20}{'sum squared error':>20}{'RMSE':>12}{'time, ms':>10}")
for name, (features, solve, parameters) in solvers.items():
    solve(features, y, **parameters)  # untimed warm-up call
    start = time.perf_counter()
    fit = solve(features, y, **parameters)
    elapsed_seconds = time.perf_counter() - start
    error = cgd.sum_squared_error(features, y, fit.coef, fit.intercept)
    print(f"{name:20}{error:20.7g}{(2 * error / len(y)) ** 0.5:12.6g}{1e3 * elapsed_seconds:10.2f}")
