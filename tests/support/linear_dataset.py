"""A noise-free linear dataset of 60 rows and 3 columns."""

import numpy as np

X = np.random.default_rng(0).standard_normal((60, 3))
COEF = [1.0, 2.0, 3.0]
y = X @ COEF
LABELS = np.where(y > 0, "high", "low")
