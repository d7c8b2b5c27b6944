"""Algorithms that minimize an objective."""
