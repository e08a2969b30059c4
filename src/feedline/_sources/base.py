"""The two kinds of source. Both pickle small, work after a fork and may be shared by threads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from feedline._lazy import cached_property

if TYPE_CHECKING:
    import pyarrow as pa

Indices = NDArray[np.int64]


class Digested:
    """What both kinds have in common."""

    @cached_property
    def digest(self) -> str:
        """Tells these files, in this order, from others. A saved position holds only for them."""
        return self._digest()

    def _digest(self) -> str:
        return ""


class Rows(Digested, ABC):
    """Rows that can be read in any order."""

    #: Whether `table` is worth calling.
    tabular = False
    #: Whether `arrays` is worth calling.
    stacked = False
    #: The mean size of a row, where all rows of one call are in memory together.
    row_bytes = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Indices) -> Iterable[dict[str, Any]]:
        """One fresh row per index; indices may repeat.

        If this raises, the caller asks for the remaining rows one at a time to find the bad one.
        """

    @abstractmethod
    def locate(self, index: int) -> str:
        """Where a row is, for error messages: a file, with a line or member if it has many."""

    def table(self, indices: Indices) -> pa.Table | None:
        """A table whose `to_pylist()` equals `read(indices)`, or None if there is none."""
        return None

    def arrays(self, indices: Indices) -> dict[str, NDArray[Any]] | None:
        """An array for each key, whose entries are the values of `read(indices)`, or None."""
        return None

    def order(self, seed: int, lanes: int) -> Callable[[Indices], Indices] | None:
        """A shuffle that keeps reads local, or None if any order is as cheap as another.

        The result is a pure bijection from positions to indices. A rank reads every `lanes`-th
        position, so positions that are equal modulo `lanes` should share their blocks. After a
        resume on another number of ranks, one reader may meet several lanes.
        """
        return None


class Shards(Digested, ABC):
    """Files that can only be read from their start."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of files."""

    @abstractmethod
    def read(self, shard: int) -> Iterator[dict[str, Any] | Exception]:
        """The rows of one file, in bounded memory.

        A bad row that does not spoil the rest is yielded as its exception, so it can be skipped.
        """

    @abstractmethod
    def locate(self, shard: int) -> str:
        """The file's name, for error messages."""
