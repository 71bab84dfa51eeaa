"""The device that the tests run on, which SGNSTATS_TEST_DEVICE names."""

import os

import torch

from tests import standin

NAME = os.environ.get("SGNSTATS_TEST_DEVICE", "cpu")
IS_STAND_IN = NAME in ("standin", "standin-mps")
DEVICE = standin.install() if IS_STAND_IN else torch.device(NAME)
IS_DEVICE = DEVICE.type != "cpu"
