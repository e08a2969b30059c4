"""Reading a stage: cuts its input into units, has them computed, and delivers them in order."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import chain, islice
from operator import length_hint
from typing import Any

from feedline._pipes.cursor import Cursor, Reach, State, resumed, unit_size
from feedline._pipes.reading import raising, restore
from feedline._pipes.run import Run
from feedline._plan.host import Host
from feedline._plan.stage import Piece, Stage, Unit, compute
from feedline._plan.tasks import BROKEN, Tasks, kept_for

#: How many rows are fetched together at most, which is what makes column execution pay.
_TASK_ROWS = 16384


class Staged(Cursor):
    """Its state is the start of a unit, the input's state there, and the outputs since."""

    def __init__(self, stage: Stage, run: Run, state: State) -> None:
        host: Host = run.host
        self._stage, self._run = stage, Run(run.terms, host, host.trace())
        start, at, skip, self._kept = resumed(state, 0, None, 0, None)
        self.inputs = [source._open(run, at) for source in stage.inputs]
        self._before, self._emitted = (start, at), skip
        self._after: tuple[int, State] | None = None
        self._unread: Iterator[Any] = iter(())
        self._reach: Reach = super().reach() if stage.reaches else {}
        self._stop = start
        units = self._ranges(start) if stage.indexed else self._slices(start)
        self._tasks = None
        if host.place.crews is not None and not stage.stays:
            self._tasks = Tasks(stage, self._run, units, skip, self._kept)
        self._pieces = self._tasks.pieces() if self._tasks else self._inline(units, skip)
        self._delivery = self._outputs()
        self.items = chain.from_iterable(self._delivery)

    def state(self) -> State:
        left, after = length_hint(self._unread), self._after
        if after and not left:
            return after[0], after[1], 0, self._kept
        return self._before[0], self._before[1], self._emitted - left, self._kept

    def reach(self) -> Reach:
        indexed = self._stage.indexed
        return indexed._reach(self._stop, self._run) if indexed else self._reach

    def prefetch(self) -> None:
        if self._tasks:
            self._tasks.fill()
        else:
            super().prefetch()

    def close(self) -> None:
        if self._tasks:
            self._tasks.cancel()
        self._pieces.close()  # type: ignore[attr-defined]
        self._delivery.close()  # It refers back here, which would take a garbage collection.
        super().close()

    def _ranges(self, start: int) -> Iterator[Unit]:
        stage = self._stage
        assert stage.indexed is not None
        length, cap, fixed = stage.indexed._count(self._run), stage.cap, stage.fixed
        while start < length:
            stop = min(length, start + (cap if fixed else unit_size(start, cap)))
            yield start, stop, None, None, None
            start = stop

    def _slices(self, start: int) -> Iterator[Unit]:
        """Units that also carry the input's state and reach at their end."""
        stage, source = self._stage, self.inputs[0]
        items, cap, fixed, sharded = source.items, stage.cap, stage.fixed, stage.reaches
        while True:
            size = cap if fixed else unit_size(start, cap)
            taken: list[Any] = []
            try:
                taken.extend(islice(items, size))
            except Exception as error:
                if taken:
                    yield start, start + len(taken), taken, BROKEN, self._reach
                yield start, start, error, BROKEN, self._reach
                if stage.goes_on:
                    continue
                return
            if not taken:
                return
            stop = start + len(taken)
            yield start, stop, taken, source.state(), source.reach() if sharded else {}
            start = stop

    def _inline(self, units: Iterator[Unit], skip: int) -> Iterator[tuple[Unit, Piece]]:
        stage, run = self._stage, self._run
        restore(stage.stateful, kept_for(0, self._kept))
        if stage.indexed is None:
            yield from compute(stage, units, run, skip, shields=True)
            return
        size = 1
        while task := list(islice(units, size)):
            yield from compute(stage, task, run, skip, shields=True)
            skip, size = 0, min(4 * size, max(1, _TASK_ROWS // stage.rows))

    def _outputs(self) -> Generator[Iterator[Any], None, None]:
        host: Host = self._run.host
        for unit, (outputs, last, extra) in self._pieces:
            if self._after:
                self._before, self._emitted = self._after, 0
            self._stop, self._reach = unit[1], unit[4]
            self._after = (unit[1], unit[3]) if last and unit[3] is not BROKEN else None
            self._emitted += len(outputs)
            self._unread = iter(outputs)
            if extra is None:
                yield self._unread
                continue
            if extra.kept is not None:
                worker = unit[0] % self._tasks.crew.size if self._tasks else 0
                self._kept = {**(self._kept or {}), str(worker): extra.kept}
            if extra.error is not None and not self._stage.goes_on:
                self._after = None
            host.adopt(extra.failures)
            yield self._unread
            if extra.error is not None:
                yield raising(extra.error)
                if not self._stage.goes_on:
                    return
