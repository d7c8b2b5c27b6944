"""One model for each kind of fit, and the outputs that its pickle must reproduce.

To store the models of a new format, run this file: python tests/support/stored_models.py
"""

import copy
import lzma
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import cgd

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored"
SHORT_FIT_PARAMETERS = {"max_iter": 3, "tol": None, "random_state": 0}
CHUNK_ROW_COUNT = 20
FITTED_ATTRIBUTES = (
    "coef_ intercept_ coef_stderr_ intercept_stderr_ rank_ coefs_ intercepts_ classes_ loss_curve_ "
    "validation_loss_curve_ n_iter_ converged_ scale_ n_features_in_ feature_names_in_ "
    "coef intercept loss_curve coef_path intercept_path penalty_ penalties_ cv_losses_"
)
SUMMARY_ATTRIBUTES = (
    "names coef stderr t p lower upper level r_squared adjusted_r_squared residual_stderr rows "
    "rank degrees_of_freedom dependent has_intercept"
)


@dataclass
class TrainingData:
    X: object
    y: object
    sample_weight: object = None

    def get_chunk(self, start):
        row_slice = slice(start, start + CHUNK_ROW_COUNT)
        chunk_weight = None if self.sample_weight is None else self.sample_weight[row_slice]
        return self.X[row_slice], self.y[row_slice], chunk_weight


def make_wide_sparse(row_count, column_count):
    row_indices = np.repeat(np.arange(row_count), 3)
    column_indices = np.arange(3 * row_count) ** 2 % 211 * (column_count // 211)
    values = 1.0 + np.arange(3 * row_count) % 4
    X = sparse.csr_array((values, (row_indices, column_indices)), (row_count, column_count))
    return TrainingData(X, X @ np.sin(np.arange(column_count)) + np.cos(np.arange(row_count)))


def make_mixed_frame(X):
    rows = np.arange(len(X))
    columns = {
        "town": np.array(["York", "Bath", "Ely"])[rows % 3],
        "age": np.where(rows % 7, X[:, 0], np.nan),
        "grade": pd.Categorical(rows // 2 % 4, [3, 2, 1, 0]),
        "sold": pd.to_datetime(rows**2 % 101, unit="D"),
    }
    return pd.DataFrame(columns)


def make_datasets():
    """Return data that is built without a random generator, so it never changes."""
    X = np.sin(np.arange(180.0) ** 2).reshape(60, 3) * [1, 10, 100] + 5
    y = X @ [3, 0.2, 0.01] + np.cos(np.arange(60.0))
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [15, 18])]
    return {
        "dense": TrainingData(X, y),
        "sparse": TrainingData(sparse.csr_array(X * (np.cos(X) > 0)), y),
        "float32": TrainingData(X.astype(np.float32), y.astype(np.float32)),
        "weighted": TrainingData(X, y, np.arange(60.0) % 4),
        "multi-output": TrainingData(X, np.column_stack([y, np.sin(y)])),
        "named": TrainingData(pd.DataFrame(X, columns=["age", "area", "price"]), y),
        "dependent": TrainingData(np.column_stack([X, 2 * X[:, 0]]), y),
        "labels": TrainingData(X, labels),
        "binary": TrainingData(X, y > 16),
        "multilabel": TrainingData(X, (X > 5).astype(int)),
        "wide sparse": make_wide_sparse(600, 8500),
        "categories": TrainingData(make_mixed_frame(X), y),
    }


def fit_in_chunks(model, data, **keywords):
    for start in 0, CHUNK_ROW_COUNT:
        model.partial_fit(*data.get_chunk(start), **keywords)
    return model


