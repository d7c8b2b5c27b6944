"""The loss and penalty parameters that several estimators share."""

from dataclasses import dataclass
from typing import Literal

from cgd._losses import SQUARED_ERROR, HuberLoss, Loss, PinballLoss, TweedieLoss
from cgd._penalties import PenaltyOptions
from cgd._validation import (
    is_auto,
    raise_invalid_parameter,
    validate_boolean,
    validate_choice,
    validate_float,
)

LOSS_NAMES = "squared_error", "huber", "quantile", "poisson", "gamma", "tweedie"


def validate_loss(name: str, epsilon: float = 0, quantile: float = 0, power: float = 0) -> Loss:
    """Only the parameter that the loss uses is read."""
    match validate_choice("loss", name, LOSS_NAMES):
        case "huber":
            return HuberLoss(validate_float("epsilon", epsilon, is_positive=True))
        case "quantile":
            return PinballLoss(validate_float("quantile", quantile, is_positive=True, below=1))
        case "poisson" | "gamma":
            return TweedieLoss(1.0 if name == "poisson" else 2.0)
        case "tweedie":
            if validate_float("power", power) < 1:
                raise_invalid_parameter("power", "1 or more (for 0, use LinearRegression)", power)
            return TweedieLoss(float(power))
    return SQUARED_ERROR


def validate_penalty(
    l2: object, standardize: object, l1: object = 0.0, positive: object = False
) -> PenaltyOptions:
    """An L1 penalty replaces an automatic L2 penalty."""
    l1 = validate_float("l1", l1)
    return PenaltyOptions(
        (0.0 if l1 else None) if is_auto(l2) else validate_float("l2", l2),
        None if is_auto(standardize) else validate_boolean("standardize", standardize),
        l1,
        validate_boolean("positive", positive),
    )


@dataclass(kw_only=True, eq=False, repr=False)
class RegressionLossMixin:
    loss: Literal["squared_error", "huber", "quantile", "poisson", "gamma", "tweedie"] = (
        "squared_error"
    )
    epsilon: float = 1.35
    quantile: float = 0.5
    power: float = 1.5

    def _validate_loss(self) -> Loss:
        if self.loss == "squared_error":
            return SQUARED_ERROR
        return validate_loss(self.loss, self.epsilon, self.quantile, self.power)
