"""`score` against scikit-learn's metrics, and its input validation."""

import numpy as np
import pytest
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.metrics import accuracy_score, r2_score
from support.linear_dataset import LABELS, X, y
from support.specs import SHORT_FIT_PARAMETERS

import cgd


@pytest.mark.parametrize("sample_weight", [None, np.arange(60) % 4])
def test_scores_equal_scikit_learn_metrics(sample_weight):
    targets = np.column_stack([y**2, np.full(60, 2.0), 1e9 + np.sin(y)])
    for fitted, scored in (y**2, y), (targets, targets), (targets, targets + 1):
        model = cgd.LinearRegression().fit(X, fitted)
        expected = r2_score(scored, model.predict(X), sample_weight=sample_weight)
        assert model.score(X, scored, sample_weight) == pytest.approx(expected, rel=1e-9)
    for labels in LABELS, y.round() % 3, X > 0:
        model = cgd.MLPClassifier(3, **SHORT_FIT_PARAMETERS).fit(X, labels)
        expected = accuracy_score(labels, model.predict(X), sample_weight=sample_weight)
        assert model.score(X, labels, sample_weight) == pytest.approx(expected)


def test_score_rejects_invalid_inputs():
    model = cgd.LinearRegression().fit(X, y)
    with pytest.warns(UndefinedMetricWarning):
        assert np.isnan(model.score(X[:1], y[:1]))
    for inputs, message in [
        ((X, X), "3 outputs"),
        ((X, y[1:]), "60 and 59"),
        ((X, y, 0), "is zero"),
        ((X, y, -1), "negative"),
        ((X, 2**60 + np.arange(60)), "cannot distinguish"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.score(*inputs)
    with pytest.raises(ValueError, match="labels of type"):
        cgd.MLPClassifier(3, **SHORT_FIT_PARAMETERS).fit(X, LABELS).score(X, y > 0)
