"""The running totals behind `stats()` and `num_workers="auto"`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter

from feedline._lazy import cached_property
from feedline._loader.passes import Pass
from feedline._plan.lanes import untimed
from feedline._plan.meter import HISTORY, Meter
from feedline._plan.plan import Plan
from feedline._plan.resident import Crews

#: Anything dearer than reading the clock is done for one batch in this many seconds.
_LOOK_SECONDS = 0.02


class Ledger:
    """A pass may take a fraction of a millisecond, so sums wait until someone asks for them."""

    passes = _batches = _rows = _counted = _size = _skipped = 0
    #: Seconds inside `next` for first batches, and seconds spent starting and ending passes.
    first_waits = starting = 0.0
    #: When `look` is next to be called.
    due = 0.0
    crews: Callable[[], Crews | None] | None = None
    _waited = _charged = _untimed = 0.0
    #: The length of finished runs of deliveries, and the start of the current one.
    _span = 0.0
    _since: float | None = None
    _pass: Pass | None = None

    def __init__(self) -> None:
        self.meter = Meter()
        #: When each batch was asked for and delivered, in turn, until `fold` moves it to `waits`.
        self.stamps: list[float] = []

    @cached_property
    def waits(self) -> deque[float]:
        return deque(maxlen=2 * HISTORY)

    def started(self, current: Pass, began: float) -> None:
        if self._pass is not None:  # Another iterator's, which is no longer followed.
            self.ended(self._pass, None)
        if not current.inline:
            self._untimed += self._uncharged(None)
        self._pass = current
        self._charged -= current.host.accounted
        self.starting += perf_counter() - began

    def look(self, rows: int, began: float, now: float) -> None:
        """Note the size of the batch that has just been stamped."""
        batches = self._batches + len(self.stamps) // 2
        self._rows += self._size * (batches - self._counted - 1) + rows
        self._size, self._counted, self.due = rows, batches, now + _LOOK_SECONDS
        if self._since is None:
            self._since = began
            self.passes += 1
            self.first_waits += now - began
        if len(self.stamps) > HISTORY:
            self.fold()

    def ended(self, current: Pass, stopping: float | None) -> None:
        """A pass has been closed. `stopping` is when the `next` began that found its end."""
        if current is self._pass:
            self._charge(current)
            self._charged += current.host.accounted
            self._skipped += len(current.host.errors)
            self._pass = None
        if self._since is not None:
            self._span += (stopping or (self.stamps or self.waits)[-1]) - self._since
        self._since, self.due = None, 0.0
        if stopping is not None:
            self.starting += perf_counter() - stopping

    def fold(self) -> None:
        if stamps := self.stamps:
            self.stamps = []
            self._batches += len(stamps) // 2
            self._waited += sum(stamps[1::2]) - sum(stamps[::2])
            self.waits.extend(stamps)

    def _uncharged(self, current: Pass | None) -> float:
        """Take the time inside `next` that no stage has been charged with."""
        rest = max(0.0, self.waited - self._charged - (current.host.accounted if current else 0))
        self._charged += rest
        return rest

    def _charge(self, current: Pass) -> None:
        self.meter.count_events()
        if not current.inline and self.meter.workers:
            self.meter.seconds["receiving batches"] += self._uncharged(current)

    def settle(self, plan: Plan) -> None:
        """Bring the meter up to date."""
        if self._pass is not None:
            self._charge(self._pass)
        self.meter.settle()
        if rest := self._untimed + self._uncharged(self._pass):
            self.meter.seconds[untimed(plan.top)] += rest
            self._untimed = 0.0

    @property
    def batches(self) -> int:
        return self._batches + len(self.stamps) // 2

    @property
    def waited(self) -> float:
        """Seconds inside `next`."""
        self.fold()
        return self._waited

    @property
    def rows(self) -> int:
        """Batches that were not looked at count as the last one that was."""
        return self._rows + self._size * (self.batches - self._counted)

    @property
    def skipped(self) -> int:
        return self._skipped + (len(self._pass.host.errors) if self._pass else 0)

    @property
    def elapsed(self) -> float:
        """Seconds inside passes. The time between two passes is no concern of the loader's."""
        running = 0.0 if self._since is None else (self.stamps or self.waits)[-1] - self._since
        return self._span + running + self.starting
