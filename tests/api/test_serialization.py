"""Pickles of every format load, predict and resume training."""

import io
import pickle

import numpy as np
import pytest
import skops.io
from support import stored_models
from support.arrays import assert_close
from support.losses import predict_means

import cgd
from cgd import _serialization

X = np.sin(np.arange(120.0) ** 2).reshape(40, 3) * [1, 10, 100] + 5
y = X @ [3, 0.2, 0.01] + np.cos(np.arange(40.0))
LABELS = np.array(["low", "middle", "high"])[np.digitize(y, [15, 18])]
SHORT_FIT_PARAMETERS = {"max_iter": 3, "tol": None, "random_state": 0}


def select_targets(model):
    return LABELS if isinstance(model, cgd.MLPClassifier) else y


def collect_predictions(model):
    """Return the predictions before and after one partial_fit call, and any coef_stderr_."""
    predictions = [predict_means(model, X)]
    if isinstance(model, cgd.LinearRegression):
        predictions.append(model.coef_stderr_)
    if not isinstance(model, cgd.Fit):
        predictions.append(predict_means(model.partial_fit(X[:20], select_targets(model)[:20]), X))
    return predictions


def fit_models():
    estimators = [
        cgd.LinearRegression(),
        cgd.PolynomialRegression(),
        cgd.GDRegressor(random_state=0),
        cgd.GDRegressor(batch_size=4, momentum=0.5, l2=0.1, **SHORT_FIT_PARAMETERS),
        cgd.MLPRegressor((4, 3), **SHORT_FIT_PARAMETERS),
        cgd.MLPClassifier(4, solver="sgd", **SHORT_FIT_PARAMETERS),
    ]
    fits = [
        cgd.least_squares(X, y, degree=2),
        cgd.sgd(X, y, learning_rate=1e-5, epochs=2, keep_path="epoch", random_state=0),
    ]
    return [model.fit(X, select_targets(model)) for model in estimators] + fits


def create_snapshot():
    return [(pickle.dumps(model, protocol=4), collect_predictions(model)) for model in fit_models()]


class PublicNameUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module == "cgd" and name in cgd.__all__) or module.split(".")[0] == "numpy"
        return super().find_class(module, name)


def assert_pickles_reproduce_predictions(snapshot, backend="auto"):
    for data, expected_predictions in snapshot:
        model = PublicNameUnpickler(io.BytesIO(data)).load()
        if not isinstance(model, cgd.Fit):
            model.set_params(backend=backend)
        for actual, expected in zip(collect_predictions(model), expected_predictions, strict=True):
            assert_close(actual, expected, 1e-9)


def test_format_1_models_load_and_resume_training(instruction_set, backend):
    assert_pickles_reproduce_predictions(
        pickle.loads((stored_models.FIXTURE_DIRECTORY / "format-1.pickle").read_bytes()), backend
    )


def assert_outputs_equal(actual, expected, tolerance):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_outputs_equal(actual[key], value, tolerance)
    elif isinstance(expected, list) and expected and isinstance(expected[0], np.ndarray):
        for pair in zip(actual, expected, strict=True):
            assert_outputs_equal(*pair, tolerance)
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        assert_close(np.nan_to_num(actual), np.nan_to_num(expected), tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_snapshot_is_reproduced(snapshot, subtests):
    datasets = stored_models.make_datasets()
    for (kind, name), (data, expected) in snapshot.items():
        with subtests.test(f"{kind}, {name}"):
            actual = stored_models.collect_outputs(pickle.loads(data), datasets[name])
            assert_outputs_equal(actual, expected, 1e-5 if name == "float32" else 1e-9)


@pytest.mark.parametrize("version", range(1, _serialization.FORMAT + 1))
def test_every_kind_of_stored_model_loads_and_resumes_training(version, instruction_set, subtests):
    assert_snapshot_is_reproduced(stored_models.load_snapshot(version), subtests)


def test_every_kind_of_model_is_preserved_by_pickle_round_trip(subtests):
    assert_snapshot_is_reproduced(stored_models.create_snapshot(), subtests)


def test_pickles_reference_only_public_and_numpy_names():
    assert_pickles_reproduce_predictions(create_snapshot())


def test_out_of_band_unpickling_copies_buffers():
    """Dask transfers arrays as out-of-band buffers, which may be unaligned."""
    for model in fit_models():
        buffers = []
        data = pickle.dumps(model, protocol=5, buffer_callback=buffers.append)
        messages = [np.frombuffer(b"x" + bytes(b.raw()), np.uint8).copy()[1:] for b in buffers]
        received = pickle.loads(data, buffers=messages)
        for message in messages:
            message[:] = 255
        np.testing.assert_array_equal(predict_means(received, X), predict_means(model, X))


def test_newer_format_raises_value_error(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_serialization, "FORMAT", _serialization.FORMAT + 1)
        data = pickle.dumps(cgd.LinearRegression().fit(X, y))
    with pytest.raises(ValueError, match="Upgrade cgd"):
        pickle.loads(data)


def test_skops_preserves_every_kind_of_estimator_as_pickle_does():
    datasets = stored_models.make_datasets()
    for kind, name, model in stored_models.fit_models(datasets):
        if hasattr(model, "get_params"):
            data = skops.io.dumps(model)
            types = skops.io.get_untrusted_types(data=data)
            assert all(name.startswith(("cgd.", "numpy.", "scipy.")) for name in types), types
            actual, expected = (
                stored_models.collect_outputs(copy, datasets[name])
                for copy in (skops.io.loads(data, trusted=types), pickle.loads(pickle.dumps(model)))
            )
            np.testing.assert_equal(actual, expected, f"{kind} on {name}")
