"""Helpers for streams, pinned memory and drawing pipes."""

from feedline._pipes.streams import StreamWrapper, janitor

__all__ = ["StreamWrapper", "janitor"]
