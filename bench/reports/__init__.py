"""Accuracy reports and the README chart. Run one from bench/ as `python -m reports.NAME`."""
