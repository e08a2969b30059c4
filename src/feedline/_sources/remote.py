"""Files in remote stores."""

from typing import Any


class Remote:
    OPTIONS = frozenset({"cache", "cache_size", "retries"})

    def __init__(self, **options: Any) -> None:
        raise NotImplementedError("URLs cannot be read yet.")
