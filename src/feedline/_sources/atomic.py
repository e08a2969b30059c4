"""Writes that other processes see whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PARTIAL = ".partial"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """A hidden path beside `path` to write to, which takes its place if the block succeeds."""
    folder = os.path.dirname(path)
    if folder:
        os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        yield temporary
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
