"""The affine change of units between raw columns and the inputs that a solver sees."""

from typing import NamedTuple

import numpy as np

from cgd._types import Array

MAX_DRIFT = 0.1  # in standard deviations, within which a stream keeps its transform


class AffineTransform(NamedTuple):
    """Maps x to (x - shift) * scale, where None changes nothing and a constant column has scale 0.

    Coefficients have shape (output_count, column_count + 1), with the intercept last.
    """

    shift: Array | None = None
    scale: Array | None = None

    def unscale_coefficients(self, coefficients: Array) -> Array:
        """Return the coefficients of the same function of the raw columns."""
        if self.scale is None and self.shift is None:
            return coefficients
        unscaled = coefficients.astype(np.float64, order="C")
        if self.scale is not None:
            unscaled[:, :-1] *= self.scale
        if self.shift is not None:
            unscaled[:, -1] -= np.einsum("kj,j", unscaled[:, :-1], self.shift)
        return unscaled

    def convert_coefficients(self, coefficients: Array, source: AffineTransform) -> Array:
        """Keep the function that `source` gives, except in columns that are now constant."""
        converted = AffineTransform(None, source.scale).unscale_coefficients(coefficients)
        converted = converted.astype(np.float64, order="C")
        shift, source_shift = (0 if t.shift is None else t.shift for t in (self, source))
        converted[:, -1] += (converted[:, :-1] * (shift - source_shift)).sum(axis=1)
        if self.scale is not None:
            converted[:, :-1] *= self.compute_inverse_scale()
        return converted

    def compute_inverse_scale(self) -> Array | float:
        if self.scale is None:
            return 1.0
        return np.divide(1, self.scale, out=np.zeros(len(self.scale)), where=self.scale > 0)

    def is_close_to(self, other: AffineTransform) -> bool:
        if self.scale is None or other.scale is None:
            return self.scale is other.scale
        if (self.shift is None) != (other.shift is None):
            return False
        drift = np.abs(self.scale - other.scale)
        if self.shift is not None and other.shift is not None:
            drift += np.abs(self.shift - other.shift) * other.scale * other.scale
        return np.count_nonzero(drift <= MAX_DRIFT * other.scale) == len(drift)


IDENTITY = AffineTransform()
