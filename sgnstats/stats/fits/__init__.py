"""Families of laws, their fits, and tests of fit."""
