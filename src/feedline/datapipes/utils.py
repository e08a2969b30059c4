"""Helpers for streams, pinned memory and drawing pipes."""

from feedline._pipes.drawing import to_graph
from feedline._pipes.prefetching import pin_memory_fn
from feedline._pipes.streams import StreamWrapper, janitor

__all__ = ["StreamWrapper", "janitor", "pin_memory_fn", "to_graph"]
