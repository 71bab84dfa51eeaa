"""Tail indices, their thresholds, and the verdict on a tail."""
