"""`cycle`: the same pipe again, with fresh randomness in each pass."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np

from feedline._pipes.base import functional_datapipe
from feedline._pipes.cursor import Cursor, Reach, State, resumed
from feedline._pipes.operator import ENDLESS, Indices, Operator
from feedline._pipes.run import Run


@functional_datapipe("cycle")
class Cycler(Operator):
    """Go through the input `count` times, or for ever. An empty input ends it."""

    _passes_gaps = True

    def __init__(self, source_datapipe: Any, count: int | None = None) -> None:
        if count is not None and count < 0:
            raise ValueError(f"Expected non-negative count, got {count}")
        super().__init__(source_datapipe)
        self.count = count

    @property
    def _settings(self) -> tuple[Any, ...]:
        return (self.count,)

    @property
    def _indexed(self) -> bool:
        return self.inputs[0]._indexed

    @property
    def _distributes(self) -> bool:
        return not self._indexed

    def _length(self, run: Run) -> int | None:
        if self._private and (run.terms.starts or run.terms.stops is not None):
            return None  # Its passes then differ in length.
        length = self.inputs[0]._length(run)
        if length is None:
            return None
        return min(ENDLESS, length * (ENDLESS if self.count is None else self.count))

    def _fetch(self, positions: Indices, run: Run) -> Iterator[Any]:
        passes, within = np.divmod(positions, max(1, self.inputs[0]._count(run)))
        edges = [0, *(np.flatnonzero(np.diff(passes)) + 1).tolist(), len(passes)]
        return chain.from_iterable(
            _pass(run, int(passes[start])).fetch(self.inputs[0], within[start:stop])
            for start, stop in pairwise(edges)
            if start < stop
        )

    @property
    def _tabular(self) -> bool:
        return self.inputs[0]._tabular

    def _table(self, positions: Indices, run: Run) -> Any:
        passes, within = np.divmod(positions, max(1, self.inputs[0]._count(run)))
        if passes.min() != passes.max():
            return None
        return _pass(run, int(passes[0])).table(self.inputs[0], within)

    def _open(self, run: Run, state: State) -> Cursor:
        return _Passes(self, run, state)


def _pass(run: Run, number: int) -> Run:
    return run.but(passes=(*run.terms.passes, number))


class _Passes(Cursor):
    def __init__(self, cycle: Cycler, run: Run, state: State) -> None:
        self._number, at = resumed(state, 0, None)
        self.inputs = (cycle.inputs[0]._open(_pass(run, self._number), at),)
        self.items = self._items(cycle, run, midway=state is not None)

    def _items(self, cycle: Cycler, run: Run, midway: bool) -> Iterator[Any]:
        while cycle.count is None or self._number < cycle.count:
            empty = not midway
            for item in self.inputs[0].items:
                empty = False
                yield item
            if self._number + 1 == cycle.count:
                return
            if empty and cycle.count is None and not _pass(run, self._number).precedes_start(cycle):
                return
            self.inputs[0].close()
            self._number, midway = self._number + 1, False
            self.inputs = (cycle.inputs[0]._open(_pass(run, self._number), None),)

    def state(self) -> State:
        return self._number, self.inputs[0].state()

    def reach(self) -> Reach:
        return self.inputs[0].reach()
