"""Pipes that are read by key."""

from feedline._pipes.base import MapDataPipe

__all__ = ["MapDataPipe"]
