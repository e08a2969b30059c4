"""Generated datasets that several rows share."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.spec import Job


class NumpyArrays(Dataset[Any]):
    """Computes an image-sized float array for each index."""

    def __init__(self, job: Job) -> None:
        self.samples: int = job.shape.samples
        self.base = np.random.default_rng(0).random((3, job.shape.side, job.shape.side), np.float32)

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> Any:
        return self.base + np.float32(index), index


class Arrays(NumpyArrays):
    def __getitem__(self, index: int) -> Any:
        array, label = super().__getitem__(index)
        return torch.from_numpy(array), label


class Records(Dataset[Any]):
    """Makes a dict of small arrays and scalars for each index."""

    def __init__(self, job: Job) -> None:
        rng = np.random.default_rng(0)
        self.features = rng.random((job.shape.samples, job.shape.width), np.float32)
        self.ids = rng.integers(1000, size=(job.shape.samples, job.shape.width // 2))

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> Any:
        return {
            "features": self.features[index],
            "ids": self.ids[index],
            "label": index % 10,
            "weight": index / 8,
        }


ARRAYS_SHAPE = {"samples": 2048, "side": 224, "batch": 64}
RECORDS_SHAPE = {"samples": 40_000, "width": 32, "batch": 32}
