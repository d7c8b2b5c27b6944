"""Plot the loss at three learning rates. The DivergenceError of the largest names a stable rate."""

import numpy as np
from matplotlib import pyplot

import cgd

rng = np.random.default_rng(0)
x = rng.uniform(0, 4, 100)
y = 3 * x + 2 + rng.standard_normal(100)

fits = {f"{rate}": cgd.batch_gd(x, y, learning_rate=rate, epochs=40) for rate in (0.003, 0.15)}
try:
    cgd.batch_gd(x, y, learning_rate=0.35, epochs=40)
except cgd.DivergenceError as error:
    print(error)
    fits["0.35, stopped"] = error

ax = cgd.plot.loss_curve(*fits.values(), labels=[f"learning_rate={name}" for name in fits])
ax.figure.savefig("learning_rates.png")
pyplot.show()
