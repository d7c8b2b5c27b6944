"""Newton's method for a linear model under any loss."""
