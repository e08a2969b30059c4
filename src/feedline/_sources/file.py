"""One file, wherever it is stored."""

import os
from abc import ABC, abstractmethod
from typing import BinaryIO

from feedline._sources.compression import codec_of, decompress


class File(ABC):
    """A file that holds nothing open, so it may be pickled, forked and shared by threads."""

    __slots__ = ()

    @property
    @abstractmethod
    def url(self) -> str:
        """The path or URL, without credentials."""

    @property
    @abstractmethod
    def local(self) -> str | None:
        """The absolute path on this machine, or None for a remote file."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of bytes stored."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """What tells this file from all others. It may hold secrets: hash it, never show it."""

    @property
    @abstractmethod
    def version(self) -> str:
        """Text that changes when the content does."""

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The stored bytes in a range, fewer only at the end of the file."""

    @abstractmethod
    def open_raw(self) -> BinaryIO:
        """A seekable stream of the stored bytes."""

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.url)

    @property
    def compressed(self) -> bool:
        """Whether the name ends in the suffix of a compression format."""
        return codec_of(self.name) is not None

    def open(self) -> BinaryIO:
        """A stream of the content, decompressed by suffix. It seeks unless it is compressed."""
        codec = codec_of(self.name)
        return decompress(self.open_raw(), codec, self.url) if codec else self.open_raw()

    def __repr__(self) -> str:
        return f"File({self.url!r})"


class LocalFile(File):
    """A file on this machine. A relative path stays relative to `folder` after a `chdir`."""

    __slots__ = ("_folder", "_path")

    def __init__(self, path: str, folder: str | None = None) -> None:
        self._path = path
        self._folder = os.getcwd() if folder is None else folder

    @property
    def url(self) -> str:
        return self._path

    @property
    def local(self) -> str:
        path = self._path
        return path if path.startswith("/") else os.path.join(self._folder, path)

    @property
    def size(self) -> int:
        return os.stat(self.local).st_size

    @property
    def identity(self) -> str:
        return os.path.realpath(self.local)

    @property
    def version(self) -> str:
        # The change time also catches a rewrite that keeps size and modification time.
        status = os.stat(self.local)
        return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with open(self.local, "rb", buffering=0 if stop is None else -1) as stream:
            if start:
                stream.seek(start)
            if stop is None:
                return stream.read()
            return stream.read(max(0, min(stop, os.fstat(stream.fileno()).st_size) - start))

    def open_raw(self) -> BinaryIO:
        return open(self.local, "rb")
