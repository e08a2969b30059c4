"""Fingerprints of what a pass delivered, whichever containers and array types it came in."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.spec import Loader, Row


@dataclass(frozen=True)
class Content:
    samples: int
    batches: int
    digest: int
    levels: tuple[float, ...]

    def difference(self, other: "Content") -> str | None:
        if self.samples != other.samples:
            return f"{self.samples} samples against {other.samples}"
        if self.digest != other.digest:
            return "other values or another order"
        tolerance = 0.02 + 0.6 / self.samples**0.5  # Random draws average out slowly.
        if not np.allclose(self.levels, other.levels, rtol=tolerance):
            return f"levels {np.round(self.levels, 2)} against {np.round(other.levels, 2)}"
        return None


def read_pass(row: Row, loader: Loader) -> Content:
    samples = batches = digest = 0
    levels = []
    for batch in loader:
        hashes = sample_hashes(row.content(batch))
        if row.ordered:
            digest = zlib.crc32(np.array(hashes, np.uint32).data, digest)
        else:
            digest += sum(hashes)
        if row.levels:
            levels.append(np.multiply(row.levels(batch), len(hashes)))
        samples += len(hashes)
        batches += 1
    means = tuple(np.sum(levels, axis=0) / samples) if levels else ()
    return Content(samples, batches, digest, means)


def sample_hashes(batch: Any) -> list[int]:
    """One hash for each sample, over all its fields, so fields that part ways are noticed."""
    first, *rest = _columns(batch)
    hashes = [zlib.crc32(cell) for cell in first]
    for column in rest:
        hashes = [zlib.crc32(cell, so_far) for cell, so_far in zip(column, hashes, strict=True)]
    return hashes


def _columns(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping):
        for key in sorted(batch):
            yield from _columns(batch[key])
    elif isinstance(batch[0], str):
        yield [text.encode() for text in batch]
    elif isinstance(batch[0], bytes):
        yield batch
    elif isinstance(batch, torch.Tensor | np.ndarray) or isinstance(batch[0], int | float):
        yield np.ascontiguousarray(np.asarray(batch)).reshape(len(batch), -1)
    else:
        for part in batch:
            yield from _columns(part)
