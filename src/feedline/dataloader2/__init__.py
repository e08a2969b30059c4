"""torchdata's DataLoader2 and its reading services. See docs/dataloader2.md."""

from feedline.dataloader2 import adapter, graph, random  # noqa: F401
from feedline.dataloader2._adapters import ShuffleSpec
from feedline.dataloader2._hooks import WorkerInfo
from feedline.dataloader2._interfaces import (
    CheckpointableReadingServiceInterface,
    ReadingServiceInterface,
    SequentialReadingService,
)
from feedline.dataloader2._loader import DataLoader2, DataLoader2Iterator, PauseIteration
from feedline.dataloader2._services import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    PrototypeMultiProcessingReadingService,
)

__all__ = [
    "CheckpointableReadingServiceInterface",
    "DataLoader2",
    "DataLoader2Iterator",
    "DistributedReadingService",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "PauseIteration",
    "PrototypeMultiProcessingReadingService",
    "ReadingServiceInterface",
    "SequentialReadingService",
    "ShuffleSpec",
    "WorkerInfo",
]
