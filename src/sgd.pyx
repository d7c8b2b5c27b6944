"""Stochastic and full-batch steps of a linear model."""

include "sgd/updates.pxi"
include "sgd/steps.pxi"
include "sgd/epoch.pxi"
