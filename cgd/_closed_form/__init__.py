"""Module paths that pickles of format 1 contain."""
