"""One contender at one setting, inside its own process: builds the loader and runs its passes."""

import gc
import sys
import time
from functools import cached_property

from benchmarks.content import Content, read_pass
from benchmarks.spec import Contender, Figures, Job, Loader, Row, Setting


class Session:
    def __init__(self, row: Row, contender: Contender, setting: Setting, job: Job) -> None:
        self._row = row
        self._contender = contender
        self._setting = setting
        self._job = job
        self._modules = set(sys.modules)
        self._input = (contender.setup or row.setup)(job)
        # A collection copies the pages shared with the host, a cost that no real program has.
        gc.collect()

    @cached_property
    def _loader(self) -> Loader:
        """Built inside the first pass, whose time therefore includes it."""
        return self._contender.build(self._job, self._input, **self._setting)

    def read(self) -> Content:
        return read_pass(self._row, self._loader)

    def time_passes(self, at_least: float) -> Figures:
        """The mean of as many whole passes as fill `at_least` seconds."""
        if self._row.measure:
            return self._row.measure(self._job, self._loader)
        passes = batches = 0
        elapsed = -1.0
        started = time.perf_counter()
        while elapsed < at_least:
            for _ in self._loader:
                batches += 1
            passes += 1
            elapsed = time.perf_counter() - started
        return {"cost": elapsed / passes, "batches": batches / passes}

    def estimate_pass(self, batches: float, window: float) -> Figures:
        """Like `time_passes`, but a pass ends `window` seconds after its first batch."""
        costs = [self._extrapolate(batches, window)]
        while sum(costs) < window and not self._row.fresh:
            costs.append(self._extrapolate(batches, window))
        return {"cost": sum(costs) / len(costs)}

    def _extrapolate(self, batches: float, window: float) -> float:
        started = time.perf_counter()
        for done, _ in enumerate(self._loader):
            now = time.perf_counter()
            if done == 0:
                first = now
            elif now - first > window and done < batches:
                return first - started + (now - first) / done * (batches - 1)
        return time.perf_counter() - started

    def imported(self) -> list[str]:
        """The modules that this process had to import for itself."""
        return [name for name in list(sys.modules) if name not in self._modules]
