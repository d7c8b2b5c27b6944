"""Fitted models: immutable records that predict."""
