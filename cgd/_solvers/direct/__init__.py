"""Least squares in closed form, from a QRSummary."""
