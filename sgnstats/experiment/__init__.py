"""Configured runs. torch is loaded only when one starts."""
