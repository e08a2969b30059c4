"""The running totals behind `stats()` and `num_workers="auto"`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from feedline._loader.evening import valid
from feedline._loader.passes import Pass
from feedline._loader.recipe import Recipe
from feedline._loader.tuning import LONG, SHORT, Chooser, Reading, may_begin_inline, may_run_inline
from feedline._plan.lanes import untimed
from feedline._plan.meter import HISTORY, Meter
from feedline._plan.plan import Plan
from feedline._plan.resident import Crews

#: Anything dearer than reading the clock is done for one batch in this many seconds.
_LOOK_SECONDS = 0.005


class Ledger:
    def __init__(self) -> None:
        self.meter, self.chooser = Meter(), Chooser()
        self.crews: Callable[[], Crews | None] = lambda: None
        self.batches = self.passes = self._rows = self._counted = self._size = self._skipped = 0
        #: Seconds inside `next`, and the part of them that was spent on first batches.
        self.waited = self.first_waits = 0.0
        #: Seconds spent starting and ending passes.
        self.starting = 0.0
        #: When each of the latest batches was asked for and delivered, in turn.
        self.waits: deque[float] = deque(maxlen=2 * HISTORY)
        #: The same for the batches since the last `look`. A call for each would cost more.
        self.stamps: list[float] = []
        #: The length of finished runs of deliveries, and the start of the current one.
        self._span = 0.0
        self._since: float | None = None
        self.due = 0.0
        self._pass: Pass | None = None
        self._charged = 0.0
        self._stopping: float | None = None
        #: The totals as the passes that the chooser will judge next began, and within a long pass.
        self._window: Reading | None = None
        self._opening, self._judged = Reading(), 0.0
        self._chooses = self._cold = self._long = False

    def choose(self, recipe: Recipe, plan: Plan) -> None:
        """Settle `inline` for a pass that is about to be made."""
        if self._pass is not None:
            self.ended(self._pass)
        self._chooses = may_run_inline(recipe, plan)
        self._cold, self._long = recipe.persistent and not self.meter.workers, False
        if self._chooses and not self.passes and may_begin_inline(plan):
            self.chooser.begin_inline()

    def started(self, current: Pass) -> None:
        """A pass has been made, and is about to start its workers."""
        self._pass, self._charged = current, self.waited - current.host.accounted
        if self._chooses:
            current.relocate(self.inline)  # One that was started early is on the workers.
            self._window = self._window or self._reading()

    def _fold(self) -> None:
        if stamps := self.stamps:
            self.stamps = []
            self.batches += len(stamps) // 2
            self.waited += sum(stamps[1::2]) - sum(stamps[::2])
            self.waits.extend(stamps)

    def look(self, batch: Any, began: float, now: float) -> None:
        """Count this batch's rows, and judge the pass. To be called once it is `due`."""
        self._fold()
        self.due = now + _LOOK_SECONDS
        self._rows = self.rows - self._size
        self._size, self._counted = valid(batch), self.batches
        self._rows += self._size
        if self._since is None:
            self._since, self._judged = began, now
            self.passes += 1
            self.first_waits += now - began
            self._opening = self._reading() if self._chooses else Reading()
            if self._cold and self._chooses and not self.inline:  # They start only once.
                self._window = self._opening
        elif self._chooses and self._has_stretch(now):
            self._long, self._judged = True, now
            self._opening = self._judge(self._opening)
            if self._pass is not None and self._pass.record.plan.repeatable:
                self._pass.relocate(self.chooser.inline)

    def _has_stretch(self, now: float) -> bool:
        """Whether enough of a long pass has gone by to judge it."""
        seconds, batches = now - self._judged, self.batches - self._opening.batches
        if not self.chooser.untried:
            return seconds > LONG and batches >= 8
        left = self._pass.left if self._pass and seconds > SHORT else 0
        return self.chooser.expect(seconds + left * seconds / max(1, batches))

    @property
    def inline(self) -> bool:
        """Whether `"auto"` is doing without the workers."""
        return self._chooses and self.chooser.inline

    def exhausted(self, began: float) -> None:
        """The call of `next` that began then has found the end of its pass."""
        self._stopping = began

    def ended(self, current: Pass) -> None:
        """A pass has been closed, at its end or before."""
        stopping, self._stopping = self._stopping, None
        self._fold()
        if current is self._pass:
            self.settle()
            self._skipped += len(current.host.errors)
            self._pass = None
        if self._since is not None:
            self._span += (stopping or self.waits[-1]) - self._since
        self._since, self.due = None, 0.0
        if stopping is not None:
            self.starting += perf_counter() - stopping
        if self._window is None:
            return
        if self._long or stopping is None:
            self._window = None
        elif self.elapsed - self._window.elapsed >= SHORT and self.batches > self._window.batches:
            self._window = self._judge(self._window)

    def _judge(self, start: Reading) -> Reading:
        now = self._reading()
        if self._pass is None or self._pass.inline == self.chooser.inline:
            self.chooser.observe(now.since(start))
        return now

    def _reading(self) -> Reading:
        workers = self.meter.workers.values()
        work = sum(max(one.running, sum(one.seconds.values()) - one.queued) for one in workers)
        return Reading(self.batches, self.elapsed, self.waited + self.starting, work)

    def settle(self) -> None:
        """Charge the time inside `next` that no stage has been charged with."""
        self._fold()
        self.meter.settle()
        if (current := self._pass) is not None:
            charged = self.waited - current.host.accounted
            alone = current.inline or not self.meter.workers
            label = untimed(current.record.plan.top) if alone else "receiving batches"
            self.meter.seconds[label] += max(0.0, charged - self._charged)
            self._charged = max(charged, self._charged)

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
        running = 0.0 if self._since is None else self.waits[-1] - self._since
        return self._span + running + self.starting