def fit_models(datasets):
    """Yield the name of each kind of fit, the name of its data, and the model."""
    regressors = {
        "closed form": cgd.LinearRegression(),
        "ridge": cgd.LinearRegression(l2=0.1, fit_intercept=False),
        "forgetting": cgd.LinearRegression(half_life=15),
        "polynomial": cgd.PolynomialRegression(),
        "elastic net": cgd.PolynomialRegression(l1=0.05, l2=0.01, standardize=True),
        "conjugate gradients": cgd.GDRegressor(random_state=0),
        "automatic steps": cgd.GDRegressor(
            batch_size=4, momentum=0.5, l2=0.1, **SHORT_FIT_PARAMETERS
        ),
        "textbook steps": cgd.GDRegressor(learning_rate=1e-5, average=True, **SHORT_FIT_PARAMETERS),
        "network": cgd.MLPRegressor((4, 3), **SHORT_FIT_PARAMETERS),
    }
    classifiers = {
        "classifier": cgd.MLPClassifier(4, **SHORT_FIT_PARAMETERS),
        "quadratic classifier": cgd.MLPClassifier(
            4, solver="sgd", loss="quadratic", **SHORT_FIT_PARAMETERS
        ),
    }
    regression_names = "dense", "sparse", "float32", "weighted", "multi-output", "named"
    groups = (regressors, regression_names), (classifiers, ("labels", "binary", "multilabel"))
    for estimators, data_names in groups:
        for kind, estimator in estimators.items():
            for name in data_names:
                data = datasets[name]
                yield kind, name, copy.copy(estimator).fit(data.X, data.y, data.sample_weight)
    for kind, estimator in regressors.items():
        for name in "dense", "sparse":
            yield f"mid-stream {kind}", name, fit_in_chunks(copy.copy(estimator), datasets[name])
    mixed = datasets["categories"]
    for kind, estimator in regressors.items():
        estimator = copy.copy(estimator).set_params(
            handle_missing="impute", handle_unknown="ignore"
        )
        yield kind, "categories", copy.copy(estimator).fit(mixed.X, mixed.y)
        yield f"mid-stream {kind}", "categories", fit_in_chunks(estimator, mixed)
    robust = cgd.LinearRegression(covariance="cluster", handle_missing="impute")
    yield "summary", "categories", robust.fit(mixed.X, mixed.y, groups=np.arange(60) % 11).summary()
    yield "clustered", "categories", robust
    exact_estimators = {
        "poisson": cgd.PoissonRegressor(covariance="HC1"),
        "gamma": cgd.GammaRegressor(l2=0.1, standardize=True),
        "tweedie": cgd.TweedieRegressor(power=1.2),
        "huber": cgd.HuberRegressor(),
        "positive lasso": cgd.PoissonRegressor(l1=0.05, positive=True),
        "quantile": cgd.QuantileRegressor(quantile=0.3),
    }
    for kind, estimator in exact_estimators.items():
        yield (
            kind,
            "categories",
            estimator.set_params(handle_missing="impute").fit(mixed.X, mixed.y),
        )
    for estimator, name in (cgd.LinearRegression(), "sparse"), (cgd.LogisticRegression(), "labels"):
        search, data = cgd.PenaltySearchCV(estimator, penalties=4, cv=2), datasets[name]
        yield "search", name, search.fit(data.X, data.y)
    for loss in "huber", "quantile", "poisson":
        for estimator in cgd.GDRegressor(batch_size=4), cgd.MLPRegressor(4):
            estimator.set_params(loss=loss, **SHORT_FIT_PARAMETERS)
            kind = f"mid-stream {loss} {type(estimator).__name__}"
            yield kind, "dense", fit_in_chunks(estimator, datasets["dense"])
    for name in "labels", "binary":
        data = datasets[name]
        yield "logistic", name, cgd.LogisticRegression().fit(data.X, data.y)
        with warnings.catch_warnings(action="ignore", category=cgd.SeparationWarning):
            logistic = cgd.LogisticRegression(l2=0).fit(data.X, data.y)
        yield "summary", name, logistic.summary()
        yield "unpenalized logistic", name, logistic
        stream = cgd.GDClassifier(random_state=0)
        yield "mid-stream GDClassifier", name, fit_in_chunks(stream, data, classes=data.y)
    labels = datasets["labels"]
    stream = fit_in_chunks(cgd.MLPClassifier(4, **SHORT_FIT_PARAMETERS), labels, classes=labels.y)
    yield "mid-stream classifier", "labels", stream
    wide, dense = datasets["wide sparse"], datasets["dense"]
    for estimator in cgd.LinearRegression(l2=0.01), cgd.GDRegressor(l2=0.01, random_state=0):
        yield type(estimator).__name__, "wide sparse", estimator.fit(wide.X, wide.y)
    yield "mid-stream", "wide sparse", fit_in_chunks(cgd.GDRegressor(random_state=0), wide)
    for estimator in cgd.GDRegressor(batch_size=4), cgd.MLPRegressor(4):
        estimator.set_params(early_stopping=True, **SHORT_FIT_PARAMETERS).fit(dense.X, dense.y)
        yield f"early-stopped {type(estimator).__name__}", "dense", estimator
    for name in "named", "multi-output", "weighted", "dependent":
        data = datasets[name]
        yield "summary", name, cgd.LinearRegression().fit(*vars(data).values()).summary(0.9)
        yield "least_squares", name, cgd.least_squares(data.X, data.y, degree=2)
        sgd_options = {"learning_rate": 1e-5, "epochs": 2, "keep_path": "epoch", "random_state": 0}
        yield "sgd", name, cgd.sgd(data.X, data.y, **sgd_options)


def collect_outputs(model, data):
    """Return the model's attributes and predictions, and its predictions after one more chunk."""
    is_summary = not hasattr(model, "predict")
    names = (SUMMARY_ATTRIBUTES if is_summary else FITTED_ATTRIBUTES).split()
    outputs = {name: copy.deepcopy(getattr(model, name)) for name in names if hasattr(model, name)}
    if is_summary:
        return outputs
    predict = getattr(model, "predict_proba", model.predict)
    outputs["predictions"] = predict(data.X)
    if hasattr(model, "get_params"):
        outputs["parameters"] = model.get_params()
        outputs["parameters"].pop("estimator", None)  # its own parameters are listed
        if getattr(model, "early_stopping", False) is True:
            model.set_params(early_stopping=False)
        if hasattr(model, "learning_rate") or hasattr(model, "rank_"):
            model.partial_fit(*data.get_chunk(2 * CHUNK_ROW_COUNT))
            outputs["resumed predictions"] = predict(data.X)
    return outputs


def create_snapshot():
    """Return {(kind, data name): (pickle, outputs of the model that was pickled)}."""
    datasets = make_datasets()
    return {
        (kind, name): (pickle.dumps(model, protocol=4), collect_outputs(model, datasets[name]))
        for kind, name, model in fit_models(datasets)
    }


def load_snapshot(format_version):
    path = FIXTURE_DIRECTORY / f"format-{format_version}-kinds.pickle.xz"
    return pickle.loads(lzma.decompress(path.read_bytes()))


if __name__ == "__main__":
    version = cgd.LinearRegression().__getstate__()["format"]
    with lzma.open(FIXTURE_DIRECTORY / f"format-{version}-kinds.pickle.xz", "xb") as file:
        pickle.dump(create_snapshot(), file, protocol=4)
