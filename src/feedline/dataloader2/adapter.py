"""Changes to a pipe that a DataLoader2 makes before it reads it."""

from feedline.dataloader2._adapters import Adapter, CacheTimeout, Shuffle

__all__ = ["Adapter", "CacheTimeout", "Shuffle"]
