"""What a network's solver needs of its rows, and that interface for rows in memory."""

import functools
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cgd._backends.mlp_layout import MLPLayout
from cgd._backends.protocol import Backend, MLPEpochKernel, MLPOptimizerConfig, MLPState
from cgd._data.dataset import Dataset
from cgd._solvers.linear_path import RidgeProblem
from cgd._types import Array


class Rows(Protocol):
    """Rows with scaled targets, for one layout and configuration."""

    dataset: Dataset  # has the columns, but may have no rows

    @property
    def weighted_row_count(self) -> int: ...
    @property
    def total_weight(self) -> float: ...
    @property
    def constant_loss(self) -> float: ...
    @property
    def target_means(self) -> Array: ...
    def create_kernel(self, state: MLPState) -> MLPEpochKernel: ...
    def compute_loss(self, parameters: Array) -> float: ...
    def create_ridge_problem(self) -> RidgeProblem: ...


@dataclass
class LocalRows:
    backend: Backend
    dataset: Dataset
    layout: MLPLayout
    config: MLPOptimizerConfig

    @functools.cached_property
    def weighted_row_count(self) -> int:
        return self.dataset.count_weighted_rows()

    @property
    def total_weight(self) -> float:
        return self.dataset.total_weight

    @functools.cached_property
    def constant_loss(self) -> float:
        y, weights = self.dataset.targets, self.dataset.sample_weight
        return self.config.loss.compute_constant_loss(y, weights)

    @property
    def target_means(self) -> Array:
        return np.average(self.dataset.targets, 0, self.dataset.sample_weight)

    def create_kernel(self, state: MLPState) -> MLPEpochKernel:
        return self.backend.create_mlp_kernel(self.dataset, self.layout, self.config, state)

    def compute_loss(self, parameters: Array) -> float:
        options = self.layout, self.config.loss, parameters, self.config.transform
        return self.backend.run_forward_pass(self.dataset, *options)[1] / self.total_weight

    def create_ridge_problem(self) -> RidgeProblem:
        return RidgeProblem.from_dataset(self.dataset, self.config.transform)
