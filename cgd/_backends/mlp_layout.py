"""A network's layers, and the offset of each in one flat array of parameters."""

import itertools
import math

import numpy as np
from numpy.typing import DTypeLike

from cgd._types import Array

MAX_PARAMETERS = 500_000_000
CACHE_LINE_BYTES = 64
MAX_VECTOR_WIDTH = 16
CACHE_ALIASING_WIDTH = 128  # rows whose length is a multiple of this share cache sets


class MLPLayout:
    """Layer i is sizes[i] rows of weights and a row of biases, each strides[i] long."""

    def __init__(self, sizes: tuple[int, ...], activation: str) -> None:
        self.sizes, self.activation = sizes, activation
        widths = [-(-size // MAX_VECTOR_WIDTH) * MAX_VECTOR_WIDTH for size in sizes[1:]]
        self.strides = [w + MAX_VECTOR_WIDTH * (w % CACHE_ALIASING_WIDTH == 0) for w in widths]
        lengths = [(n + 1) * stride for n, stride in zip(sizes, self.strides, strict=False)]
        *self.offsets, self.size = itertools.accumulate(lengths, initial=0)
        if self.size > MAX_PARAMETERS:
            raise ValueError(
                f"Layers of sizes {sizes} need {self.size:,} parameters; the limit is "
                f"{MAX_PARAMETERS:,}. Use smaller hidden_layer_sizes."
            )

    def allocate_parameters(self, dtype: DTypeLike, values: Array | None = None) -> Array:
        """Return zeros or a copy of `values`, aligned to a cache line."""
        buffer = np.zeros(self.size + CACHE_LINE_BYTES, dtype)
        start = -buffer.__array_interface__["data"][0] % CACHE_LINE_BYTES // buffer.itemsize
        parameters = buffer[start : start + self.size]
        if values is not None:
            parameters[:] = values
        return parameters

    def split_layers(self, parameters: Array) -> list[Array]:
        """Return views of shape (fan_in + 1, fan_out)."""
        shapes = zip(self.sizes, self.sizes[1:], self.strides, self.offsets, strict=False)
        return [
            parameters[offset : offset + (n + 1) * stride].reshape(n + 1, stride)[:, :fan_out]
            for n, fan_out, stride, offset in shapes
        ]

    def join_layers(self, layers: list[Array], dtype: DTypeLike) -> Array:
        parameters = self.allocate_parameters(dtype)
        for view, layer in zip(self.split_layers(parameters), layers, strict=True):
            view[:] = layer
        return parameters

    def draw_parameters(self, seed: int, dtype: DTypeLike) -> Array:
        """Use Glorot's uniform range, widened where few inputs feed many units."""
        generator, parameters = np.random.default_rng(seed), self.allocate_parameters(dtype)
        for layer in self.split_layers(parameters):
            fan_in, fan_out = len(layer) - 1, layer.shape[1]
            limit = math.sqrt(max(6 / (fan_in + fan_out), 1.5 / fan_in))
            layer[:] = generator.uniform(-limit, limit, layer.shape)
        return parameters
