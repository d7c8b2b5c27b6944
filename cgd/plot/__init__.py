"""Plots of fits and of descent. Each returns its axes. They need the `plot` extra."""

from cgd.plot._coefficients import coefficients, cross_validation, regularization_path
from cgd.plot._descent import descent, loss_curve, surface
from cgd.plot._predictions import fit, residuals

__all__ = [
    "coefficients",
    "cross_validation",
    "descent",
    "fit",
    "loss_curve",
    "regularization_path",
    "residuals",
    "surface",
]
