"""The mergeable triangular factor behind the closed form, its streams and its inference."""
