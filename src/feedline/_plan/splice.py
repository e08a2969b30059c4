"""Going on with another number of ranks, through operators that filter, expand or hold items.

All old ranks had read the input up to some frontier at most. Each old rank's stream is finished by
one new rank, with its input cut off there. The input past the frontier is shared out anew.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from feedline._pipes.cursor import Cursor, Reach, State, furthest, resumed
from feedline._pipes.operator import Operator
from feedline._pipes.run import Run, Share
from feedline._plan.lanes import CARRIED

#: An unfinished stream: its rank, starts and stops (see `Terms`), and its state.
Stream = Sequence[Any]


class Splice(Operator):
    """Yields the streams that this rank carries on, and then its own."""

    def __init__(self, source: Operator) -> None:
        super().__init__(source)
        self._number, self._private = source._number, source._private

    @property
    def _label(self) -> str:
        return ""

    def _length(self, run: Run) -> int | None:
        return self.inputs[0]._length(run) if run.terms.carried is None else None

    def _open(self, run: Run, state: State) -> Cursor:
        return _Spliced(self.inputs[0], run, state)


class _Spliced(Cursor):
    def __init__(self, source: Operator, run: Run, state: State) -> None:
        terms = run.terms
        own = [(terms.rank, terms.starts, terms.stops, None)]
        self._streams, self._reach = resumed(
            state, [*(terms.carried or ()), *own], terms.starts or {}
        )
        self._source, self._run = source, run
        self._open()
        self.items = self._items()

    def _open(self) -> None:
        rank, starts, stops, state = self._streams[0]
        run = self._run.but(rank=Share(*rank), starts=starts, stops=stops, carried=None)
        self.inputs = (self._source._open(run, state),)

    def _items(self) -> Iterator[Any]:
        while True:
            for item in self.inputs[0].items:  # noqa: UP028 (`yield from` would close it twice)
                yield item
            if len(self._streams) == 1:
                return
            self.inputs[0].close()
            self._streams = self._streams[1:]
            self._open()

    def state(self) -> State:
        cursor, (current, *later) = self.inputs[0], self._streams
        # A restored cursor knows its reach only once it has replayed, so the saved one counts too.
        reach = self._reach if later else furthest([self._reach, cursor.reach()])
        return [(*current[:3], cursor.state()), *later], reach

    def reach(self) -> Reach:
        return {CARRIED: ((), 0, self.state())}


def handed_over(states: Sequence[State], rank: Share, cuts: bool) -> dict[str, Any]:
    """The terms under which a new rank goes on, given the states of all old splices.

    Without `cuts`, old streams run to their end and nothing is left to share out.
    """
    frontier = furthest(reach for _, reach in states)
    streams: list[Stream] = []
    for *carried, own in (streams for streams, _ in states):
        streams += carried
        streams.append((*own[:2], frontier, own[3]) if cuts else own)
    mine = streams[rank.part :: rank.of]
    if cuts:
        return {"carried": mine, "starts": frontier}
    # The last stream counts as a rank's own. This one is empty, since it stops before it starts.
    return {"carried": mine, "stops": {}}
