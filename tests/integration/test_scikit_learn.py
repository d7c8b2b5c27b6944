"""Compatibility with scikit-learn's tools, and parameter equivalence with its estimators."""

import joblib
import numpy as np
import pytest
import sklearn
from sklearn import linear_model, neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from support.arrays import assert_close, flatten_parameters
from support.specs import DatasetSpec

import cgd
from cgd._backends import machine

ESTIMATORS = [
    cgd.LinearRegression(),
    cgd.PolynomialRegression(),
    cgd.GDRegressor(),
    cgd.MLPRegressor(),
    cgd.MLPClassifier(),
    cgd.GDClassifier(),
    cgd.LogisticRegression(),
    cgd.LogisticRegression(l2=0.01),
    cgd.PoissonRegressor(),
    cgd.GammaRegressor(),
    cgd.TweedieRegressor(),
    cgd.HuberRegressor(),
    cgd.QuantileRegressor(),
    cgd.LinearRegression(l1=0.01, l2=0.01, standardize=True),
    cgd.LogisticRegression(l1=0.01, l2=0.01),
    cgd.PenaltySearchCV(cgd.LinearRegression(), l1_ratio=0.5, penalties=3, cv=2),
    cgd.PenaltySearchCV(cgd.LogisticRegression(), l1_ratio=0.5, penalties=3, cv=2),
]


def get_expected_failures(estimator):
    reason = "descent on weighted and on repeated rows takes different steps"
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    if isinstance(estimator, cgd.LogisticRegression) and estimator.l2 == "auto":
        return dict.fromkeys(names, "l2='auto' depends on the number of rows")
    return dict.fromkeys(names, reason) if hasattr(estimator, "learning_rate") else {}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@estimator_checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_column_names_are_checked_as_in_scikit_learn(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_pipeline_with_transformed_target_matches_scikit_learn():
    X, y, _ = DatasetSpec(200, 4).create_arrays()
    actual, expected = (
        TransformedTargetRegressor(
            make_pipeline(StandardScaler(), model), transformer=StandardScaler()
        )
        for model in (cgd.LinearRegression(), linear_model.LinearRegression())
    )
    assert_close(actual.fit(X, y).predict(X), expected.fit(X, y).predict(X))


@pytest.mark.parametrize(
    "create_estimator", [cgd.LinearRegression, cgd.GDRegressor, cgd.MLPRegressor]
)
def test_metadata_routing_passes_sample_weight(create_estimator):
    X, y, sample_weight = DatasetSpec(200, 4, is_weighted=True).create_arrays()
    y[sample_weight == 0] = 1e6
    with sklearn.config_context(enable_metadata_routing=True):
        model = (
            create_estimator()
            .set_fit_request(sample_weight=True)
            .set_score_request(sample_weight=True)
        )
        scores = cross_validate(model, X, y, cv=3, params={"sample_weight": sample_weight})[
            "test_score"
        ]
    assert scores.min() > 0.5


def test_parallel_search_limits_threads_per_worker():
    X, y, _ = DatasetSpec(200, 4).create_arrays()
    search = GridSearchCV(cgd.GDRegressor(), {"l2": [1e-6, 100]}, n_jobs=-1).fit(X, y)
    assert search.best_params_ == {"l2": 1e-6}
    assert joblib.Parallel(-1)([joblib.delayed(machine.count_usable_threads)()]) == [1]


def test_ridge_alpha_is_l2_times_the_total_weight():
    X, y, sample_weight = DatasetSpec(200, 4, is_weighted=True).create_arrays()
    for fit_weight, total_weight in (None, len(y)), (sample_weight, sample_weight.sum()):
        model = cgd.LinearRegression(l2=30 / total_weight).fit(X, y, fit_weight)
        assert_close(
            flatten_parameters(model),
            flatten_parameters(linear_model.Ridge(30).fit(X, y, fit_weight)),
        )


def test_sgd_regressor_alpha_is_l2():
    X, y, _ = DatasetSpec(200, 4).create_arrays()
    common_options = {"max_iter": 3, "tol": None}
    baseline = linear_model.SGDRegressor(
        alpha=0.3, learning_rate="constant", eta0=0.01, shuffle=False, **common_options
    )
    model = cgd.GDRegressor(l2=0.3, learning_rate=0.01, sampling="in_order", **common_options)
    assert_close(flatten_parameters(model.fit(X, y)), flatten_parameters(baseline.fit(X, y)))


@pytest.mark.parametrize("name", ["MLPRegressor", "MLPClassifier"])
def test_mlp_alpha_is_l2_times_the_batch_size(name):
    X, y, _ = DatasetSpec(200, 4).create_arrays()
    y = y if name == "MLPRegressor" else np.digitize(y, [1.5, 2.5])
    common_options = {"solver": "sgd", "batch_size": 20, "momentum": 0}
    baseline = getattr(neural_network, name)(
        hidden_layer_sizes=5, alpha=2, learning_rate_init=0.05, shuffle=False, **common_options
    )
    baseline.partial_fit(X, y, **({} if name == "MLPRegressor" else {"classes": [0, 1, 2]}))
    model = getattr(cgd, name)(
        5,
        l2=2 / 20,
        learning_rate=0.05,
        sampling="in_order",
        standardize=False,
        max_iter=1,
        tol=None,
        **common_options,
    ).fit(X, y, initial_coefs=baseline.coefs_, initial_intercepts=baseline.intercepts_)
    assert_close(flatten_parameters(model), flatten_parameters(baseline.partial_fit(X, y)))


@pytest.mark.parametrize(
    ("model", "baseline"),
    [
        (cgd.LinearRegression(), linear_model.LinearRegression()),
        (cgd.GDRegressor(), linear_model.SGDRegressor()),
        (cgd.MLPRegressor(), neural_network.MLPRegressor(learning_rate_init=0.05)),
    ],
    ids=str,
)
def test_column_target_prediction_shape_matches_scikit_learn(model, baseline):
    X, y, _ = DatasetSpec(200, 4, output_count=1).create_arrays()
    assert model.fit(X, y).predict(X).shape == baseline.fit(X, y).predict(X).shape


def test_random_state_none_uses_global_seed():
    X, y, _ = DatasetSpec(200, 4).create_arrays()
    model, runs = cgd.MLPRegressor(max_iter=2, tol=None), []
    for _ in range(2):
        np.random.seed(1)  # noqa: NPY002
        runs.append([flatten_parameters(model.fit(X, y)) for _ in range(2)])
    np.testing.assert_array_equal(*runs)
    assert not np.array_equal(*runs[0])


@pytest.mark.parametrize("selector_class", [RFE, SelectFromModel])
def test_feature_selection_on_polynomial_error_names_cause(selector_class):
    X, y, _ = DatasetSpec(60, 4).create_arrays()
    with pytest.raises(ValueError, match="14 terms"):
        selector_class(cgd.PolynomialRegression()).fit_transform(X, y)
    assert selector_class(cgd.PolynomialRegression(1)).fit_transform(X, y).shape[1] < 4
