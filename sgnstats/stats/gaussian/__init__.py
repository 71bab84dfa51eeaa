"""Whether noise is Gaussian."""
