"""From validated options and a dataset to a model: the choice and setup of a solver."""
