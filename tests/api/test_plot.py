"""The data, labels and axis limits of the artists that cgd.plot creates."""

import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from support.arrays import assert_close
from support.specs import DatasetSpec

import cgd


@pytest.fixture(autouse=True)
def render_figures():
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_loss_curve_draws_training_and_validation_losses():
    X, y, _ = DatasetSpec(100, 3).create_arrays()
    fit = cgd.sgd(X, y, learning_rate=0.01, epochs=5)
    model = cgd.MLPRegressor(early_stopping=True, max_iter=7, tol=None).fit(X, y)
    labels = ["_first", r"$\broken$"]
    ax = cgd.plot.loss_curve(fit, model, labels=labels)
    curves = fit.loss_curve.tolist(), model.loss_curve_, model.validation_loss_curve_
    assert [list(line.get_ydata()) for line in ax.lines] == list(curves)
    assert get_legend_labels(ax) == labels
    with pytest.raises(ValueError, match="no epochs"):
        cgd.plot.loss_curve(cgd.least_squares(X, y))


def test_fit_draws_curve_and_axis_labels_for_one_feature():
    X, y, _ = DatasetSpec(100, 1).create_arrays()
    X, y = pd.DataFrame(X, columns=[r"cost in $\x$"]), pd.Series(y, name="a $^$ b")
    model = cgd.PolynomialRegression().fit(X, y)
    ax = cgd.plot.fit(model, X, y)
    grid, curve = ax.lines[0].get_data()
    assert_close(curve, model.intercept_ + model.coef_ @ [grid, grid**2])
    assert (ax.get_xlabel(), ax.get_ylabel()) == (X.columns[0], y.name)


@pytest.mark.parametrize(
    "spec", [DatasetSpec(100, 3), DatasetSpec(100, 3, layout="csr", output_count=2)], ids=str
)
def test_fit_and_residuals_draw_scatter_for_many_features(spec):
    X, y, _ = spec.create_arrays()
    fit = cgd.least_squares(X, y)
    actual, predicted = (a.reshape(100, -1)[:, -1] for a in (y, fit.predict(X)))
    assert_close(cgd.plot.fit(fit, X, y).collections[-1].get_offsets().T, [actual, predicted])
    points = cgd.plot.residuals(fit, X, y).collections[-1].get_offsets().T
    assert_close(points, [predicted, actual - predicted])


def test_surface_draws_path_on_2d_and_3d_axes():
    path = cgd.minimize(lambda v: 2 * v * [1, 5], [2.0, 1.0], learning_rate=0.08, steps=9)

    def compute_cost(v):
        return v[0] ** 2 + 5 * v[1] ** 2

    assert_close(cgd.plot.surface(compute_cost, path).lines[0].get_xydata(), path)
    ax = pyplot.figure().add_subplot(projection="3d")
    assert cgd.plot.surface(compute_cost, path, labels=["path"], ax=ax) is ax
    assert_close(ax.lines[0].get_data_3d()[2], compute_cost(path.T))


@pytest.mark.parametrize("column_count", [1, 2])
def test_descent_path_height_equals_loss_curve(column_count):
    X, y, _ = DatasetSpec(100, column_count).create_arrays()
    fit = cgd.batch_gd(
        X, y, learning_rate=0.2, epochs=6, keep_path="epoch", fit_intercept=column_count == 1
    )
    ax = cgd.plot.descent(X, y, fit, ax=pyplot.figure().add_subplot(projection="3d"))
    assert_close(ax.lines[0].get_data_3d()[2][:-1], fit.loss_curve)
    with pytest.raises(ValueError, match="keep_path"):
        cgd.plot.descent(X, y, cgd.least_squares(X, y))


def test_missing_matplotlib_error_names_install_command(monkeypatch):
    fit = cgd.sgd([1], [1], learning_rate=0.1, epochs=1)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        with pytest.raises(ImportError, match=r"pip install .*\[plot\]"):
            cgd.plot.loss_curve(fit)


def test_default_labels_are_distinct():
    X, y, _ = DatasetSpec(100, 1).create_arrays()
    fits = [cgd.sgd(X, y, learning_rate=r, epochs=3, keep_path="epoch") for r in (0.01, 0.02)]
    ax = cgd.plot.loss_curve(*fits, cgd.GDRegressor().fit(X, y))
    assert get_legend_labels(ax) == ["Fit 1", "Fit 2", "GDRegressor"]
    assert get_legend_labels(cgd.plot.loss_curve(*fits, ax=ax))[3:] == ["Fit 4", "Fit 5"]
    assert get_legend_labels(cgd.plot.descent(X, y, *fits)) == ["Fit 1", "Fit 2"]
    assert get_legend_labels(cgd.plot.loss_curve(*fits, labels=np.array([0.01, 0.02]))) == [
        "0.01",
        "0.02",
    ]


@pytest.mark.parametrize("column_count", [1, 2])
def test_overlaid_fits_have_distinct_colors_and_literal_labels(column_count):
    X, y, _ = DatasetSpec(100, column_count).create_arrays()
    labels, ax = ["_first", r"$\broken$", "third"], pyplot.subplots()[1]
    ax.axvline(0, label="origin")
    for degree, label in enumerate(labels, 1):
        cgd.plot.fit(cgd.least_squares(X, y, degree=degree), X, y, ax, label=label)
    assert get_legend_labels(ax) == [*labels, "origin"]
    if column_count == 1:
        assert len(ax.collections) == 1
        assert len({line.get_color() for line in ax.lines[1:]}) == 3
    else:
        assert len({tuple(points.get_facecolor()[0]) for points in ax.collections}) == 3


def test_fit_labels_each_output():
    X, y, _ = DatasetSpec(100, 1, output_count=2).create_arrays()
    ax = cgd.plot.fit(cgd.least_squares(X, y), X, y, label="line")
    assert get_legend_labels(ax) == ["line, output 0", "line, output 1"]


@pytest.mark.parametrize("degrees", [[14], [1, 14], [14, 1]])
def test_oscillating_curve_does_not_set_axis_limits(degrees):
    rng = np.random.default_rng(0)
    x, y, ax = rng.random(15), rng.standard_normal(15), None
    for degree in degrees:
        ax = cgd.plot.fit(cgd.least_squares(x, y, degree=degree), x, y, ax)
    lower, upper = ax.get_ylim()
    assert max(np.ptp(line.get_ydata()) for line in ax.lines) > 100 * np.ptp(y)
    assert lower < y.min() < y.max() < upper < lower + 2 * np.ptp(y)


def test_curve_outside_data_range_stays_visible():
    ax = cgd.plot.fit(cgd.Fit(np.ones(1), 50.0), [0, 1], [0, 1])
    assert ax.get_ylim()[1] > 50


@pytest.mark.parametrize("column_count", [1, 2])
def test_descent_accepts_single_column_target(column_count):
    X, y, _ = DatasetSpec(100, column_count, output_count=1).create_arrays()
    options = {"fit_intercept": column_count == 1, "initial_intercept": 2, "keep_path": "epoch"}
    fits = [cgd.batch_gd(X, t, learning_rate=0.2, epochs=6, **options) for t in (y, y[:, 0])]
    ax = cgd.plot.descent(X, y, *fits, ax=pyplot.figure().add_subplot(projection="3d"))
    for line, fit in zip(ax.lines[:2], fits, strict=True):
        assert_close(line.get_data_3d()[2][:-1], fit.loss_curve)
    with pytest.raises(ValueError, match="2 outputs"):
        cgd.plot.descent(X, np.hstack([y, y]), *fits)
