"""Print the correct digits on NIST data, the relative suboptimality, and the test scores."""

from comparison import harness  # sets environment variables, so it must precede NumPy

# isort: split
import numpy as np
from comparison import datasets, synthetic
from sklearn import linear_model
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import PolynomialFeatures

import cgd


def compute_nist_row(name):
    X, y, parameters, coef, stderr = datasets.load_nist(name)

    def format_digits(intercept, coefficients, certified=coef):
        values = np.append(intercept, coefficients)[-len(certified) :]
        return f"{max(0, datasets.count_correct_digits(values, certified)):.1f}"

    batch_model = cgd.PolynomialRegression(**parameters).fit(X, y)
    incremental_model = cgd.PolynomialRegression(**parameters)
    for i in range(len(y)):
        incremental_model.partial_fit(X[i : i + 1], y[i : i + 1])
    terms = PolynomialFeatures(parameters["degree"], include_bias=False).fit_transform(X)
    baseline = linear_model.LinearRegression(fit_intercept=parameters["fit_intercept"]).fit(
        terms, y
    )
    return (
        name,
        format_digits(batch_model.intercept_, batch_model.coef_),
        format_digits(batch_model.intercept_stderr_, batch_model.coef_stderr_, stderr),
        format_digits(incremental_model.intercept_, incremental_model.coef_),
        format_digits(baseline.intercept_, baseline.coef_),
    )


def compute_suboptimality_row(name, model, X, y):
    actual, optimum = (
        np.sum((m.predict(X) - y) ** 2) for m in (model, cgd.LinearRegression().fit(X, y))
    )
    return name, f"{len(X):,} × {X.shape[1]}", f"{max(0, actual / optimum - 1):.5%}"


def iterate_suboptimality_rows():
    for name, load in (datasets.REAL | datasets.EVALUATION).items():
        X, y = load()
        yield compute_suboptimality_row(name, cgd.GDRegressor().fit(X, y), X, y)
    X, y = synthetic.make_correlated(500_000)
    incremental_model = cgd.GDRegressor(random_state=0)
    for row_indices in np.split(np.arange(len(y)), 500):
        incremental_model.partial_fit(X[row_indices], y[row_indices])
    yield compute_suboptimality_row("One streamed pass", incremental_model, X, y)


def iterate_mlp_score_rows():
    X, X_test, y, y_test = train_test_split(*datasets.load_california(), random_state=0)
    for name, model_class, train, test in (
        (
            "MNIST, accuracy",
            cgd.MLPClassifier,
            datasets.load_mnist("train"),
            datasets.load_mnist("t10k"),
        ),
        ("california, R²", cgd.MLPRegressor, (X, y), (X_test, y_test)),
    ):
        yield (
            name,
            *(f"{model_class(random_state=i).fit(*train).score(*test):.4f}" for i in range(3)),
        )


def main():
    harness.print_table(
        ["Set", "`fit`", "Standard errors", "`partial_fit`, row by row", "scikit-learn"],
        map(compute_nist_row, datasets.NIST),
    )
    harness.print_table(["Table", "Shape", "Cost above the minimum"], iterate_suboptimality_rows())
    harness.print_table(["Held-out rows", "Seed 0", "Seed 1", "Seed 2"], iterate_mlp_score_rows())


if __name__ == "__main__":
    main()
