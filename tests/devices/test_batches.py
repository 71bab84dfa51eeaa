"""A batch lands where training puts it, in a precision that the device has."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, default_collate
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader as GraphLoader

from sgnstats.capture.data.sources import as_source
from sgnstats.tensors.devices import wide_type
from tests.device import DEVICE

ROWS = np.linspace(0, 1, 12).reshape(6, 2)
TENSORS = list(torch.from_numpy(ROWS))


@dataclass(frozen=True)
class Frozen:
    inputs: dict


class Movable:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Movable(self.x.to(device))


def collated(make):
    return DataLoader(TENSORS, 3, collate_fn=lambda items: make(default_collate(items)))


CASES = {
    "tensors": lambda: ((torch.from_numpy(ROWS),), lambda batch: batch[0]),
    "numpy rows": lambda: (DataLoader(list(ROWS), 3), lambda batch: batch),
    "Python floats": lambda: (DataLoader(ROWS.tolist(), 3), lambda batch: torch.stack(batch, 1)),
    "dataclass": lambda: (collated(lambda x: Frozen({"x": x})), lambda batch: batch.inputs["x"]),
    "own class": lambda: (collated(Movable), lambda batch: batch.x),
    "graphs": lambda: (GraphLoader([Data(x[None]) for x in TENSORS], 3), lambda batch: batch.x),
    "heterogeneous graphs": lambda: (
        GraphLoader([HeteroData(paper={"x": x[None]}) for x in TENSORS], 3),
        lambda batch: batch["paper"].x,
    ),
}


def first_three(data):
    source = as_source(data, nn.Linear(1, 1).to(DEVICE).weight, None, 10**9)
    return source.fetch(source.index(np.arange(3)))


@pytest.mark.usefixtures("rules")
@pytest.mark.parametrize("name", CASES)
def test_float64_data_arrives_in_the_devices_widest_type(name):
    data, features_of = CASES[name]()
    features = features_of(first_three(data))
    assert features.device.type == DEVICE.type
    assert features.dtype == wide_type(DEVICE)
    np.testing.assert_allclose(features.cpu(), ROWS[:3], rtol=1e-6)


@pytest.mark.usefixtures("rules")
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    packed = first_three(collated(lambda x: pack_sequence(list(x), enforce_sorted=False)))
    assert packed.data.device.type == packed.sorted_indices.device.type == DEVICE.type
    assert packed.batch_sizes.is_cpu
