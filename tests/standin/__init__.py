"""A strict stand-in for an accelerator: the CPU's numbers, under the rules of CUDA and of mps.

``SGNSTATS_TEST_DEVICE=standin pytest`` moves the tests to it, and ``standin-mps`` does so under
:func:`as_mps`. A script calls :func:`install` before its first backward pass.

Its tensors are ordinary ones on the device ``standin:0``, with a generator of their own. Torch
takes the branches that it has for accelerators, such as fused dropout and fused recurrent cells.
The device refuses to mix its tensors with the host's, and in deterministic mode it refuses what
CUDA does. It shows nothing of speed, of memory, or of a real kernel's rounding. An error within
a backward pass ends the process, since torch then calls the device's guard with that error pending.
"""

from tests.standin.backend import install
from tests.standin.rules import as_mps, synchronisations

__all__ = ["as_mps", "install", "synchronisations"]
