"""Validation of input, and the data types that solvers work on."""
