"""Fit a polynomial to unscaled calendar years, and plot its prediction interval."""

import numpy as np
import pandas as pd
from matplotlib import pyplot

import cgd

years = pd.DataFrame({"year": np.arange(1950, 2025)})
noise = np.random.default_rng(0).standard_normal(len(years))
y = (20 + 4 * np.sin(years.year / 9) + (years.year - 1950) / 8 + 0.7 * noise).rename("level")

model = cgd.PolynomialRegression(degree=6).fit(years, y)
print(model.summary())

ax = cgd.plot.fit(model, years, y)
ax.fill_between(years.year, *model.predict_interval(years), alpha=0.2)
ax.figure.savefig("polynomial.png")
pyplot.show()
