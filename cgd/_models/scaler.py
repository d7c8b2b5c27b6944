"""The scaling of a network's inputs and targets, and how its outer layers absorb a change in it."""

from typing import NamedTuple

import numpy as np

from cgd._data.transforms import IDENTITY, AffineTransform
from cgd._linalg import compute_inverse_sqrt
from cgd._reductions.moments import DENSE_COLUMN_THRESHOLD, Moments
from cgd._types import Array

MAX_SCALE_RATIO = 4  # within which a warm start keeps its scaler


class MLPScaler(NamedTuple):
    inputs: AffineTransform = IDENTITY
    targets: AffineTransform = IDENTITY
    has_log_link: bool = False  # so that a factor on the targets is a change of the last bias

    def is_close_to(self, other: MLPScaler) -> bool:
        return self.inputs.is_close_to(other.inputs) and self.targets.is_close_to(other.targets)

    def is_comparable_to(self, other: MLPScaler) -> bool:
        pairs = (self.inputs.scale, other.inputs.scale), (self.targets.scale, other.targets.scale)
        return all(
            a is None or b is None or (np.maximum(a, b) <= MAX_SCALE_RATIO * np.minimum(a, b)).all()
            for a, b in pairs
        )

    def scale_targets(self, y: Array, dtype: np.dtype) -> Array:
        if self.targets.scale is not None:
            y = (y - self.targets.shift) * self.targets.scale
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(y, dtype)

    def choose_output_dtype(self, dtype: np.dtype) -> np.dtype:
        """Return the network's `dtype`, unless float32 would lose the targets' digits or range."""
        if dtype.itemsize == 8 or self.targets.shift is None:
            return dtype
        deviation = self.targets.compute_inverse_scale()
        is_in_range = (deviation > 1e-30) & (deviation < 1e30)
        fits = is_in_range & (np.abs(self.targets.shift) <= 1e4 * deviation)
        return dtype if fits.all() else np.dtype(np.float64)

    def unscale_outputs(self, outputs: Array) -> Array:
        """`outputs` may be overwritten."""
        if self.targets.scale is not None:
            outputs = outputs.astype(self.choose_output_dtype(outputs.dtype), copy=False)
            outputs *= self.targets.compute_inverse_scale()
            outputs += self.targets.shift
        return outputs

    def convert_layers(
        self, layers: list[Array], source: MLPScaler, max_growth: float = np.inf
    ) -> list[Array]:
        """Return layers that compute under this scaler what `layers` do under `source`."""
        layers = [layer.astype(np.float64) for layer in layers]
        scale, source_scale = self.inputs.scale, source.inputs.scale
        if max_growth < np.inf and scale is not None and source_scale is not None:
            is_limited = source_scale > max_growth * scale
            ratios = max_growth * scale[is_limited] / source_scale[is_limited]
            layers[0][:-1][is_limited] *= ratios[:, None]
        layers[0] = self.inputs.convert_coefficients(layers[0].T, source.inputs).T
        target_scale = 1 if self.targets.scale is None else self.targets.scale
        if self.has_log_link or source.has_log_link:
            layers[-1][-1] += np.log(source.targets.compute_inverse_scale() * target_scale)
            return layers
        layers[-1] *= np.minimum(source.targets.compute_inverse_scale() * target_scale, max_growth)
        source_shift, shift = (0 if t.shift is None else t.shift for _, t, _ in (source, self))
        layers[-1][-1] += (source_shift - shift) * target_scale
        return layers


def create_scaler(
    moments: Moments, d: int, scales_inputs: bool, centers_sparse: bool, dtype: np.dtype
) -> MLPScaler:
    """`moments` has `d` columns of inputs, and in regression, the targets after them."""
    inputs = targets = IDENTITY
    if len(moments.mean) > d:
        targets = AffineTransform(moments.mean[d:], compute_inverse_sqrt(moments.variance[d:]))
    if scales_inputs:
        arrays = _choose_input_transform(moments, d, centers_sparse)
        # Rounded as the kernels will round them, so that the unscaled weights are exact.
        inputs = AffineTransform(
            *(a if a is None else a.astype(dtype).astype(float) for a in arrays)
        )
    return MLPScaler(inputs, targets)


def _choose_input_transform(moments: Moments, d: int, centers_sparse: bool) -> AffineTransform:
    """A column that rarely leaves one value is scaled by the size of its departures from it.

    That size is its variance over the mean's distance from that value.
    """
    mean, variance = moments.mean[:d], moments.variance[:d]
    if moments.minimum is not None and moments.maximum is not None:
        minimum, maximum = moments.minimum[:d], moments.maximum[:d]
        distance = np.minimum(mean - minimum, maximum - mean)
        return AffineTransform(mean, _compute_scale(variance, distance, maximum - minimum))
    density = np.broadcast_to(moments.get_column_density(), d)
    scale = compute_inverse_sqrt(variance + mean**2) * np.sqrt(density)
    if not centers_sparse:
        return AffineTransform(None, scale)
    # Centering adds a stored value to every row, so only mostly stored columns are centered.
    is_centered = density > DENSE_COLUMN_THRESHOLD
    magnitude, variance, density = (a[is_centered] for a in (np.abs(mean), variance, density))
    offset = magnitude * (1 - density).clip(0) / density  # of the mean of the stored values
    stored_variance = (variance / density - offset * magnitude / density).clip(0)
    scale[is_centered] = _compute_scale(variance, offset + np.sqrt(stored_variance), np.inf)
    return AffineTransform(mean * is_centered, scale)


def _compute_scale(variance: Array, distance: Array, max_departure: Array | float) -> Array:
    departure = np.divide(variance, distance, out=np.zeros(len(variance)), where=distance > 0)
    return compute_inverse_sqrt(np.maximum(variance, np.minimum(departure, max_departure) ** 2))
