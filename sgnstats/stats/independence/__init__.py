"""Tests of joint independence and of propagation of chaos."""
