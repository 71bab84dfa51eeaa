"""Data sets for workers to read. A spawned one imports this module, so it imports little."""

import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset


class Table(Dataset):
    """With a ``log``, each read appends the number of its process to that file."""

    def __init__(self, log=None):
        generator = torch.Generator().manual_seed(0)
        self.x = torch.randn(30, 5, generator=generator)
        self.y = torch.randint(3, (30,), generator=generator)
        self.log = log and str(log)

    def __len__(self):
        return len(self.x)

    def features(self, index):
        return self.x[index]

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{os.getpid()}\n")
        return self.features(index), self.y[index]


class Augmented(Table):
    def __init__(self, log=None):
        super().__init__(log)
        self.numpy = np.random.default_rng(1)
        self.torch = torch.Generator().manual_seed(2)
        self.python = random.Random(3)

    def features(self, index):
        shift = np.random.rand() + random.random()  # noqa: NPY002
        scale = self.numpy.random() + self.python.random()
        return self.x[index] * scale + shift + torch.randn(5) + torch.randn(5, generator=self.torch)
