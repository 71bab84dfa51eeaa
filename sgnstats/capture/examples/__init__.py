"""Each example's own gradient, or its term of a batch's, reduced to norms and products."""
