"""The noise schema and its files."""
