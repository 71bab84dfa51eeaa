"""These tests need a device: SGNSTATS_TEST_DEVICE=standin, cuda or mps."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests import standin
from tests.device import DEVICE, IS_DEVICE, IS_STAND_IN
from tests.standin import twins

collect_ignore_glob = [] if IS_DEVICE else ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["plain", "as mps", "deterministic"])
def rules(request, monkeypatch):
    """Runs a test under each of these, and gives its name."""
    if request.param == "as mps" and not IS_STAND_IN:
        pytest.skip("only the stand-in can pass for another device")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(request.param == "deterministic")
    with standin.as_mps() if request.param == "as mps" else nullcontext():
        yield request.param
    torch.use_deterministic_algorithms(False)


@contextmanager
def cuda_synchronisations():
    places = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [w for w in caught if "synchronizing CUDA operation" in str(w.message)]
    places += [f"{wait.filename}:{wait.lineno}" for wait in waits]


@pytest.fixture
def waits():
    """``with waits() as places:`` lists, once it ends, where the host has waited for the device."""
    if not IS_STAND_IN and DEVICE.type != "cuda":
        pytest.skip("this device does not tell when the host waits for it")
    return standin.synchronisations if IS_STAND_IN else cuda_synchronisations


@pytest.fixture
def fused_kernels():
    """On the stand-in, ``nn.Linear`` then runs as on mps, and the other operators can be called."""
    if not IS_STAND_IN:
        pytest.skip("a real device has its own kernels")
    with twins.registered(twins.KERNELS | twins.WHOLE, "PrivateUse1"):
        yield
