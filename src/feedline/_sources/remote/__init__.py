"""Files behind URLs: listing, retries, read-ahead and a local cache."""

from feedline._sources.remote.access import Remote

__all__ = ["Remote"]
