"""Plot the paths of batch, mini-batch and stochastic gradient descent on the loss contours."""

import numpy as np
from matplotlib import pyplot

import cgd

rng = np.random.default_rng(0)
x = rng.normal(0.6, 1, 80)
y = 3 * x + 2 + 1.5 * rng.standard_normal(80)

parameters = {
    "learning_rate": 0.08,
    "initial_coef": [-2],
    "initial_intercept": 5,
    "keep_path": "step",
}
fits = {
    "stochastic": cgd.sgd(x, y, epochs=2, random_state=0, **parameters),
    "batches of 8": cgd.minibatch_gd(x, y, epochs=10, batch_size=8, random_state=0, **parameters),
    "batch": cgd.batch_gd(x, y, epochs=100, **parameters),
}
for name, fit in fits.items():
    print(f"{name}: cost {cgd.quadratic_cost(x, y, fit.coef, fit.intercept):.3f}")

cgd.plot.descent(x, y, *fits.values(), labels=list(fits)).figure.savefig("three_descents.png")
pyplot.show()
