"""On one graph: many draws at once, each on its own receptive field."""
