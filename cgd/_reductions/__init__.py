"""Mergeable statistics of the rows, and the executors that compute them locally or on Dask."""
