"""A model's loss and classes, which turn its raw predictions into probabilities and labels."""

from typing import NamedTuple

import numpy as np

from cgd._losses import BINARY_LOG_LOSS, SQUARED_ERROR, ClassificationLoss, Loss, log_sigmoid
from cgd._types import Array


class Task(NamedTuple):
    loss: Loss = SQUARED_ERROR
    classes: Array | None = None  # None in regression
    is_multilabel: bool = False
    scale: float | None = None  # of the residuals, if a robust loss has estimated it

    def compute_log_probabilities(self, raw: Array) -> Array:
        assert isinstance(self.loss, ClassificationLoss)
        return log_sigmoid(raw) if self.is_multilabel else self.loss.compute_log_probabilities(raw)

    def select_labels(self, raw: Array) -> Array:
        if self.is_multilabel or self.classes is None:
            return (raw > 0).astype(int)
        is_binary = self.loss is BINARY_LOG_LOSS
        return self.classes.take((raw[:, 0] > 0).view(np.uint8) if is_binary else raw.argmax(1))


LEAST_SQUARES = Task()
