"""Gradient noise of torch models at fixed weights."""

from sgnstats.capture.api import capture_noise

__all__ = ["capture_noise"]
