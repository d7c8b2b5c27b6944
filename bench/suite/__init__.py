"""asv benchmarks that track cgd across commits. `comparison` times it against its peers."""

import numpy as np
from scipy import sparse

import cgd

EPOCH_PARAMETERS = {"learning_rate": 1e-5, "epochs": 2}


class Dense:
    params = ["2000000x10", "500000x100", "50000x1000"], ["float64", "float32"], ["C", "F"]
    param_names = "shape", "dtype", "order"

    def setup(self, shape, dtype, order):
        rng = np.random.default_rng(0)
        X = rng.standard_normal([int(size) for size in shape.split("x")], dtype)
        self.data = np.asarray(X, order=order), X[:, 0] + rng.standard_normal(len(X), dtype)
        self.coef = np.ones(X.shape[1], dtype)

    def time_error(self, *_):
        cgd.sum_squared_error(*self.data, self.coef)

    def time_gradient(self, *_):
        cgd.gradient(*self.data, self.coef)

    def time_sgd(self, *_):
        cgd.sgd(*self.data, **EPOCH_PARAMETERS)

    def time_batch_32(self, *_):
        cgd.minibatch_gd(*self.data, batch_size=32, **EPOCH_PARAMETERS)

    def time_batch_1024(self, *_):
        cgd.minibatch_gd(*self.data, batch_size=1024, **EPOCH_PARAMETERS)

    def time_closed_form(self, *_):
        cgd.least_squares(*self.data)

    def time_gd_regressor_fit(self, *_):
        cgd.GDRegressor().fit(*self.data)


class Sparse:
    def setup(self):
        rng = np.random.default_rng(0)
        X = sparse.random_array((100_000, 10**6), density=4e-5, format="csr", random_state=rng)
        self.data = X, rng.standard_normal(100_000)

    def time_sgd(self):
        cgd.sgd(*self.data, **EPOCH_PARAMETERS)

    def time_gd_regressor_fit(self):
        cgd.GDRegressor(l2=1e-4).fit(*self.data)


class Network:
    params = [10, 32, 128], ["sgd", "adam"]
    param_names = "batch_size", "solver"

    def setup(self, batch_size, solver):
        self.X = np.random.default_rng(0).standard_normal((20_000, 784), np.float32)
        self.y = self.X[:, :10].argmax(axis=1)
        self.model = cgd.MLPClassifier(solver=solver, batch_size=batch_size, max_iter=1, tol=None)
        self.model.fit(self.X[:500], self.y[:500])

    def time_epoch(self, *_):
        self.model.fit(self.X, self.y)

    def time_predict(self, *_):
        self.model.predict(self.X)
