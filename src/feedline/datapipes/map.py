"""Pipes that are read by key."""

from feedline._pipes.base import MapDataPipe
from feedline._pipes.keyed import (
    Batcher,
    Concater,
    InMemoryCacheHolder,
    IterToMapConverter,
    Mapper,
    SequenceWrapper,
    Shuffler,
    UnZipper,
    Zipper,
)

__all__ = [
    "Batcher",
    "Concater",
    "InMemoryCacheHolder",
    "IterToMapConverter",
    "MapDataPipe",
    "Mapper",
    "SequenceWrapper",
    "Shuffler",
    "UnZipper",
    "Zipper",
]
