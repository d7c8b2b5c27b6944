"""Datasets, oracles and helpers shared by the tests."""
