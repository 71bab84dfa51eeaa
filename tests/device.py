"""The device that the tests run on, which SGNSTATS_TEST_DEVICE names."""

import os

import pytest
import torch

from tests import standin

NAME = os.environ.get("SGNSTATS_TEST_DEVICE", "cpu")
IS_STAND_IN = NAME in ("standin", "standin-mps")
DEVICE = standin.install() if IS_STAND_IN else torch.device(NAME)
IS_DEVICE = DEVICE.type != "cpu"
needs_float64 = pytest.mark.skipif(NAME.endswith("mps"), reason="the device has no float64")
needs_a_scaler = pytest.mark.skipif(
    NAME == "standin-mps", reason="torch's GradScaler takes float64 on any device but mps itself"
)
