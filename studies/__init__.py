"""Reproductions of published claims. Run one with ``python -m studies NAME``."""
