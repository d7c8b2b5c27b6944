"""Workload constructors: cgd's call, its baselines and its correctness check, on given data."""
