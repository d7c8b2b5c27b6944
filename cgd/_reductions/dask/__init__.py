"""Reductions and lazy predictions on Dask collections. Rows stay on their workers."""
