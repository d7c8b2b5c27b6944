"""Timings of cgd and its peers. Run a script from bench/ as `python -m comparison.NAME`."""
